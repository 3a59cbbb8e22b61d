"""`--resume ID`: the jobs of a sweep record, for an output directory that may have been moved."""

from collections.abc import Sequence
from pathlib import Path

from pydantic import ValidationError

from backflow.config.composition import ComposedConfig, Composer
from backflow.config.schema import CommonConfig
from backflow.errors import BackflowError, to_user_error
from backflow.jobs.job import Job, deserialize_job
from backflow.logs import get_logger
from backflow.store.relocation import relocate_path
from backflow.store.sweeps import read_sweep, read_sweep_times

logger = get_logger(__name__)


def load_recorded_jobs(composer: Composer, composed: Sequence[ComposedConfig]) -> list[Job]:
    """The command may override paths and the keys that change no job's work. A job checks its files by their hashes."""
    values, sweep_id = composed[0].values, composer.flags.resume
    keys = [line.lstrip("+~").partition("=")[0] for line in composer.overrides]
    allowed = list(dict.fromkeys([*CommonConfig.model_fields, *composer.path_keys]))
    if fixed_keys := [key for key in keys if key not in allowed and not key.startswith("hydra")]:
        raise BackflowError(f"{fixed_keys[0]}: --resume accepts only {', '.join(allowed)} and the launcher's keys.")
    if sweep_id not in (sweep_ids := read_sweep_times(out := Path(values["out"]))):
        raise BackflowError(f"--resume {sweep_id}: out={out} has no such record. It has: {', '.join(sweep_ids)}.")
    sweep = read_sweep(out, sweep_id)
    logger.info("Resuming the jobs of: %s", sweep.command)
    jobs = []
    for record in sweep.jobs:
        config = record["common"] | {key: values[key] for key in keys if key in allowed}
        for key in composer.path_keys:
            group, _, leaf = key.rpartition(".")
            node = config.setdefault(group, {}) if group else config
            if key in composer.paths:
                node[leaf] = composer.paths[key][0]
            elif node.get(leaf):
                node[leaf] = relocate_path(node[leaf], sweep, out)
        python_path = [relocate_path(path, sweep, out) for path in record.get("python_path", [])]
        record["python_path"] = list(dict.fromkeys([*python_path, *composer.python_path]))
        try:
            jobs.append(deserialize_job(record | {"common": config | {"out": str(out)}}, out))
        except ValidationError as error:
            raise to_user_error(error) from None
    return jobs
