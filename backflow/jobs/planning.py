"""From resolved configs to jobs. All settings are validated, and the data prepared, before any job starts."""

from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from backflow.config.composition import ComposedConfig, Composer, load_builtin
from backflow.config.schema import (
    LEGACY_DEFAULTS,
    LEGACY_MODEL_ARGUMENTS,
    PRETRAIN_KEYS,
    CommonConfig,
    Config,
    flatten_dict,
)
from backflow.config.targets import extend_sys_path
from backflow.errors import BackflowError
from backflow.jobs.families import assign_families
from backflow.jobs.job import Job, resolve_kind
from backflow.jobs.precision_job import PrecisionTargetJob
from backflow.jobs.task import TaskSpec, get_task_spec
from backflow.jobs.upgrade import warn_about_unclipped_groups
from backflow.jobs.witness_job import WitnessJob
from backflow.logs import get_logger
from backflow.protocol.overlap import check_batch_fits
from backflow.stats.labels import format_override
from backflow.store.dataset_cache import DataInfo
from backflow.store.filesystem import hash_file, hash_json
from backflow.store.shards import PRETRAIN_STEP_KEYS, SHARDS, GroupWriter

logger = get_logger(__name__)
NAMED_GROUPS = ("dataset", "model", "regime", "stage", "optimizer")
STUDY_KINDS = ("tomography", "linearised", "curriculum")  # a config node with such a name selects that study


def plan_jobs(composer: Composer, composed: Sequence[ComposedConfig]) -> list[Job]:
    """Return a job for each arm of each config: one per study node, or else a witness job."""
    items = [arm for item in composed for arm in _expand_arms(item)]
    setups = plan_witness_jobs(composer, [_drop_keys(item, *STUDY_KINDS) for item in items])
    jobs: list[Job] = []
    for item, setup in zip(items, setups, strict=True):
        kinds = [kind for kind in STUDY_KINDS if kind in item.values]
        jobs += [resolve_kind(kind, "class").from_setup(setup, item.values[kind]) for kind in kinds] or [setup]
    warn_about_unclipped_groups(jobs)
    return assign_families(jobs)


def _expand_arms(item: ComposedConfig) -> Iterator[ComposedConfig]:
    """Yield the config, and a copy with each arm's overrides, which take precedence over the command line."""
    arms, parent = item.values.get("arms") or {}, _drop_keys(item, "arms")
    if not isinstance(arms, dict) or not all(isinstance(overrides, dict) for overrides in arms.values()):
        raise BackflowError(f"arms={arms}: expected a name and overrides for each, as in +arms.slow.regime.lr=0.001.")
    yield parent
    for name, overrides in arms.items():
        if fixed_keys := [key for key in overrides if key in (*CommonConfig.model_fields, "dataset", "data_root")]:
            raise BackflowError(f"arms.{name}.{fixed_keys[0]}: an arm cannot override this key.")
        if _matches_condition(parent, name, overrides.get("when", {})):
            yield _drop_keys(parent._replace(values=_merge_values(parent.values, overrides)), "when")


def _matches_condition(item: ComposedConfig, arm_name: str, condition: Any) -> bool:
    """`condition` maps config groups to the required option, and `study` to whether the job must be a study."""
    actual = {group: item.choices.get(group) for group in NAMED_GROUPS}
    actual["study"] = any(kind in item.values for kind in STUDY_KINDS)
    if not isinstance(condition, dict) or not condition.keys() <= actual.keys():
        raise BackflowError(f"arms.{arm_name}.when={condition}: expected keys among {', '.join(actual)}.")
    return all(actual[key] == expected for key, expected in condition.items())


def _drop_keys(item: ComposedConfig, *keys: str) -> ComposedConfig:
    return item._replace(values={key: value for key, value in item.values.items() if key not in keys})


def _merge_values(values: Any, overrides: Any) -> Any:
    # OmegaConf's merge would parse a ${ in a path as an interpolation.
    if not (isinstance(values, dict) and isinstance(overrides, dict)):
        return overrides
    return values | {key: _merge_values(values.get(key), override) for key, override in overrides.items()}


