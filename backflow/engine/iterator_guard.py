"""Keeping a user's iterators unconsumed. An iterator cannot be rewound, so no snapshot could restore it."""

import copy
import io
import itertools
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from backflow.engine.object_graph import Node, is_opaque
from backflow.errors import BackflowError

_COPYABLE_TYPES: tuple[type, ...] = (itertools.count, type(iter([])), type(iter(())), type(iter(range(0))))


class IteratorGuard:
    """Replaces each iterator that the nodes refer to by a proxy, until the baseline is restored."""

    def __init__(self) -> None:
        self.thread_id, self.is_enabled = threading.get_ident(), True

    def replace_iterators(self, nodes: list[Node], candidates: list[Any]) -> None:
        iterators = (x for x in candidates if hasattr(type(x), "__next__") and not isinstance(x, io.IOBase))
        proxies = {id(iterator): _Proxy(iterator, self) for iterator in iterators if is_opaque(iterator)}
        for target, accessor, content, _ in nodes if proxies else ():
            if type(content) is list and not proxies.keys().isdisjoint(map(id, content)):
                accessor.write(target, [proxies.get(id(item), item) for item in content])

    @contextmanager
    def disable(self) -> Iterator[None]:
        self.is_enabled = False
        try:
            yield
        finally:
            self.is_enabled = True


class _Proxy:
    """Advances a copy if there can be one; the replay check then finds out whether its values matter."""

    def __init__(self, iterator: Any, guard: IteratorGuard) -> None:
        self._iterator, self._guard = iterator, guard
        with warnings.catch_warnings(action="ignore"):  # copying itertools objects is deprecated
            self._copy = copy.copy(iterator) if type(iterator) in _COPYABLE_TYPES else None

    def __iter__(self) -> "_Proxy":
        return self

    def __next__(self) -> Any:
        if not self._guard.is_enabled or threading.get_ident() != self._guard.thread_id:
            return next(self._iterator)
        if self._copy is None:
            raise BackflowError(
                f"A step or prediction reads from an iterator ({type(self._iterator).__name__}), so the branches would "
                "receive different data. Read from it in `draw`, and put the values in the batches."
            )
        return next(self._copy)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._iterator, name)
