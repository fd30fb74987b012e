"""Guessing from a batch's data which ids each `Embedding` will be asked for.

Only the user's function knows that. But most functions hand a layer the same part of each batch,
so that part is learned from what the layer was asked for in an earlier batch.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

_MOST_COLUMNS = 256
"""The columns of a wider array are not tried one by one."""
_TENSOR_DTYPES = (torch.int64, torch.int32, torch.int16, torch.uint8, torch.float32, torch.float64)
_Path = tuple[Any, ...]


class _Field(NamedTuple):
    """A part of a batch's data that may hold ids."""

    path: _Path
    """The keys that lead to an array."""
    column: int | None
    """The column of that array, or None for all of it."""


class IdFields:
    """Knows, for the batches of one data set, the fields that hold the ids of each table."""

    def __init__(self) -> None:
        self._fields_by_table: dict[str, list[_Field]] = {}
        self._missed_batches = 0

    def __len__(self) -> int:
        """The number of tables whose ids can be guessed."""
        return len(self._fields_by_table)

    def guess(self, data: Any) -> dict[str, np.ndarray]:
        """Returns the sorted and distinct ids for each table."""
        arrays = dict(_arrays_in(data))
        guesses = {}
        for name, fields in self._fields_by_table.items():
            ids = _ids_in(fields, [arrays])
            if ids.size:
                guesses[name] = ids
        return guesses

    def learn(self, slices: list[Any], asked: Mapping[str, list[np.ndarray]]) -> None:
        """Take in a batch that was not guessed right: its loaded data, and each table's lookups.

        Some ids can never be guessed, so only the 1st, 2nd, 4th, 8th such batch is looked at.
        """
        self._missed_batches += 1
        if self._missed_batches.bit_count() != 1 or not slices:
            return
        arrays = [dict(_arrays_in(data)) for data in slices]
        ids_by_field = {field: _ids_in([field], arrays) for field in _fields_of(arrays[0])}
        for name, lookups in asked.items():
            self._fields_by_table.pop(name, None)
            if fields := _fields_that_make_up(_distinct(lookups), ids_by_field):
                self._fields_by_table[name] = fields


def _fields_that_make_up(ids: np.ndarray, ids_by_field: dict[_Field, np.ndarray]) -> list[_Field]:
    """Returns fields that together hold exactly these ids, or no field if there are none such."""
    chosen = []
    is_covered = np.zeros(len(ids), bool)
    for field, own_ids in sorted(ids_by_field.items(), key=lambda item: -len(item[1])):
        places = places_of(own_ids, ids)
        if places is not None and not is_covered[places].all():
            chosen.append(field)
            is_covered[places] = True
            if is_covered.all():
                return chosen
    return []


def places_of(ids: np.ndarray, sorted_ids: np.ndarray) -> np.ndarray | None:
    """Returns the index of each id in `sorted_ids`, or None if any id is not there."""
    if len(ids) > len(sorted_ids):
        return None
    places: np.ndarray = np.searchsorted(sorted_ids, ids)
    return places if np.array_equal(sorted_ids.take(places, mode="clip"), ids) else None


def _arrays_in(data: Any, path: _Path = ()) -> Iterator[tuple[_Path, Any]]:
    """Yield each array of numbers. Hashing strings twice would cost more than it saves."""
    if torch.is_tensor(data):
        if data.dtype in _TENSOR_DTYPES and data.layout == torch.strided and not data.is_nested:
            yield path, data
    elif isinstance(data, np.ndarray):
        if data.dtype.kind in "iuf":
            yield path, np.asarray(data)
    elif isinstance(data, Mapping) or _is_pandas(data, dimensions=2):
        for key, part in data.items():
            yield from _arrays_in(part, (*path, key))
    elif _is_pandas(data, dimensions=1):
        yield from _arrays_in(data.to_numpy(), path)
    elif isinstance(data, tuple | list) and len(data) <= _MOST_COLUMNS:
        for index, part in enumerate(data):
            yield from _arrays_in(part, (*path, index))


def _is_pandas(data: Any, dimensions: int) -> bool:
    return hasattr(type(data), "iloc") and data.ndim == dimensions


def _fields_of(arrays: dict[_Path, Any]) -> Iterator[_Field]:
    """Floats hold ids only as single columns, beside measurements."""
    for path, array in arrays.items():
        if array.ndim == 1 or "float" not in str(array.dtype):
            yield _Field(path, None)
        if array.ndim == 2 and array.shape[1] <= _MOST_COLUMNS:
            yield from (_Field(path, column) for column in range(array.shape[1]))


def _ids_in(fields: list[_Field], slices: list[dict[_Path, Any]]) -> np.ndarray:
    """A field that some data lacks, as a short batch may, adds no ids."""
    found = []
    for arrays in slices:
        for path, column in fields:
            array = arrays.get(path)
            if array is None or (column is not None and array.ndim != 2):
                continue
            if column is not None:
                array = array[:, column : column + 1]
            found.append(array.numpy(force=True) if torch.is_tensor(array) else array)
    return _distinct(found)


def _distinct(arrays: list[np.ndarray]) -> np.ndarray:
    """Returns the sorted ids, several times more quickly than `np.unique` would."""
    if not arrays:
        return np.empty(0, np.int64)
    with np.errstate(invalid="ignore"):  # NaN becomes some id, which is only a wrong guess.
        ids = np.concatenate(arrays, axis=None, dtype=np.int64, casting="unsafe")
    ids.sort()
    is_first = np.ones(len(ids), bool)
    is_first[1:] = ids[1:] != ids[:-1]
    return ids[is_first]
