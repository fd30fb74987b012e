"""The one walker over the user's objects.

A *part* of a value is one of its items or attributes, as a pair of a key and a value. `parts`
reads the parts of one value, `with_part` replaces a part, and `walk` follows parts to any depth.
A caller decides where a walk goes by the function that it gives to `walk`, as `search` does.
"""

from __future__ import annotations

import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple

Parts = Iterable[tuple[Any, Any]]
"""Pairs of a key and a value, as `dict.items` gives them."""

CONTAINERS = (list, tuple, Mapping)
_OPAQUE = (str, bytes, type, types.FunctionType, types.MethodType, types.ModuleType)
_SCALAR_TYPES = frozenset({str, int, float, bool, types.NoneType})
_SEARCH_DEPTH = 8
_LONGEST_SEARCHED = 1000
"""A container with more items than this holds data rather than settings."""


class Node(NamedTuple):
    """A value that a walk has reached."""

    path: tuple[Any, ...]
    """The keys that lead to the value, beginning with the key of its root."""
    value: Any

    @property
    def name(self) -> str:
        """The path as text, such as "agent.optimizers.0". Checkpoints store these names."""
        return ".".join(map(str, self.path))


def items(container: Any) -> Parts:
    """Returns the items of a mapping by their keys, or the items of a sequence by their indexes."""
    if isinstance(container, Mapping):
        return container.items()
    return enumerate(container)


def attributes(value: Any) -> Parts:
    """Returns the attributes that the instance itself holds."""
    return getattr(value, "__dict__", {}).items()


def parts(value: Any) -> list[tuple[Any, Any]]:
    """Returns a container's items or an object's attributes. Code and arrays have no parts."""
    if isinstance(value, CONTAINERS):
        return list(items(value))
    if isinstance(value, _OPAQUE) or hasattr(type(value), "shape"):
        return []
    return list(attributes(value))


def with_part(owner: Any, key: Any, part: Any) -> Any:
    """Replace one part, and return the owner. A tuple is immutable, so a new tuple is returned."""
    if isinstance(owner, tuple):
        changed = list(owner)
        changed[key] = part
        # A named tuple is made from a sequence by its `_make`.
        make_tuple = getattr(type(owner), "_make", type(owner))
        return make_tuple(changed)
    if isinstance(owner, MutableMapping | list):
        owner[key] = part
    else:
        setattr(owner, key, part)
    return owner


def walk(
    roots: Parts, parts_to_visit: Callable[[Node], Parts], *, breadth_first: bool = False
) -> Iterator[Node]:
    """Yield each root, and every part that `parts_to_visit` leads to.

    A node is yielded before `parts_to_visit` is called for it. The walk does not notice cycles,
    so `parts_to_visit` must end them.
    """
    pending = deque(Node((key,), value) for key, value in roots)
    while pending:
        node = pending.popleft()
        yield node
        children = [Node((*node.path, key), part) for key, part in parts_to_visit(node)]
        if breadth_first:
            pending.extend(children)
        else:
            pending.extendleft(reversed(children))


def search(
    roots: Mapping[str, Any], stop_at: Callable[[Any], bool] | None = None
) -> Iterator[Node]:
    """Yield the values under `roots` that are cheap to reach, the nearest first.

    An object with parts is yielded only once, under its shortest path. A value for which
    `stop_at` is true is yielded, but its parts are not.
    """
    # The objects are kept here so that no other object can be given one of their ids.
    visited: dict[int, Any] = {}

    def parts_to_visit(node: Node) -> Parts:
        value = node.value
        if type(value) in _SCALAR_TYPES or id(value) in visited or _is_long(value):
            return ()
        all_parts = parts(value)
        if not all_parts:
            return ()
        visited[id(value)] = value
        if len(node.path) == _SEARCH_DEPTH or (stop_at is not None and stop_at(value)):
            return ()
        return [(key, part) for key, part in all_parts if isinstance(key, str | int)]

    for node in walk(roots.items(), parts_to_visit, breadth_first=True):
        if id(node.value) not in visited:
            yield node


def _is_long(value: Any) -> bool:
    return isinstance(value, CONTAINERS) and len(value) > _LONGEST_SEARCHED
