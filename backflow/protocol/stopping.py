"""The paper's early stopping (§4.3). Imports no torch, so that `status` can apply it to stored rows."""

import itertools
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import numpy as np
from pydantic import Field

from backflow.settings import Settings

NORMAL_95 = 1.959963984540054


@dataclass(frozen=True)
class StoredRepeats:
    """The stored repeats of one seed under one break."""

    deltas: Mapping[int, float] = field(default_factory=dict)  # TV's Δ; NaN for a retried or failed repeat
    complete: Collection[int] = ()  # the indices that have every metric and curve


class Stopping(Settings):
    """From `after` repeats on, and then `every` repeats, stop if the 95% half-width of TV's Δ is small enough."""

    half_width: float | None = Field(2e-4, ge=0)  # None: never stop early
    after: int = Field(64, ge=2)
    every: int = Field(32, ge=1)

    def should_stop(self, count: int, deltas: Mapping[int, float]) -> bool:
        """Whether the first `count` repeats suffice. `deltas` holds NaN for a retried or failed repeat."""
        if self.half_width is None or count < self.after or (count - self.after) % self.every:
            return False
        if any(repeat not in deltas for repeat in range(count)):
            return False
        values = np.array([deltas[repeat] for repeat in range(count)])
        values = values[~np.isnan(values)]
        return len(values) > 1 and bool(NORMAL_95 * values.std(ddof=1) / np.sqrt(len(values)) <= self.half_width)

    def split_at_checks(self, repeat_count: int) -> list[range]:
        """Blocks of repeats within which the rule is never evaluated.

        >>> Stopping(after=4, every=3).split_at_checks(9)
        [range(0, 4), range(4, 7), range(7, 9)]
        """
        bounds = [0, *range(self.after, repeat_count, self.every), repeat_count]
        return [range(*pair) for pair in itertools.pairwise(bounds)]

    def count_required(self, repeats: int, deltas: Mapping[int, float]) -> int:
        """The number of repeats at which `deltas` stop the run, or `repeats` if they do not."""
        checks = range(self.after, min(repeats, len(deltas) + 1), self.every)
        return next((count for count in checks if self.should_stop(count, deltas)), repeats)
