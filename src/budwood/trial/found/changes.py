"""Comparing the objects of a graph with what they were at first."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import is_
from typing import Any

from budwood.trial.found import contents, facets, memory
from budwood.trial.found.contents import Content
from budwood.trial.found.facets import Facet, Parts
from budwood.trial.found.graph import MISSING, Graph, Node, Origin
from budwood.trial.found.layouts import SCALARS, Layout
from budwood.trial.found.obstacles import Obstacle, Unsaveable
from budwood.trial.found.pickler import digest_of_pickle
from budwood.trial.found.signatures import sample_of_table
from budwood.trial.state.kinds import is_lazy

_UNCHANGING = object()
"""This is the digest of an object that is not compared, as a change to it is not the trial's."""
_BYTES_LIKE_ONE_OBJECT = 5000
"""Comparing one object takes about as long as hashing this many bytes."""


@dataclass
class PartsChange:
    """How one facet of an object differs from what it was at first."""

    node: Node
    facet: Facet
    parts: Parts
    """The parts that are new or, if `is_whole`, all the parts."""
    is_whole: bool = False
    removed: list[Any] = field(default_factory=list)


@dataclass
class ContentChange:
    """The content of an object, which differs from what it was at first."""

    node: Node
    content: Content
    state: Any


@dataclass
class Changes:
    """All that has happened to the objects of a graph."""

    of_parts: list[PartsChange] = field(default_factory=list)
    of_content: list[ContentChange] = field(default_factory=list)
    replaced: set[int] = field(default_factory=set)
    """The ids of the objects that cannot be restored in place, and so are saved as new objects."""
    unsaveable: dict[Node, Obstacle] = field(default_factory=dict)
    """The objects that have changed or may have, each with the reason why it cannot be saved."""
    compared_bytes: int = 0

    def nodes(self) -> set[Node]:
        return {each.node for each in self.of_parts} | {each.node for each in self.of_content}


def note_first_content(graph: Graph, node: Node) -> None:
    """Take the digest of a node's content. Named arrays need none, as they are always saved."""
    content = node.layout.content
    if content is None or content is contents.DATA or content is contents.SHARDED:
        return
    if content is contents.NATIVE:
        node.table_sample = sample_of_table(node.value)
    if content is contents.MUST_BE_NAMED and node.origin is Origin.NAMED:
        node.layout = Layout(content=contents.ROW_GRADIENTS)
    if content is contents.ELEMENTS and graph.is_in_shared_memory(node.value):
        node.digest = _UNCHANGING
    elif content is not contents.ELEMENTS or node.origin is not Origin.NAMED:
        try:
            node.digest = _digest(graph, node)
        except Unsaveable:
            node.digest = None
    node.has_changed = node.is_saved_whole and content in contents.RNGS


def _digest(graph: Graph, node: Node) -> Any:
    content = node.layout.content
    assert content is not None
    if content.digest is not None:
        return content.digest(node.value)
    return digest_of_pickle(graph, node.value)


def compare(graph: Graph) -> Changes:
    changes = Changes(compared_bytes=len(graph.own) * _BYTES_LIKE_ONE_OBJECT)
    for node in graph.own:
        if node.layout.content is not None:
            try:
                _compare_content(graph, node, changes)
            except Unsaveable as error:
                changes.unsaveable[node] = error.obstacle
    if changes.replaced:
        _replace_immutable_holders(graph, changes.replaced)
    for node in graph.own:
        if id(node.value) in changes.replaced:
            continue
        if node.is_saved_whole:
            changes.of_parts += _all_parts(node)
        elif changes.replaced or not _is_plainly_unchanged(node):
            changes.of_parts += compare_parts(graph, node, changes.replaced)
    return changes


def has_left_its_first_content(node: Node) -> bool:
    """After `compare`: whether a content that is saved only once it has changed has done so."""
    if node.digest is None:
        return False
    is_an_array = node.layout.content is contents.ELEMENTS
    return node.has_changed or (is_an_array and memory.placement(node.value) != node.placement)


