"""The keys of `hydra.launcher`, validated and adjusted to the partition."""

from collections.abc import Sequence
from typing import Any

from backflow.errors import BackflowError
from backflow.jobs.job import Job
from backflow.logs import get_logger
from backflow.monitoring import slurm_client

logger = get_logger(__name__)
GPU_KEYS = ("gpus_per_node", "gpus_per_task", "gres", "cpus_per_gpu", "mem_per_gpu")
MINIMUMS = {"timeout_min": 1, "array_parallelism": 1, "cpus_per_task": 1, "mem_gb": 1, "signal_delay_s": 1}
MINIMUMS |= {"max_num_timeout": 0, "gpus_per_node": 0}
RESERVED_FLAGS = ("array", "chdir", "error", "output", "signal", "time")
REPORT_RESOURCES = {"cpus_per_task": 1, "mem_gb": 8, "timeout_min": 30}


def resolve_slurm_options(options: dict[str, Any], jobs: Sequence[Job]) -> dict[str, Any]:
    """Return the validated options with the partition's defaults and limits applied, and without unset keys."""
    _validate_options(options)
    if "\\" in str(out := jobs[0].out) or "\n" in str(out):
        raise BackflowError(f"out={out}: SLURM cannot write logs to a path with a backslash or a line break.")
    uses_gpu = any(job.common.device != "cpu" for job in jobs)
    options, partition = dict(options), slurm_client.query_partition(options["partition"])
    has_gpu_flag = any("gpu" in f"{flag}{value}" for flag, value in _get_gpu_flags(options).items())
    if partition.has_gpus and uses_gpu and not has_gpu_flag and all(options[key] is None for key in GPU_KEYS):
        options["gpus_per_node"] = 1
    if options["mem_per_cpu"] or options["mem_per_gpu"]:
        options["mem_gb"] = None
    if options["cpus_per_gpu"]:
        options["cpus_per_task"] = None
    if partition.time_limit_min and partition.time_limit_min < options["timeout_min"]:  # SLURM would never start them
        options["timeout_min"] = partition.time_limit_min
        logger.info("The partition allows %d minutes, so jobs save and requeue by then.", partition.time_limit_min)
    # SLURM may send the signal a minute early, and the job needs time to make progress before it.
    options["signal_delay_s"] = min(options["signal_delay_s"], options["timeout_min"] * 60 // 4)
    return {key: value for key, value in options.items() if value is not None and (value or key not in GPU_KEYS)}


def describe_gpus(options: dict[str, Any]) -> str:
    requested = {key: options[key] for key in GPU_KEYS if key in options} | _get_gpu_flags(options)
    return ", ".join(f"{key}={value}" for key, value in requested.items()) or "no GPU"


def get_report_options(options: dict[str, Any]) -> dict[str, Any]:
    reduced = {key: value for key, value in options.items() if key not in (*GPU_KEYS, "mem_per_cpu")}
    flags, gpu_flags = options["additional_parameters"], _get_gpu_flags(options)
    reduced["additional_parameters"] = {flag: value for flag, value in flags.items() if flag not in gpu_flags}
    return reduced | {key: min(value, options.get(key, value)) for key, value in REPORT_RESOURCES.items()}


def _get_gpu_flags(options: dict[str, Any]) -> dict[str, Any]:
    return {flag: value for flag, value in options["additional_parameters"].items() if "gpu" in flag or flag == "gres"}


def _validate_options(options: dict[str, Any]) -> None:
    for key, minimum in MINIMUMS.items():
        if options[key] is not None and options[key] < minimum:
            raise BackflowError(f"hydra.launcher.{key}={options[key]}: it must be at least {minimum}.")
    for key in ("nodes", "tasks_per_node"):
        if options[key] != 1:
            raise BackflowError(f"hydra.launcher.{key}={options[key]}: it must be 1, because a job is one process.")
    flags = options["additional_parameters"]
    for key, value in (*options.items(), *flags.items()):
        if "\n" in f"{key}{value}":
            raise BackflowError(f"hydra.launcher: {key} must be one line, got {value!r}.")
    if reserved := [flag for flag in flags if flag in RESERVED_FLAGS]:
        raise BackflowError(f"hydra.launcher.additional_parameters: the launcher sets --{reserved[0]} itself.")
