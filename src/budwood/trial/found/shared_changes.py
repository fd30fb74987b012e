"""Noticing when a loop changes a shared object that its results depend on.

A shared object is never rolled back. That is right for a cache or a list of results, and wrong for
the objects that are watched here.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any

from budwood.trial.found import contents, facets, memory
from budwood.trial.found.changes import is_same
from budwood.trial.found.graph import MISSING, Graph, Node, Origin
from budwood.trial.found.shared import is_trained
from budwood.trial.frames import Frame
from budwood.trial.inherit.optimizer_settings import is_optimizer
from budwood.trial.state.kinds import is_instance
from budwood.trial.state.samples import sample_of

_SHORTEST_DATA = 16
_MOST_WATCHED_PARTS = 500
_TRAINING_CLASSES = frozenset(
    {
        *("torch.nn.modules.module.Module", "torch.utils.data.dataset.Dataset"),
        *("torch.utils.data.sampler.Sampler", "gymnasium.core.Env"),
    }
)

Reader = Callable[[], Any]
"""Returns a value that changes when the watched object does."""


class SharedChanges:
    """Watches models, optimizers, RNGs, iterators, the order of data, and what a call resets."""

    def __init__(self, graph: Graph, frames: list[Frame]) -> None:
        self._graph = graph
        self._watched: list[tuple[Node, Reader, Any]] = []
        shared = [node for node in graph.nodes.values() if node.origin is Origin.SHARED]
        for node in shared:
            self._watch_by_kind(node)
            for key in _keys_set_by_the_call(node):
                self._watch(node, partial(_part_at, node, key))
        for frame in frames:
            self._watch_what_a_frame_uses(frame)

    def changed(self) -> Iterator[Node]:
        for node, read, at_first in self._watched:
            if read() != at_first:
                yield node

    def _watch(self, node: Node, read: Reader) -> None:
        self._watched.append((node, read, read()))

    def _watch_by_kind(self, node: Node) -> None:
        value = node.value
        content = node.layout.content
        if content is not None and content.digest is not None and content in contents.RNGS:
            self._watch(node, partial(content.digest, value))
        elif content is contents.ELEMENTS and is_instance(value, "torch.nn", "Parameter"):
            self._watch(node, partial(_count_of_changes, [value]))
        elif is_trained(node) and is_optimizer(value):
            parameters = [each for group in value.param_groups for each in group["params"]]
            self._watch(node, partial(_count_of_changes, parameters))
        elif is_trained(node):
            self._watch(node, partial(self._parts_of, value, 1))
        elif _takes_part_in_training(node):
            self._watch(node, partial(_numbers_in, value))
        elif content is contents.ELEMENTS and value.nbytes >= 8 * _SHORTEST_DATA:
            if _is_contiguous_on_the_cpu(value):
                self._watch(node, partial(_sample_of_array, value))
        elif type(value) is list and len(value) >= _SHORTEST_DATA:
            self._watch(
                node, partial(_has_been_reordered, value, value[:_SHORTEST_DATA], len(value))
            )

    def _watch_what_a_frame_uses(self, frame: Frame) -> None:
        variables = frame.read_all()
        for name, key in frame.bytecode.resets_before(frame.first_position):
            if node := self._shared_node(variables.get(name)):
                whole = partial(self._parts_of, node.value, 3)
                self._watch(node, whole if key is None else partial(_part_at, node, key))
        for name in (*frame.code.co_names, *frame.code.co_varnames, *frame.code.co_freevars):
            node = self._shared_node(variables.get(name))
            is_an_iterator = node is not None and hasattr(type(node.value), "__next__")
            if node and is_an_iterator and not node.layout.is_left_alone and node.layout.content:
                self._watch(node, object)  # Nothing shows how far an iterator has got.

    def _shared_node(self, value: Any) -> Node | None:
        node = self._graph.nodes.get(id(value))
        return node if node is not None and node.origin is Origin.SHARED else None

    def _parts_of(self, value: Any, depth: int) -> Any:
        layout = self._graph.layouts.of(value)
        if layout is None or depth == 0:
            return _identity(value)
        if layout.content is contents.ELEMENTS:
            return _sample_of_array(value)
        described = []
        for facet in layout.facets:
            if facet is not facets.CLASS:
                parts = facet.read(value)
                first_parts = islice(facets.values(parts), _MOST_WATCHED_PARTS)
                described.append(
                    (len(parts), [self._parts_of(each, depth - 1) for each in first_parts])
                )
        return described


def _takes_part_in_training(node: Node) -> bool:
    """Whether the object is a layer, a data set, a sampler or an environment, or their class."""
    if {facets.ATTRIBUTES, facets.CLASS_ATTRIBUTES}.isdisjoint(node.layout.facets):
        return False
    cls = node.value if facets.CLASS_ATTRIBUTES in node.layout.facets else type(node.value)
    return any(f"{base.__module__}.{base.__name__}" in _TRAINING_CLASSES for base in cls.__mro__)


def _numbers_in(value: Any) -> dict[str, str]:
    """A flag such as `training` is left out, as each step sets it before it matters."""
    return {name: repr(part) for name, part in vars(value).items() if type(part) in (int, float)}


def _keys_set_by_the_call(node: Node) -> Iterator[Any]:
    """Yield the attributes or the keys to which the code above the loop has given other values."""
    for facet, before in node.parts_before_the_call.items():
        earlier = dict(facets.pairs(before))
        for key, part in facets.pairs(facet.read(node.value)):
            if not is_same(earlier.get(key, MISSING), part):
                yield key


def _part_at(node: Node, key: Any) -> Any:
    for facet in node.layout.facets:
        parts = dict(facets.pairs(facet.read(node.value)))
        if key in parts:
            return _identity(parts[key])
    return None


def _identity(value: Any) -> Any:
    if isinstance(value, float):
        return repr(value)  # NaN must equal itself.
    return value if isinstance(value, int | str) else id(value)


def _count_of_changes(parameters: list[Any]) -> list[int]:
    return [0 if each.is_inference() else each._version for each in parameters]


def _is_contiguous_on_the_cpu(array: Any) -> bool:
    """Taking a sample of any other tensor would copy it, or wait for its device."""
    return not memory.is_tensor(array) or bool(array.is_cpu and array.is_contiguous())


def _sample_of_array(array: Any) -> int:
    return memory.digest(memory.copy_of(sample_of(array)))


def _has_been_reordered(items: list[Any], first_items: list[Any], length: int) -> bool:
    """A list that grows or shrinks holds results or work to do, and is no data set."""
    return len(items) == length and not all(map(is_same, first_items, items))