def _compare_content(graph: Graph, node: Node, changes: Changes) -> None:
    value = node.value
    content = node.layout.content
    assert content is not None
    if content is contents.DATA:
        if is_lazy(value):
            return
    elif content is contents.ELEMENTS and memory.placement(value) != node.placement:
        if not memory.is_tensor(value):
            changes.replaced.add(id(value))
            return
        content = contents.DATA
    elif node.digest is _UNCHANGING:
        return
    elif node.digest is not None and not node.has_changed:
        if _digest(graph, node) == node.digest:
            changes.compared_bytes += value.nbytes if content is contents.ELEMENTS else 0
            return
        node.has_changed = content is not contents.ROW_GRADIENTS
    elif node.digest is None and content.digest is None:
        _digest(graph, node)  # This raises if the object cannot be pickled.

    state = content.get(value)
    if state is contents.REPLACE:
        changes.replaced.add(id(value))
    else:
        changes.of_content.append(ContentChange(node, content, state))


def _replace_immutable_holders(graph: Graph, replaced: set[int]) -> None:
    """A tuple or a bound method cannot be given another part, so it is replaced as well."""
    count = 0
    while count < len(replaced):
        count = len(replaced)
        for node in graph.own:
            for facet, parts in node.parts.items():
                is_fixed = not facet.is_mutable and facet is not facets.KEYS
                if is_fixed and not replaced.isdisjoint(map(id, facets.values(parts))):
                    replaced.add(id(node.value))


def _is_plainly_unchanged(node: Node) -> bool:
    """Most nodes are the lists and dicts of data, so this looks at those without copying them."""
    value = node.value
    if type(value) is list:
        return _are_identical(node.parts[facets.LIST], value)
    return type(value) is dict and _are_identical(node.parts.get(facets.ITEMS, [None]), value)


def _all_parts(node: Node) -> Iterator[PartsChange]:
    for facet, first in node.parts.items():
        if not facet.is_mutable:
            continue
        now = facet.read(node.value)
        if facet.replace is not None:
            yield PartsChange(node, facet, now, is_whole=True)
        else:
            yield PartsChange(node, facet, now, removed=[key for key in first if key not in now])


def compare_parts(graph: Graph, node: Node, replaced: set[int]) -> Iterator[PartsChange]:
    """Yield a change for each facet of the object that differs from what it was at first."""
    for facet, first in node.parts.items():
        if not facet.is_mutable:
            continue
        now = facet.read(node.value)
        if _are_identical(first, now) and not (replaced and _holds_any(now, replaced)):
            if facet is facets.MEMBERS and _hides_objects(graph, now):
                yield PartsChange(node, facet, now, is_whole=True)
        elif isinstance(first, dict) and isinstance(now, dict):
            yield from _compare_keyed(node, facet, first, now, replaced)
        else:
            yield PartsChange(node, facet, now, is_whole=True)


def _compare_keyed(
    node: Node, facet: Facet, first: dict[Any, Any], now: dict[Any, Any], replaced: set[int]
) -> Iterator[PartsChange]:
    if facet is facets.ITEMS:
        has_only_grown = len(now) >= len(first) and all(map(is_, first, now))
        if not has_only_grown or not replaced.isdisjoint(map(id, now)):
            yield PartsChange(node, facet, now, is_whole=True)
            return
    new_parts = {
        key: part
        for key, part in now.items()
        if id(part) in replaced or not is_same(first.get(key, MISSING), part)
    }
    removed = [key for key in first if key not in now]
    if new_parts or removed:
        yield PartsChange(node, facet, new_parts, removed=removed)


def is_same(first: Any, now: Any) -> bool:
    if first is now:
        return True
    if type(first) is not type(now) or type(now) not in SCALARS:
        return False
    # Only its text tells 0.0 from -0.0, and makes NaN equal to itself.
    return repr(first) == repr(now) if type(now) in (float, complex) else bool(first == now)


def _are_identical(first: Parts, now: Parts) -> bool:
    if len(first) != len(now):
        return False
    if not all(map(is_, first, now)):
        return False
    if isinstance(first, dict) and isinstance(now, dict):
        return all(map(is_, first.values(), now.values()))
    return True


def _holds_any(parts: Parts, ids: set[int]) -> bool:
    return not (ids.isdisjoint(map(id, parts)) and ids.isdisjoint(map(id, facets.values(parts))))


def _hides_objects(graph: Graph, members: Parts) -> bool:
    """Whether a set holds objects that have no address, so that their changes would go unseen."""
    return any(id(each) not in graph.nodes and graph.layouts.of(each) for each in members)
