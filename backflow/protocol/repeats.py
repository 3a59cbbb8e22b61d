"""The repeats of one seed on any engine: early stopping, retries after non-finite values, and result rows."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from backflow.protocol.engine import STOPPING_METRIC, Engine, Reading, RepeatDistances, RepeatRequest
from backflow.protocol.stopping import Stopping, StoredRepeats

RETRY_LR_SCALES = (0.5, 0.25, 0.125)


@dataclass(frozen=True)
class RepeatResult:
    """One repeat under one break: a row for each metric, and the points of the two curves."""

    break_name: str
    repeat: int
    rows: list[dict[str, Any]]
    points: list[dict[str, Any]]

    @property
    def stopping_delta(self) -> float:
        return self.rows[0]["tv_delta"] if self.rows[0]["status"] == "ok" else math.nan


def run_repeats(
    engine: Engine, seed: int, repeat_count: int, stopping: Stopping, stored: Mapping[str, StoredRepeats]
) -> Iterator[list[RepeatResult]]:
    """Yield the results of each repeat that is not in `stored`, by break name, until the stopping rule applies."""
    deltas = {name: dict(repeats.deltas) for name, repeats in stored.items()}
    active = list(stored)
    for block in stopping.split_at_checks(repeat_count):
        active = [name for name in active if not stopping.should_stop(block.start, deltas[name])]
        missing = {index: [name for name in active if index not in stored[name].complete] for index in block}
        requests = [RepeatRequest(index, names) for index, names in missing.items() if names]
        for request, distances in zip(requests, engine.measure_repeats(requests), strict=True):
            results = _retry_until_finite(engine, seed, request, distances)
            for result in results:
                deltas[result.break_name].setdefault(request.repeat, result.stopping_delta)
            yield results


def _retry_until_finite(
    engine: Engine, seed: int, request: RepeatRequest, distances: RepeatDistances
) -> list[RepeatResult]:
    results = {name: _build_result(seed, request, name, distances) for name in request.break_names}
    for lr_scale in RETRY_LR_SCALES:
        if failed := [name for name, result in results.items() if result.rows[0]["status"] == "failed"]:
            retry = RepeatRequest(request.repeat, failed, lr_scale)
            (distances,) = engine.measure_repeats([retry])
            results |= {name: _build_result(seed, retry, name, distances) for name in failed}
    return list(results.values())


def _build_result(seed: int, request: RepeatRequest, name: str, distances: RepeatDistances) -> RepeatResult:
    d1 = distances[Reading(name, "d1")]
    undefined = dict.fromkeys(d1, math.nan)
    d2 = distances.get(Reading(name, "d2"), undefined)
    # TV is finite whenever the predictions are, so an undefined user metric does not affect the other metrics' rows.
    status = "ok" if request.lr_scale == 1 else "retried"
    if not math.isfinite(tv_delta := d2[STOPPING_METRIC] - d1[STOPPING_METRIC]):
        status, d1, d2 = "failed", undefined, undefined
    keys = {m: {"seed": seed, "repeat": request.repeat, "metric": m} for m in d1 if m != STOPPING_METRIC}
    common = {"tv_delta": tv_delta, "status": status, "lr_scale": request.lr_scale}
    common["update_ratio"] = (
        distances[Reading(name, "update_ratio")][STOPPING_METRIC] if status != "failed" else math.nan
    )
    rows = [key | {"d1": d1[m], "d2": d2[m], "delta": d2[m] - d1[m]} | common for m, key in keys.items()]
    points = [
        key | {"curve": reading.quantity, "lag": reading.lag, "h": reading.h, "value": values[metric]}
        for metric, key in keys.items()
        for reading, values in distances.items()
        if status == "ok" and reading.break_name == name and reading.quantity in ("persistence", "memory")
    ]
    return RepeatResult(name, request.repeat, rows, points)
