"""Hashing the whole value of a variable, so that two processes can compare it."""

from __future__ import annotations

import enum
import types
from collections import OrderedDict, deque
from typing import Any

from xxhash import xxh3_64

from budwood.trial.found import contents, facets
from budwood.trial.found.graph import Graph, Origin
from budwood.trial.found.layouts import Layout
from budwood.trial.found.pickler import ValuePickler, digest_of_pickle

_UNORDERED = (facets.ATTRIBUTES, facets.SLOTS)


def deep_digest(graph: Graph, root: Any) -> str:
    hasher = xxh3_64()
    numbers: dict[int, int] = {}
    visited: list[Any] = []
    pending = deque([root])
    while pending:
        value = pending.popleft()
        layout = graph.layouts.of(value)
        node = graph.nodes.get(id(value))
        if layout is None:
            words = _text_of(value)
        elif layout.is_left_alone:
            words = "output"
        elif id(value) in numbers and not isinstance(value, tuple):
            words = f"object {numbers[id(value)]}"
        elif node is not None and node.origin is Origin.SHARED:
            words = f"shared {_content_of(layout, value) if value is root else ''}"
        else:
            numbers[id(value)] = len(visited)
            visited.append(value)
            words = f"{type(value).__name__} {_content_of(layout, value)}"
            for facet in layout.facets:
                parts = _parts_in_order(value, facet)
                words += f" {len(parts)}"
                pending += parts
        hasher.update(f"{words}\n".encode(errors="replace"))
    return hasher.hexdigest()


def _text_of(value: Any) -> str:
    if isinstance(value, frozenset):
        return repr(sorted(map(repr, value)))
    text = repr(value)
    is_code = isinstance(value, types.FunctionType | type) and not isinstance(value, enum.Enum)
    return type(value).__name__ if is_code or " at 0x" in text else text


def _content_of(layout: Layout, value: Any) -> Any:
    content = layout.content
    try:
        if content is contents.GENERATOR:
            variables = value.gi_frame.f_locals.values() if value.gi_frame else ()
            return [each for each in variables if isinstance(each, int | float | str)]
        if content is None or content is contents.MUST_BE_NAMED:
            return None
        if content.digest:
            return content.digest(value)
        return digest_of_pickle(Graph(), value, ValuePickler)
    except Exception:  # What cannot be read has been named already, as state that is not saved.
        return None


def _parts_in_order(value: Any, facet: facets.Facet) -> list[Any]:
    parts = facet.read(value)
    if facet is facets.MEMBERS:
        return sorted(parts, key=_text_of)
    if facet in _UNORDERED:
        return [part for _, part in sorted(facets.pairs(parts), key=lambda pair: str(pair[0]))]
    if facet is facets.KEYS and type(value) is OrderedDict:
        return [
            key for key in parts if type(key) is not int
        ]  # Those of torch's hooks are counters.
    return [] if facet is facets.CLASS else list(facets.values(parts))
