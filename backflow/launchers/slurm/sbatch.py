"""One call of `sbatch`, through submitit."""

import io
import os
import shlex
import sys
from collections.abc import Sequence
from contextlib import chdir, redirect_stderr
from pathlib import Path
from typing import Any

import submitit
from submitit.core.utils import FailedJobError
from submitit.helpers import clean_env

from backflow.errors import BackflowError
from backflow.store.sweeps import Submission

# submitit reads `%` in a path as a pattern, and has no escape. It therefore runs in `out` and gets a path without it.
LOG_DIRECTORY = "slurm"
LOG_PATH = f"/proc/self/cwd/{LOG_DIRECTORY}"
NON_SBATCH_KEYS = ("_target_", "submitit_folder", "max_num_timeout")
GENERIC_KEYS = ("name", "timeout_min", "mem_gb", "nodes", "cpus_per_task", "gpus_per_node", "tasks_per_node")
CONTROLLER_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")


class SubmissionError(BackflowError):
    """sbatch rejected the submission."""


def format_afterany(slurm_ids: Sequence[str]) -> str:
    return ":".join(["afterany", *slurm_ids])


def submit_array(tasks: Sequence[Any], out: Path, options: dict[str, Any], after: Sequence[str]) -> list[Submission]:
    """Submit the tasks as one array, to start once the jobs or arrays `after` have ended."""
    flags = {"requeue": True} | options["additional_parameters"]
    flags["output"] = f"{str(out).replace('%', '%%')}/{LOG_DIRECTORY}/{'%A_%a' if len(tasks) > 1 else '%j'}.log"
    flags["signal"] = f"B:USR2@{options['signal_delay_s']}"
    if after:
        flags["dependency"] = ",".join(filter(None, [flags.get("dependency"), format_afterany(after)]))
    parameters = {key: value for key, value in options.items() if key not in NON_SBATCH_KEYS}
    parameters |= {"additional_parameters": flags, "use_srun": False, "stderr_to_stdout": True}
    parameters["setup"] = [*_build_setup_lines(), *options.get("setup", [])]
    # Without srun the job is the batch script's own process, which is where SLURM sends its signals.
    python = f"cd {shlex.quote(str(out))} && exec {shlex.quote(sys.executable)} -P"
    requeue_limit = options["max_num_timeout"]
    controller = {key: os.environ[key] for key in CONTROLLER_VARIABLES if key in os.environ}
    with chdir(out), clean_env(), redirect_stderr(io.StringIO()):  # submitit prints an error and also raises it
        os.environ.update(controller)
        executor = submitit.AutoExecutor(LOG_PATH, "slurm", slurm_python=python, slurm_max_num_timeout=requeue_limit)
        executor.update_parameters(**{k if k in GENERIC_KEYS else f"slurm_{k}": v for k, v in parameters.items()})
        try:
            jobs = executor.submit_array(tasks)
        except FailedJobError as error:
            reason = " ".join(str(error).replace("sbatch: error:", "").split())
            raise SubmissionError(
                f"SLURM rejected the jobs: {reason.rstrip('.')}. Check hydra.launcher's keys and your limits. "
                "Accepted jobs stay queued, and the same command submits the rest."
            ) from error
    return [Submission(slurm_id=job.job_id, log=f"{LOG_DIRECTORY}/{job.job_id}.log", after=list(after)) for job in jobs]


def _build_setup_lines() -> list[str]:
    """Return shell lines that make relative paths resolve as they do in the submitting process."""
    lines = [f"cd {shlex.quote(str(Path.cwd()))}"]
    if python_path := os.environ.get("PYTHONPATH"):
        absolute = os.pathsep.join(str(Path(entry).absolute()) for entry in python_path.split(os.pathsep))
        lines.append(f"export PYTHONPATH={shlex.quote(absolute)}")
    return lines
