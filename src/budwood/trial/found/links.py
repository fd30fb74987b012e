"""Mending the links that restoring a named object has broken.

An optimizer's `load_state_dict`, for one, replaces its parameter groups by copies. The loop may
hold the old groups in a variable. So each copy gives its state to the object that it has displaced,
and that object is put back.
"""

from __future__ import annotations

from collections.abc import Container
from typing import Any

from budwood.trial.found import contents, facets, memory
from budwood.trial.found.changes import Changes, compare_parts
from budwood.trial.found.graph import Graph, Node, Origin


def put_back_links(graph: Graph, saved: Changes) -> None:
    """`saved` has the loop's own changes. A link that the loop itself has broken stays broken."""
    mender = _Mender(graph, saved.nodes())
    saved_parts = {(change.node, change.facet): change for change in saved.of_parts}
    for node in graph.own:
        if node.origin is not Origin.NAMED:
            continue
        mender.settled.add(node)
        for difference in compare_parts(graph, node, set()):
            if difference.removed and difference.facet is facets.ATTRIBUTES:
                # A pickle may leave attributes out. Those that the loop has deleted go later.
                vars(node.value).update({**node.parts[facets.ATTRIBUTES], **vars(node.value)})  # type: ignore[dict-item]
            change = saved_parts.get((node, difference.facet))
            if change is None or not change.is_whole:
                mender.put_back(node, difference.facet, change.parts if change else ())


class _Mender:
    """Moves the state of copies into the objects of the graph.

    Attributes:
        settled: The objects that are done. Taking the state of another copy would fill such an
            object with copies again.
    """

    def __init__(self, graph: Graph, changed: set[Node]) -> None:
        self._graph = graph
        self._changed = changed
        self.settled: set[Node] = set()

    def put_back(self, holder: Node, facet: facets.Facet, rebound: Container[Any]) -> None:
        parts = facet.read(holder.value)
        for key, node, copy in self._displaced(holder.parts[facet], parts):
            if key not in rebound and self._can_take_state(node, copy):
                self._take_state(node, copy)
                parts[key] = node.value
        facet.write(holder.value, parts)

    def _displaced(self, first: facets.Parts, now: facets.Parts) -> list[tuple[Any, Node, Any]]:
        """Returns the key, the node and the copy of each part whose place a copy has taken."""
        nodes = self._graph.nodes
        originals = dict(facets.pairs(first))
        displaced = []
        for key, copy in facets.pairs(now):
            node = nodes.get(id(originals.get(key)))
            if node and id(copy) not in nodes and type(copy).__name__ == node.class_name:
                displaced.append((key, node, copy))
        return displaced

    def _can_take_state(self, node: Node, copy: Any) -> bool:
        """Where the object cannot, as with a generator, the copy must stay."""
        content = node.layout.content
        if node.origin is not Origin.NAMED:
            return True
        if content is contents.ELEMENTS:
            return memory.is_dense(copy) and copy.shape == node.value.shape
        if content is None or content in contents.RNGS:
            return not node.layout.is_left_alone
        return node in self._changed

    def _take_state(self, node: Node, copy: Any) -> None:
        if node.origin is not Origin.NAMED or node in self.settled or facets.CLOSURE in node.parts:
            return
        self.settled.add(node)
        content = node.layout.content
        if content is not None and content in (contents.ELEMENTS, *contents.RNGS):
            content.set(node.value, content.get(copy))
        for facet, first in node.parts.items():
            if facet in (facets.CLASS, facets.TENSOR, facets.KEYS):
                continue
            if facet.is_mutable:
                facet.write(node.value, facet.read(copy))
                continue
            for _, part, its_copy in self._displaced(first, facet.read(copy)):
                if self._can_take_state(part, its_copy):
                    self._take_state(part, its_copy)
