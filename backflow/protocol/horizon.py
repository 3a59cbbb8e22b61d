"""The steps at which the persistence and memory curves are read. Imports no torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Horizon:
    steps: int = 0  # after B; 0 for no curves
    lag: int = 4  # between applying `mean` and reading its effect

    @property
    def grid(self) -> list[int]:
        """0, the powers of two below the horizon, and the horizon.

        >>> Horizon(12).grid
        [0, 1, 2, 4, 8, 12]
        """
        return sorted({0, self.steps, *(2**power for power in range(self.steps.bit_length()))})

    @property
    def length(self) -> int:
        """The number of fresh batches that a repeat needs."""
        return self.steps + self.lag if self.steps else 0
