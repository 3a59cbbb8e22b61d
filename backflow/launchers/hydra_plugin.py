"""Running jobs through a Hydra launcher plugin, such as submitit_slurm or submitit_local, and waiting for them."""

import atexit
import os
import re
from dataclasses import dataclass
from pathlib import Path

from hydra._internal.callbacks import Callbacks
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.core.utils import JobStatus
from hydra.types import HydraContext
from omegaconf import DictConfig
from platformdirs import user_cache_path
from submitit.core.utils import UncompletedJobError

from backflow.config.composition import Composer
from backflow.jobs.job import Job, deserialize_job
from backflow.launchers.execution import Failure, execute_job
from backflow.logs import get_logger, route_logs
from backflow.monitoring.job_status import JobStatusReader
from backflow.monitoring.slurm_client import get_last_line
from backflow.store.filesystem import hash_json
from backflow.store.sweeps import read_sweep

logger = get_logger(__name__)


@dataclass
class _HydraTask:
    """Hydra pickles it once per job, so it refers to jobs by their index in the sweep record."""

    out: Path
    sweep_id: str
    job_indices: list[tuple[str, int]]  # the id of a job or of one of its prerequisites, and that job's index
    gpu_environment: dict[str, str]

    @route_logs()
    def __call__(self, _: DictConfig) -> str | None:
        if os.environ.get("SUBMITIT_EXECUTOR") == "local":  # this executor overwrites the user's choice of GPUs
            os.environ.pop("CUDA_VISIBLE_DEVICES", None)
            os.environ.update(self.gpu_environment)
        job_id, index = self.job_indices[HydraConfig.get().job.num]
        owner = deserialize_job(read_sweep(self.out, self.sweep_id).jobs[index], self.out)
        job = owner if owner.id == job_id else next((j for j in owner.get_prerequisites() if j.id == job_id), None)
        if not job or not (message := execute_job(job)):
            return None
        logger.warning("%s failed: %s", job.label, message)
        if "SUBMITIT_EXECUTOR" in os.environ:
            # The process must fail, but only after submitit has stored the result that the launcher waits for.
            atexit.register(os._exit, 1)
        return message


def run_with_launcher(composer: Composer, out: Path, sweep_id: str, jobs: dict[int, Job]) -> list[Failure]:
    """Run `jobs`, which are keyed by their index in the sweep record, and return those that remain unfinished."""
    messages, default_cause = dict[str, str | None](), "it ended without finishing"
    gpu_environment = {key: value for key, value in os.environ.items() if key == "CUDA_VISIBLE_DEVICES"}
    prerequisites = {item.id: index for index, job in jobs.items() for item in job.get_prerequisites()}
    for indices in filter(None, (prerequisites, {job.id: index for index, job in jobs.items()})):
        config = composer.compose_launcher(_link_if_pattern(out / "hydra"))
        HydraConfig.instance().set_config(config)
        context = HydraContext(composer.loader, Callbacks(config))
        task = _HydraTask(out, sweep_id, list(indices.items()), gpu_environment)
        launcher = Plugins.instance().instantiate_launcher(hydra_context=context, task_function=task, config=config)
        try:
            results = zip(indices, launcher.launch([[] for _ in indices], initial_job_idx=0), strict=False)
            messages |= {key: result.return_value for key, result in results if result.status is JobStatus.COMPLETED}
        except UncompletedJobError as error:  # sbatch rejected the jobs, or one was killed
            default_cause = f"the launcher stopped waiting: {get_last_line(str(error).partition('Error stream')[0])}"
    reader, unfinished = JobStatusReader(out), [job for job in jobs.values() if not job.is_done()]
    return [(job, messages.get(job.id) or reader.get_status(job.id).cause or default_cause) for job in unfinished]


def _link_if_pattern(directory: Path) -> Path:
    """Return `directory`, or a symlink to it if submitit and sbatch would parse its name as a pattern."""
    if not re.search(r"[%\\]", str(directory)):
        return directory
    directory.mkdir(exist_ok=True)
    link = user_cache_path("backflow") / "links" / hash_json(str(directory))
    link.parent.mkdir(parents=True, exist_ok=True)
    if not link.is_symlink():
        link.symlink_to(directory)
    return link
