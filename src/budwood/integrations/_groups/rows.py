"""Cutting a collated batch, where each of its tensors has one row for each sample."""

from __future__ import annotations

import copy
from collections.abc import Callable, MutableMapping
from typing import Any

import torch


class NotInRows(Exception):
    """The batch holds something that is not known to have one row for each sample."""


def row_shapes(batch: Any, samples: int) -> list[tuple[int, ...]] | None:
    """Returns the shape of one row of each tensor, or None if the batch is not in rows.

    >>> row_shapes({"ids": torch.ones(2, 7), "names": ["a", "b"]}, samples=2)
    [(7,)]
    """
    shapes = []

    def note(rows: Any) -> Any:
        if torch.is_tensor(rows):
            shapes.append(tuple(rows.shape[1:]))
        return rows

    try:
        _map_rows(batch, samples, note)
    except NotInRows:
        return None
    return shapes


def cut(batch: Any, samples: int, part: slice) -> Any:
    """Returns some of the batch's rows, or raises `NotInRows`."""
    return _map_rows(batch, samples, lambda rows: rows[part])


def _map_rows(value: Any, samples: int, change: Callable[[Any], Any]) -> Any:
    if value is None or isinstance(value, str | bool):
        return value
    if _is_tensor_of_rows(value, samples):
        return change(value)
    if isinstance(value, MutableMapping):
        changed = copy.copy(value)
        changed.update({key: _map_rows(item, samples, change) for key, item in value.items()})
        return changed
    if not isinstance(value, list | tuple):
        raise NotInRows  # Even a number may be a count over the whole batch.
    has_fields = any(_is_tensor_of_rows(item, samples) for item in value)
    if len(value) == samples and not has_fields and not hasattr(value, "_fields"):
        return change(value)
    fields = [_map_rows(item, samples, change) for item in value]
    return type(value)(*fields) if hasattr(value, "_fields") else type(value)(fields)


def _is_tensor_of_rows(value: Any, samples: int) -> bool:
    is_dense = torch.is_tensor(value) and value.layout == torch.strided and not value.is_nested
    return bool(is_dense and value.shape[:1] == (samples,))
