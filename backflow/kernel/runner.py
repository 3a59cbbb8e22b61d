"""The runner of a kernel job: each missing seed, saved as it finishes."""

from backflow.engine.device import open_device
from backflow.jobs.job import RunContext, check_unchanged
from backflow.jobs.progress import track_progress
from backflow.kernel.data import read_pool
from backflow.kernel.experiment import draw_examples, run_seed
from backflow.kernel.job import KernelJob, hash_data
from backflow.store.filesystem import slugify
from backflow.store.kernel import GAPS, PROBES
from backflow.store.shards import get_versions


def run_job(job: KernelJob, context: RunContext) -> None:
    config, seeds = job.common, job.get_unfinished_seeds()
    device, pool = open_device(context.device, context.threads), read_pool(config.data)
    check_unchanged(job.data_name, job.data_hash, hash_data(config, pool))
    stem = slugify(job.data_name, *(f"{key}{value}" for key, value in config.setting))
    environment = get_versions() | {"device": str(device), "threads": context.threads}
    metadata = {"config": config.model_dump(mode="json"), "environments": [environment]}
    with track_progress("seeds", len(config.seeds), len(config.seeds) - len(seeds)) as advance:
        for seed in seeds:
            x, y = (tensor.to(device) for tensor in draw_examples(config, pool, job.examples, seed))
            gaps, probes = run_seed(config.setting, x, y, config.lr, seed)
            key = {"group": job.group, "seed": seed}
            PROBES.merge_rows(job.out, stem, probes.assign(**key), {})  # first, because GAPS marks the seed as done
            GAPS.merge_rows(job.out, stem, gaps.assign(**key, **job.columns, data=job.data_name), metadata)
            advance()
