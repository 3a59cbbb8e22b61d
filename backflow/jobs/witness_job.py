"""The main job: one set-up under its breaks, over seeds and repeats. Imports no torch."""

import itertools
import math
from collections import defaultdict
from typing import ClassVar, NamedTuple

from pydantic import Field

from backflow.jobs.job import GroupProgress
from backflow.jobs.pretrain_job import SetupJob
from backflow.jobs.released_groups import describe_released_rows
from backflow.protocol.horizon import Horizon
from backflow.protocol.stopping import StoredRepeats
from backflow.store.filesystem import hash_json
from backflow.store.shards import CURVES, DIAGNOSTICS, SHARDS, Group
from backflow.store.tables import ParquetTable


class SeedProgress(NamedTuple):
    """What one group's files contain of one seed."""

    repeats: StoredRepeats
    expected_count: int
    needs_diagnostics: bool

    @property
    def missing_count(self) -> int:
        return self.expected_count - sum(repeat < self.expected_count for repeat in self.repeats.complete)

    @property
    def complete(self) -> bool:
        return not self.missing_count and not self.needs_diagnostics


class WitnessJob(SetupJob):
    kind: ClassVar[str] = "witness"
    table: ClassVar[ParquetTable] = SHARDS
    break_settings: dict[str, dict[str, object]]
    metric_hashes: dict[str, str]
    families: dict[str, str] = Field(default_factory=dict)  # by group id

    @property
    def groups(self) -> dict[str, Group]:
        settings, metrics = self.settings, self.metric_hashes
        return {
            name: Group(names=self.names | {"break": name}, settings=settings, break_settings=identity, metrics=metrics)
            for name, identity in self.break_settings.items()
        }

    @property
    def id(self) -> str:
        extent = self.common.model_dump(include={"seeds", "repeats", "stopping", "diagnostics", "horizon", "lag"})
        return hash_json([sorted(self.list_group_ids()), self.metric_hashes, extent])

    @property
    def label(self) -> str:
        return f"{self.setup_label} [{','.join(self.break_settings)}]"

    @property
    def repeat_probe_size(self) -> int:
        return min(self.settings["probe.size"], self.common.probe.part or self.common.probe.size)

    def list_group_ids(self) -> list[str]:
        return [group.id for group in self.groups.values()]

    def list_warnings(self) -> list[str]:
        return [warning for group in self.groups.values() for warning in describe_released_rows(group, self.out)]

    def get_current_job(self) -> "WitnessJob":
        """Return the job whose rows are measured next. It differs from `self` only with a `precision` target."""
        return self

    def read_progress(self) -> dict[str, dict[int, SeedProgress]]:
        """Return the progress by break name and seed."""
        return {name: self._read_group_progress(group) for name, group in self.groups.items()}

    def _read_group_progress(self, group: Group) -> dict[int, SeedProgress]:
        config, metrics, group_id = self.common, list(self.metric_hashes), group.id
        lags = (0, config.lag) if group.break_settings["_target_"] == "backflow.protocol.breaks.none" else (0,)
        points = list(itertools.product(metrics, lags, Horizon(config.horizon).grid)) if config.horizon else []
        rows = self.table.read_columns(self.out, group_id, "seed", "repeat", "metric", "status", "tv_delta")
        deltas, missing = defaultdict[int, dict[int, float]](dict), dict[tuple[int, int], set[object]]()
        for seed, repeat, metric, status, delta in rows:
            if repeat not in deltas[seed]:
                deltas[seed][repeat] = delta if status == "ok" else math.nan
                missing[seed, repeat] = {*metrics, *(points if status == "ok" else ())}
            missing[seed, repeat].discard(metric)
        if config.horizon:
            for seed, repeat, *point in CURVES.read_columns(self.out, group_id, "seed", "repeat", "metric", "lag", "h"):
                missing.get((seed, repeat), set()).discard(tuple(point))
        diagnosed = set(DIAGNOSTICS.read_columns(self.out, group_id, "seed")) if config.diagnostics else ()
        return {
            seed: SeedProgress(
                StoredRepeats(deltas[seed], {repeat for repeat in deltas[seed] if not missing[seed, repeat]}),
                config.stopping.count_required(config.repeats, deltas[seed]),
                config.diagnostics and (seed,) not in diagnosed,
            )
            for seed in config.seeds
        }

    def get_progress(self) -> list[GroupProgress]:
        result = []
        for name, group in self.groups.items():
            seeds = self._read_group_progress(group).values()
            expected, missing = sum(seed.expected_count for seed in seeds), sum(seed.missing_count for seed in seeds)
            complete = all(seed.complete for seed in seeds)
            result.append(GroupProgress(group.id, f"{self.setup_label} {name}", expected - missing, expected, complete))
        return result

    def get_unfinished_seeds(self) -> list[int]:
        job = self.get_current_job()
        progress = job.read_progress().values()
        return [seed for seed in job.common.seeds if not all(by_seed[seed].complete for by_seed in progress)]
