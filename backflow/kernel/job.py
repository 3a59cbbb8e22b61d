"""The kernel study's job: one setting over its seeds. Imports no torch."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, ClassVar

from backflow.config.composition import ComposedConfig, Composer
from backflow.errors import BackflowError
from backflow.jobs.job import GroupProgress, Job
from backflow.kernel.config import KernelConfig
from backflow.kernel.data import ExamplePool, read_pool
from backflow.logs import get_logger
from backflow.store.filesystem import hash_json
from backflow.store.kernel import GAPS, format_setting_label

logger = get_logger(__name__)
STUDY_VERSION = 1  # increment it when the same settings would give different results
MAX_ELEMENTS = 2**28  # in one step's weights and kernel factors; a job allocates about ten times as many


class KernelJob(Job):
    kind: ClassVar[str] = "kernel"
    common: KernelConfig
    examples: int
    data_hash: str

    @property
    def columns(self) -> dict[str, Any]:
        """The settings that change the results."""
        columns = {"data_hash": self.data_hash, "examples": self.examples, "lr": self.common.lr}
        return columns | self.common.setting.model_dump()

    @property
    def group(self) -> str:
        return hash_json(["kernel", STUDY_VERSION, self.columns])

    @property
    def id(self) -> str:
        return hash_json([self.group, sorted(self.common.seeds)])

    @property
    def data_name(self) -> str:
        data = self.common.data
        if data.source == "synthetic":
            return f"synthetic {data.inputs}→{data.outputs}"
        name = Path(str(data.path)).name if data.source == "npz" else data.source
        return name if data.standardise else f"{name} raw"

    @property
    def label(self) -> str:
        setting = format_setting_label(**self.common.setting.model_dump())
        return f"kernel {setting}, {self.data_name}, N={self.examples}, lr={self.common.lr:g}"

    def list_group_ids(self) -> list[str]:
        return [self.group]

    def get_unfinished_seeds(self) -> list[int]:
        stored = {seed for (seed,) in GAPS.read_columns(self.out, self.group, "seed")}
        return [seed for seed in self.common.seeds if seed not in stored]

    def get_progress(self) -> list[GroupProgress]:
        expected, missing = len(self.common.seeds), len(self.get_unfinished_seeds())
        return [GroupProgress(self.group, self.label, expected - missing, expected, not missing)]


def plan_kernel_jobs(composer: Composer, composed: Sequence[ComposedConfig]) -> list[KernelJob]:
    configs = [KernelConfig.from_dict(item.values) for item in composed]
    if any(config.data.path for config in configs) and all(config.data.source != "npz" for config in configs):
        raise BackflowError("data.path is read only by data=npz. Add data=npz.")
    read_cached = cache(read_pool)
    jobs = [_plan_job(config, read_cached(config.data)) for config in configs]
    for name, pool in {job.data_name: read_cached(job.common.data) for job in jobs}.items():
        if pool:
            targets = "classes, as one-hot targets" if pool.one_hot else "real-valued targets"
            logger.info("%s: %d rows, %d inputs, %d %s.", name, *pool.x.shape, pool.y.shape[1], targets)
    return jobs


def _plan_job(config: KernelConfig, pool: ExamplePool | None) -> KernelJob:
    examples = config.examples or (len(pool.x) if pool else None)
    if not examples:
        raise BackflowError("examples=null needs data=digits or data=npz. Set examples to an integer.")
    if pool and examples > len(pool.x):
        raise BackflowError(f"examples={examples}: the data have {len(pool.x)} rows. examples=null uses all rows.")
    inputs, outputs = (pool.x.shape[1], pool.y.shape[1]) if pool else (config.data.inputs, config.data.outputs)
    units = config.setting.depth * config.setting.width + outputs
    element_count = examples * (inputs + outputs * units) + config.setting.width * (inputs + units)
    if element_count > MAX_ELEMENTS:
        raise BackflowError(
            f"The network and its kernel factors would have {element_count:,} elements, and the limit is "
            f"{MAX_ELEMENTS:,}. Lower examples, setting.width or setting.depth."
        )
    return KernelJob(out=Path(config.out), common=config, examples=examples, data_hash=hash_data(config, pool))


def hash_data(config: KernelConfig, pool: ExamplePool | None) -> str:
    return pool.content_hash if pool else hash_json(["synthetic", config.data.inputs, config.data.outputs], 16)
