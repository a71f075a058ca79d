"""Connected components. networkx has them too, but importing it would add a fifth of a second to every worker."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import TypeVar

Node = TypeVar("Node", bound=Hashable)


def connected(links: Iterable[tuple[Node, Node]]) -> list[frozenset[Node]]:
    """Return the sets of nodes that the links join, in the order in which they first appear."""
    component: dict[Node, set[Node]] = {}
    for link in links:
        larger, smaller = sorted((component.setdefault(node, {node}) for node in link), key=len, reverse=True)
        if larger is not smaller:
            larger |= smaller
            component.update(dict.fromkeys(smaller, larger))
    return [frozenset(nodes) for nodes in {id(nodes): nodes for nodes in component.values()}.values()]
