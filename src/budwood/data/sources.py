"""Data as something that gives the samples with certain ids."""

from __future__ import annotations

import os
import sys
import zlib
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import numpy as np

Collate = Callable[[list[Any]], Any]


class OnDisk:
    """Data that is read a block at a time. Indexing it with an array of ids gives a batch."""

    edges: tuple[int, ...]
    """Where its blocks begin, and its length."""
    mark: str


def _is_array(data: Any) -> bool:
    return hasattr(type(data), "dtype") or hasattr(type(data), "iloc")


def _length(column: Any) -> int:
    return int(column.shape[0]) if _is_array(column) else len(column)


def _rows(column: Any, ids: np.ndarray) -> Any:
    if isinstance(column, OnDisk):
        return column[ids]  # type: ignore[index]
    if hasattr(column, "index_select"):
        return column.index_select(0, sys.modules["torch"].from_numpy(ids).to(column.device))
    if _is_array(column):
        return getattr(column, "iloc", column)[ids]
    return [column[index] for index in ids.tolist()]


def _stack(samples: list[Any]) -> Any:
    if "torch" in sys.modules:
        from torch.utils.data import default_collate

        return default_collate(samples)
    import numpy as np

    if isinstance(first := samples[0], Mapping):
        return {key: _stack([sample[key] for sample in samples]) for key in first}
    if isinstance(first, tuple | list):
        return tuple(_stack(list(column)) for column in zip(*samples, strict=True))
    return np.array(samples)


class Source:
    """An array, a tuple or dict of arrays with a row for each sample, or a map-style data set."""

    def __init__(self, data: Any, collate: Collate | None = None) -> None:
        if type(data).__name__ == "TensorDataset" and collate is None:
            data = tuple(data.tensors)
        self._data, self._collate = data, collate
        self._columns = (
            list(data.values() if isinstance(data, Mapping) else data)
            if isinstance(data, Mapping | tuple)
            else [data]
        )
        for column in self._columns:
            if isinstance(column, str | os.PathLike):
                raise TypeError(f"to take data from a file, give bw.records({str(column)[:200]!r})")
            is_sized = hasattr(column, "__len__") or _is_array(column)
            if not (is_sized and hasattr(column, "__getitem__")):
                raise TypeError(
                    "data must be an array, a tuple or dict of arrays, or a data set with __len__ "
                    f"and __getitem__, not {type(column).__name__}"
                )
        lengths = [_length(column) for column in self._columns]
        if len(set(lengths)) > 1:
            raise ValueError(f"the parts of the data must be equally long, but have {lengths} rows")
        if not any(lengths):
            raise ValueError("the data has no samples")
        self.length, self.identity = lengths[0], self._columns[0]
        self._files = [column for column in self._columns if isinstance(column, OnDisk)]
        self.edges = self._files[0].edges if self._files else (0, self.length)
        self.is_slow = self.identity is data and not (_is_array(data) or self._files)
        """It is read one sample at a time."""
        if collate is not None and not self.is_slow:
            raise ValueError("collate is for a data set that gives one sample at a time")

    def __str__(self) -> str:
        return str(self._files[0]) if self._files else f"the data with {self.length:,} records"

    def mark(self) -> str | None:
        """A checksum of a few rows, if they can be had for nothing."""
        if self._files:
            return self._files[0].mark
        if not all(
            hasattr(column, "reshape") and hasattr(column, "tolist") for column in self._columns
        ):
            return None
        rows = (
            column[at : at + 1].reshape(-1)
            for column in self._columns
            for at in (0, self.length // 2, self.length - 1)
        )
        sample = [row[:: len(row) // 32 + 1].tolist() for row in rows if str(row.dtype) != "object"]
        return f"{zlib.crc32(repr(sample).encode()):x}"

    def load(self, ids: np.ndarray) -> Any:
        if self.is_slow:
            return (self._collate or _stack)(_rows(self._data, ids)) if len(ids) else None
        return self._like([_rows(column, ids) for column in self._columns])

    def shard(self, rows: slice) -> Any:
        if self._files:
            raise TypeError("bw.shard would read the files into memory: give them to bw.batches")
        if self.is_slow and not isinstance(self._data, list | range):
            return _Shard(self._data, range(self.length)[rows])
        return self._like([getattr(column, "iloc", column)[rows] for column in self._columns])

    def _like(self, columns: list[Any]) -> Any:
        if isinstance(self._data, Mapping):
            return dict(zip(self._data, columns, strict=True))
        if isinstance(self._data, tuple):
            return getattr(type(self._data), "_make", tuple)(columns)
        return columns[0]


class _Shard:
    def __init__(self, data: Any, ids: range) -> None:
        self._data, self._ids = data, ids

    def __len__(self) -> int:
        return len(self._ids)

    def __getitem__(self, index: int) -> Any:
        return self._data[self._ids[index]]