def plan_witness_jobs(composer: Composer, composed: Sequence[ComposedConfig]) -> list[WitnessJob]:
    configs = [Config.from_dict(item.values) for item in composed]
    dataset_by_path: dict[str, str] = {}
    for item, config in zip(composed, configs, strict=True):
        name, path = item.choices["dataset"], config.dataset.path
        if path and (other := dataset_by_path.setdefault(path, name)) != name:
            advice = "Use data_root=DIR, with each dataset in DIR/<its name>."
            raise BackflowError(f"dataset.path applies to one dataset, got {other} and {name}. {advice}")
    extend_sys_path(composer.python_path)
    specs = {config.dataset.task: get_task_spec(config) for config in configs}
    warn_once, jobs = cache(logger.warning), []
    for item, config in zip(composed, configs, strict=True):
        names = {group: str(item.choices[group]) for group in NAMED_GROUPS}
        name, spec = names["dataset"], specs[config.dataset.task]
        data = spec.prepare_data(name, config)
        check_batch_fits(config.batch_size, config.regime.overlap, data.train_size)
        if config.probe.size > data.test_size:
            warn_once(f"{name} has {data.test_size} held-out examples, so the probe is all of them.")
        if config.stage.checkpoint:
            names["stage"] = "checkpoint"
        elif config.stage.batch_size > data.train_size:
            warn_once(f"{name} has {data.train_size} training examples, so the base's batch is all of them.")
        settings = _select_settings(config, spec, data)
        job = (PrecisionTargetJob if config.precision else WitnessJob)(
            out=Path(config.out),
            common=config,
            python_path=composer.python_path,
            data=data,
            names=names | {"experiment": item.experiment, "variant": _format_variant(composer, item, config, settings)},
            settings=settings,
            break_settings={name: target.get_identity() for name, target in config.breaks.items()},
            metric_hashes={name: target.hash_identity() for name, target in config.metrics.items()},
        )
        jobs.append(job)
    _check_targets(composed, jobs)
    for out, group in ((job.out, group) for job in jobs for group in job.groups.values()):
        if shard := SHARDS.read_group(group.id, out):
            GroupWriter(out, group, {}).check_metrics(shard.metadata)
    return jobs


def _select_settings(config: Config, spec: TaskSpec, data: DataInfo) -> dict[str, Any]:
    """Return the settings that identify a set-up, under dotted keys."""
    values, legacy_defaults = flatten_dict(config.model_dump()), {**spec.legacy_defaults, **LEGACY_DEFAULTS}
    settings = {key: values[key] for key in spec.group_keys}
    settings |= {key: values[key] for key, default in legacy_defaults.items() if values[key] != default}
    settings |= flatten_dict({"model": config.model.get_identity(), "optimizer": config.optimizer.get_identity()})
    settings |= {"data": data.content, "probe.size": min(config.probe.size, data.test_size)}
    for key, default in LEGACY_MODEL_ARGUMENTS.get(config.model.target, {}).items():
        if settings.get(key) is default:
            del settings[key]
    if not config.stage.trains_weights:
        settings = {key: value for key, value in settings.items() if key not in PRETRAIN_STEP_KEYS}
    if config.stage.checkpoint:
        if not (path := Path(config.stage.checkpoint)).is_file():
            raise BackflowError(f"stage.checkpoint={path} is not a file.")
        settings = {key: value for key, value in settings.items() if key == "tf32" or key not in PRETRAIN_KEYS}
        settings["stage.checkpoint"] = _hash_file_cached(path, path.stat().st_mtime_ns, path.stat().st_size)
    return settings


@cache
def _hash_file_cached(path: Path, *cache_key: int) -> str:
    return hash_file(path)


def _format_variant(composer: Composer, item: ComposedConfig, config: Config, settings: dict[str, Any]) -> str:
    """List the settings that differ from the defaults of the chosen options."""
    options = {group: composer.get_option(group, item.choices[group]) for group in NAMED_GROUPS}
    defaults = flatten_dict(composer.get_defaults() | options)
    validated, raw = flatten_dict(config.model_dump()), flatten_dict(item.values)
    # At their legacy values these keys are absent from `settings`, but may differ from the stage's defaults.
    keys = [*settings, *(PRETRAIN_STEP_KEYS if config.stage.trains_weights else ())]
    changed = {key: validated[key] for key in keys if key in raw and raw[key] != defaults.get(key, ...)}
    if config.stage.checkpoint:  # with its directory, because file names such as last.pt are not unique
        changed["stage.checkpoint"] = "/".join(Path(config.stage.checkpoint).parts[1:][-2:])
    return ", ".join(format_override(key, value) for key, value in changed.items())


def _check_targets(composed: Sequence[ComposedConfig], jobs: Sequence[WitnessJob]) -> None:
    """Run preflight for each distinct combination of targets and arguments that is not built in."""
    preflight_jobs = {}
    for item, job in zip(composed, jobs, strict=True):
        config = job.common
        options = [(group, item.choices[group], item.values[group]) for group in ("model", "optimizer")]
        options += [(group, k, v) for group in ("break", "metric") for k, v in item.values[f"{group}s"].items()]
        is_custom = any(values != load_builtin(group, name) for group, name, values in options)
        # These built-in options support only some models or optimizers.
        is_restricted = item.choices["optimizer"] == "muon" or any(target.parts for target in config.breaks.values())
        if is_custom or is_restricted or config.stage.checkpoint:
            targets = config.model_dump(include={"model", "optimizer", "breaks", "metrics", "stage"})
            preflight_jobs[hash_json([targets, job.data.content, config.regime.momentum > 0])] = job
    for job in preflight_jobs.values():
        from backflow.jobs.preflight import run_preflight  # imports torch

        run_preflight(job)
