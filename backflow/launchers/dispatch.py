"""Planning a command's jobs and passing them to its launcher. A single run is a sweep of one job."""

import subprocess
import sys
from collections.abc import Callable, Sequence

import yaml

from backflow.config.composition import ComposedConfig, Composer
from backflow.config.targets import find_unhashed_files
from backflow.errors import BackflowError
from backflow.jobs.job import Job, deduplicate_jobs, resolve_kind
from backflow.launchers.execution import Failure, build_report_command
from backflow.launchers.local import run_locally
from backflow.launchers.resumption import load_recorded_jobs
from backflow.logs import get_logger, route_logs
from backflow.monitoring.status_output import print_dry_run
from backflow.store.sweeps import Sweep, hold_sweep_lock, write_sweep

logger = get_logger(__name__)


@route_logs()
def launch_sweep(composer: Composer, plan_jobs: Callable[[Composer, Sequence[ComposedConfig]], Sequence[Job]]) -> int:
    if composer.flags.resume and composer.flags.cfg:
        raise BackflowError("--cfg cannot be combined with --resume. The sweep's record contains each job's config.")
    composed = composer.expand_sweep()
    if composer.flags.cfg:
        print(yaml.safe_dump_all([item.values for item in composed], sort_keys=False, allow_unicode=True), end="")
        return 0
    for key in ("out", "workers", "dry_run", "aggregate"):
        if len({str(item.values.get(key)) for item in composed}) > 1:
            raise BackflowError(f"{key} cannot be swept: it applies to the whole command.")
    options = composer.get_launcher_options()
    is_local = options["_target_"].endswith(".BasicLauncher")
    loaded_modules = set(sys.modules)
    jobs = deduplicate_jobs((load_recorded_jobs if composer.flags.resume else plan_jobs)(composer, composed))
    _log_warnings(jobs, sys.modules.keys() - loaded_modules)
    out, common = jobs[0].out, jobs[0].common
    if common.workers > 1 and not is_local:
        raise BackflowError(f"workers={common.workers} is local only. On SLURM, set hydra.launcher.array_parallelism.")
    if common.dry_run:
        print_dry_run(jobs, is_local)
        return 0

    sweep = Sweep(command=composer.command, jobs=[job.serialize() for job in jobs])
    if options["_target_"] == "backflow.launchers.slurm.submission.submit_jobs":
        from backflow.launchers.slurm.submission import submit_jobs

        submit_jobs(sweep, jobs, options)
        return 0

    sweep_id, exit_code = write_sweep(out, sweep), 0
    with hold_sweep_lock(out, sweep_id):
        failures = _run_and_wait(composer, sweep_id, jobs, is_local)
    if common.aggregate:  # in a subprocess, with the command line that SLURM's report job uses
        sys.stdout.flush()
        exit_code = subprocess.call(build_report_command(out))
    for job, cause in failures:
        logger.error("error: %s: %s", job.label, cause)
    return 1 if failures else exit_code


def _log_warnings(jobs: Sequence[Job], imported_modules: set[str]) -> None:
    warnings = [warning for job in jobs for warning in job.list_warnings()]
    for path in find_unhashed_files(imported_modules):
        warnings.append(
            f"{path} is imported under a name or path that is computed at run time, so an edit to it would start no "
            "new group. Name it in an import statement at the top of the module of your _target_."
        )
    for warning in dict.fromkeys(warnings):
        logger.warning("Warning: %s", warning)


def _run_and_wait(composer: Composer, sweep_id: str, jobs: Sequence[Job], is_local: bool) -> list[Failure]:
    pending = {index: job for index, job in enumerate(jobs) if not job.is_done()}
    if len(pending) < len(jobs):
        logger.info("%d of %d jobs are already done.", len(jobs) - len(pending), len(jobs))
    if not pending:
        if len(jobs) == 1:
            resolve_kind(jobs[0].kind, "printer")(jobs[0])
        return []
    if is_local:
        return run_locally(list(pending.values()))
    from backflow.launchers.hydra_plugin import run_with_launcher

    return run_with_launcher(composer, jobs[0].out, sweep_id, pending)
