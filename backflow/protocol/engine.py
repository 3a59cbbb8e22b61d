"""The interface between the protocol and the code that executes its repeats."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

STOPPING_METRIC = ""  # the key of TV, which is computed even if the requested metrics exclude it


class RepeatRequest(NamedTuple):
    repeat: int
    break_names: Sequence[str]
    lr_scale: float = 1.0


class Reading(NamedTuple):
    """The point of a repeat at which the two branches are compared."""

    break_name: str
    quantity: str  # d1, d2, update_ratio (the same under every metric), or a curve: persistence or memory
    lag: int = 0
    h: int = 0


Distances = dict[str, float]  # by metric
RepeatDistances = dict[Reading, Distances]


class Engine(Protocol):
    def measure_repeats(self, requests: Iterable[RepeatRequest]) -> Iterator[RepeatDistances]:
        """Yield each request's distances, in order. Readings that follow a non-finite one may be absent.

        An engine may consume `requests` ahead of its results, and must accept another call between two results.
        """
