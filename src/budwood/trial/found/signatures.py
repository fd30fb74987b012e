"""Telling whether two processes have built an object alike, from a small sample of it.

A *signature* describes an object as the loop found it. It is a number for a number, and otherwise
a short text that is the same in every process which has built the same.
"""

from __future__ import annotations

import numbers
import os
from typing import Any

from xxhash import xxh3_64_hexdigest

from budwood.trial.found import contents, facets, memory
from budwood.trial.found.graph import Graph
from budwood.trial.inherit.mutations import is_timestamp_or_path
from budwood.trial.state.kinds import is_instance
from budwood.trial.state.samples import sample_of

Signature = int | float | str
_SAMPLED_ITEMS = 32
_DEPTH = 2


def signature(graph: Graph, value: Any) -> Signature:
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        number = int(value) if isinstance(value, numbers.Integral) else float(value)
        return "time" if is_timestamp_or_path(number) else number
    return xxh3_64_hexdigest(repr(_describe(graph, value, _DEPTH)).encode(errors="replace"))


def _describe(graph: Graph, value: Any, depth: int) -> Any:
    node = graph.nodes.get(id(value))
    if isinstance(value, str):
        return os.path.basename(value)  # A temporary folder has another name in each attempt.
    if isinstance(value, numbers.Real):
        return None if is_timestamp_or_path(abs(value)) else value
    if node is not None and node.table_sample is not None:
        return node.table_sample
    if node is not None and node.layout.content in contents.RNGS:
        return node.digest
    if memory.is_dense(value):
        return tuple(value.shape), _describe_elements(node, value)
    if not isinstance(value, list | tuple | dict | set):
        return type(value).__name__ if node is None else node.class_name
    layout = graph.layouts.of(value)
    parts = graph.first_parts(value, layout.facets[0]) if layout and layout.facets else list(value)
    if depth == 0 or isinstance(value, set):
        return len(parts)
    items = list(facets.values(parts))[:: len(parts) // _SAMPLED_ITEMS + 1]
    return len(parts), [_describe(graph, item, depth - 1) for item in items]


def _describe_elements(node: Any, array: Any) -> Any:
    if node is not None and node.layout.content is contents.ELEMENTS:
        return node.digest if isinstance(node.digest, int) else None
    return memory.digest(memory.copy_of(sample_of(array)))


def sample_of_table(value: Any) -> str | None:
    """Returns some rows of a data frame or a series as text, and None for any other value."""
    if not (is_instance(value, "pandas", "DataFrame") or is_instance(value, "pandas", "Series")):
        return None
    rows = value.iloc[:: len(value) // _SAMPLED_ITEMS + 1]
    text = repr(rows.to_numpy().tolist())
    return f"{value.shape} {'' if ' at 0x' in text else xxh3_64_hexdigest(text.encode())}"
