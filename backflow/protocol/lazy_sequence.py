"""A sequence of batches that are built on access, so that memory does not grow with the number of steps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

Item = TypeVar("Item")


@dataclass(frozen=True)
class LazySequence(Sequence[Item]):
    """`build_item` must return the same item whenever it is called with the same index.

    >>> list(LazySequence(range(5), lambda index: index**2)[1:][::2])
    [1, 9]
    """

    indices: range
    build_item: Callable[[int], Item]

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: Any) -> Any:
        selection = self.indices[index]
        return LazySequence(selection, self.build_item) if isinstance(selection, range) else self.build_item(selection)

    def __iter__(self) -> Any:
        return map(self.build_item, self.indices)
