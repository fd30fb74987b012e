"""Checking that a continued trial has built its data as it did before.

What the loop leaves unchanged is not saved, so an unseeded split would go unnoticed without this.
"""

from __future__ import annotations

from collections.abc import Container, Iterator

from budwood.trial.found import facets, memory
from budwood.trial.found.graph import Graph, Node, Origin
from budwood.trial.found.signatures import signature
from budwood.trial.frames import Frame

_SHORTEST_DATA_LIST = 8
_MOST_ITEMS = 100
"""The items of a longer container are not checked one by one, as its own signature samples them."""

DataDigests = dict[str, list[int]]
"""For each variable, the number of its unchanged arrays and lists, and the sum of their hashes."""


class BuiltData:
    """The signatures of the arrays, tables and lists that the function has built."""

    def __init__(self, graph: Graph, frames: list[Frame]) -> None:
        self._dead = {
            (frame, name)
            for frame in frames
            for name in frame.read().keys() - frame.bytecode.live_variables(frame.first_position)
        }
        self._data = [
            (node.variable.label, node, int(str(signature(graph, node.value)), 16))
            for node in graph.own
            if _is_data(node) and self._can_be_read(node.variable)
        ]

    def _can_be_read(self, variable: Node) -> bool:
        if variable.holder is None or variable.facet is not facets.VARIABLES:
            return True
        return (variable.holder.value, variable.key) not in self._dead

    def digests(self, changed: Container[Node]) -> DataDigests:
        digests: DataDigests = {}
        for label, node, digest in self._data:
            if node not in changed:
                count, total = digests.get(label, (0, 0))
                digests[label] = [count + 1, (total + digest) % 2**63]
        return digests

    def built_differently(self, saved: DataDigests, changed: Container[Node]) -> Iterator[str]:
        """Yield the variables that differ. Other counts mean that some data is in a cache now."""
        for label, (count, total) in self.digests(changed).items():
            if label in saved and count == saved[label][0] and total != saved[label][1]:
                yield label


def _is_data(node: Node) -> bool:
    holder = node.holder
    if node.origin is not Origin.FOUND or holder is None or node.facet is None:
        return False
    if len(holder.parts.get(node.facet, ())) > _MOST_ITEMS and node.facet is not facets.VARIABLES:
        return False
    if node.table_sample is not None or memory.is_dense(node.value):
        return True
    return len(node.parts.get(facets.LIST, ())) >= _SHORTEST_DATA_LIST
