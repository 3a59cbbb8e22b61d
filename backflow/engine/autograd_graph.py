"""Traversal of an autograd graph."""

from collections.abc import Iterable
from typing import Any


def list_graph_nodes(roots: Iterable[Any]) -> list[Any]:
    """Return the nodes that are reachable from `roots`, each after all the nodes that compute its inputs."""
    ordered, visited, pending = [], set(), [(root, False) for root in roots]
    while pending:
        node, is_expanded = pending.pop()
        if is_expanded:
            ordered.append(node)
        elif node is not None and node not in visited:
            visited.add(node)
            pending += [(node, True), *((parent, False) for parent, _ in node.next_functions)]
    return ordered
