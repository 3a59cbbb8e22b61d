"""The return value of `measure`. Statistics and figures, and their imports, are deferred until first use."""

import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from backflow.library.provenance import Provenance
from backflow.library.shard_export import ResultKey, build_groups, build_rows, save_result
from backflow.protocol.repeats import RepeatResult
from backflow.store.shards import CURVES, SHARDS
from backflow.store.tables import ParquetTable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

ESTIMATE_COLUMNS = ["mean", "ci_low", "ci_high"]
UNSAVED_KEY = ResultKey(name="measure", run="0", step=None)


class Result:
    """One measurement. Its intervals are computed over repeats, and apply only to the measured checkpoint."""

    def __init__(
        self, results: Sequence[RepeatResult], provenance: Provenance, degenerate: bool, noise_floor: float | None
    ) -> None:
        self.noise_floor = noise_floor  # the distance between a branch and its replay; None if every attempt diverged
        self._results, self._provenance = results, provenance
        self._quality = "degenerate" if degenerate else "ok"

    @cached_property
    def rows(self) -> pd.DataFrame:
        """One row per repeat, break and metric. Only finite rows whose `status` is `ok` enter the statistics."""
        columns = ["repeat", "break", "metric", "d1", "d2", "delta", "status", "lr_scale"]
        records = [row | {"break": result.break_name} for result in self._results for row in result.rows]
        return pd.DataFrame(records, columns=columns)

    @cached_property
    def summary(self) -> pd.DataFrame:
        """One row per break and metric: the mean of Δ, its 95% interval and the verdict."""
        columns = ["break", "metric", "n", "d1", "d2", *ESTIMATE_COLUMNS, "p", "q", "verdict"]
        columns += ["ratio", "ratio_ci_low", "ratio_ci_high", "retried", "failed", "identical", "step_inflation"]
        return self._group_summary[columns]

    @cached_property
    def effects(self) -> pd.DataFrame:
        """Paired differences of Δ between breaks. `none − mean` is the effect of the optimizer's memory."""
        from backflow.stats.paired import estimate_break_effects

        effects = estimate_break_effects(self._shard_rows, self._group_summary)
        return effects[["contrast", "meaning", "metric", "n", *ESTIMATE_COLUMNS, "p", "q", "verdict"]]

    @cached_property
    def curves(self) -> pd.DataFrame:
        """The persistence and memory curves, one row per point. Empty without a `horizon`."""
        from backflow.stats.curves import summarise_curves

        relative = ["relative", "relative_ci_low", "relative_ci_high"]
        points = self._group_summary[["group", "metric", "break"]].merge(summarise_curves(self._curve_rows))
        return points.reindex(columns=["curve", "break", "metric", "lag", "h", "n", *ESTIMATE_COLUMNS, *relative])

    @cached_property
    def half_lives(self) -> pd.DataFrame:
        """The memory curve's half-life in steps, one row per metric. `outcome` says why it is not finite."""
        from backflow.stats.half_lives import estimate_half_lives

        return estimate_half_lives(self._curve_rows).drop(columns=["group", "seeds"])

    def plot(self) -> "Figure":
        """Plot Δ under each break and, with a `horizon`, both curves. `figure.savefig(path)` saves the figure."""
        from backflow.report.result_figure import plot_result

        return plot_result(self._shard_rows, self._curve_rows)

    def save(
        self,
        out: str | os.PathLike[str],
        name: str = "model",
        run: str | int = 0,
        step: int | None = None,
        *,
        replicate: bool = False,
    ) -> list[Path]:
        """Add this result to the shards in `out`, for `backflow.load` and `backflow.aggregate`, and return their paths.

        `name` identifies the configuration, `run` one training run of it, and `step` the training step. The report's
        intervals are over runs. Saving a result again has no effect; different values under the same key are an error.
        Results are pooled only if what was measured agrees, unless `replicate` declares them replicates.
        """
        key = ResultKey.from_dict({"name": name, "run": run, "step": step, "replicate": replicate})
        return save_result(Path(out).expanduser(), self._results, self._provenance, key, self._get_columns(key))

    def __repr__(self) -> str:
        return self._format_output(as_html=False)

    def _repr_html_(self) -> str:
        return self._format_output(as_html=True)

    def _format_output(self, as_html: bool) -> str:
        from backflow.library.formatting import build_blocks, format_html, format_text

        repeat_count = self.rows["repeat"].nunique()
        blocks = build_blocks(self.summary, self.effects, self.half_lives, repeat_count, self.noise_floor)
        return format_html(blocks) if as_html else format_text(blocks)

    def _get_columns(self, key: ResultKey) -> dict[str, Any]:
        return self._provenance.columns | {"run": str(key.run), "base_quality": self._quality}

    def _build_rows(self, table: ParquetTable) -> pd.DataFrame:
        groups = build_groups(self._provenance, UNSAVED_KEY)
        return build_rows(table, self._results, groups, self._get_columns(UNSAVED_KEY))

    @cached_property
    def _shard_rows(self) -> pd.DataFrame:
        return self._build_rows(SHARDS)

    @cached_property
    def _curve_rows(self) -> pd.DataFrame:
        return self._build_rows(CURVES)

    @cached_property
    def _group_summary(self) -> pd.DataFrame:
        from backflow.stats.groups import summarise

        return summarise(self._shard_rows)
