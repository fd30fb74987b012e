"""The user's data, in any of its forms, as one thing that gives the samples with certain ids.

A checkpoint holds instances of these classes if the user keeps `bw.batches` or `bw.shard` in the
state. So their names and the names of their attributes are fixed.
"""

from __future__ import annotations

import os
import sys
import zlib
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import numpy as np

Collate = Callable[[list[Any]], Any]
"""Makes a batch from a list of samples."""

_CHECKSUM_VALUES_PER_ROW = 32


class OnDisk:
    """Data that is read a block at a time. Indexing it with an array of ids gives a batch."""

    edges: tuple[int, ...]
    """The id at which each block begins, followed by the length."""
    mark: str
    """A checksum of the files' names and sizes, by which checkpoints know the data."""

    def checksum(self) -> str:
        """Returns a checksum of the contents."""
        raise NotImplementedError


class Source:
    """An array, a tuple or dict of arrays with a row for each sample, or a map-style data set.

    Attributes:
        length: The number of samples.
        identity: The object by which the data is recognised when it is given again.
        edges: The id at which each block begins, followed by the length.
        is_slow: True for a data set that is read one sample at a time.
    """

    def __init__(self, data: Any, collate: Collate | None = None) -> None:
        if _is_tensor_data_set(data) and collate is None:
            data = tuple(data.tensors)  # Indexing its tensors is far quicker than reading samples.
        self._data = data
        self._collate = collate
        self._columns = _columns_of(data)
        self._files = [column for column in self._columns if isinstance(column, OnDisk)]
        self.length = _common_length(self._columns)
        self.identity = self._columns[0]
        self.edges = self._files[0].edges if self._files else (0, self.length)
        self.is_slow = self.identity is data and not _is_array(data) and not self._files
        if collate is not None and not self.is_slow:
            raise ValueError("collate is for a data set that gives one sample at a time")

    def __str__(self) -> str:
        if self._files:
            return str(self._files[0])
        return f"the data with {self.length:,} records"

    def mark(self) -> str | None:
        """Returns a checksum of a few rows, or None if reading the rows would take time.

        Checkpoints store this checksum, as a part of the data set's key.
        """
        if self._files:
            return self._files[0].mark
        for column in self._columns:
            if not (hasattr(column, "reshape") and hasattr(column, "tolist")):
                return None
        sampled_rows = []
        for column in self._columns:
            for index in (0, self.length // 2, self.length - 1):
                values = sampled_values(column[index : index + 1])
                if values is not None:
                    sampled_rows.append(values)
        return f"{zlib.crc32(repr(sampled_rows).encode()):x}"

    def load(self, ids: np.ndarray) -> Any:
        """Returns these samples as a batch. An empty batch of a map-style data set is None."""
        if not self.is_slow:
            return self._in_form_of_data([_take_rows(column, ids) for column in self._columns])
        if len(ids) == 0:
            return None
        collate = self._collate or _default_collate
        return collate(_take_rows(self._data, ids))

    def shard(self, rows: slice) -> Any:
        """Returns these rows in the form of the data, without reading a map-style data set."""
        if self._files:
            raise TypeError("bw.shard would read the files into memory: give them to bw.batches")
        if self.is_slow and not isinstance(self._data, list | range):
            return _Shard(self._data, range(self.length)[rows])
        return self._in_form_of_data([_by_position(column)[rows] for column in self._columns])

    def _in_form_of_data(self, columns: list[Any]) -> Any:
        if isinstance(self._data, Mapping):
            return dict(zip(self._data, columns, strict=True))
        if isinstance(self._data, tuple):
            # A named tuple is made from a sequence by its `_make`.
            make_tuple = getattr(type(self._data), "_make", tuple)
            return make_tuple(columns)
        return columns[0]


class _Shard:
    """A view of a range of a map-style data set's samples. `bw.shard` returns this."""

    def __init__(self, data: Any, ids: range) -> None:
        self._data = data
        self._ids = ids

    def __len__(self) -> int:
        return len(self._ids)

    def __getitem__(self, index: int) -> Any:
        return self._data[self._ids[index]]


def sampled_values(array: Any) -> list[Any] | None:
    """Returns a few of an array's elements, unless their repr may differ between processes."""
    flat = array.reshape(-1)
    if str(flat.dtype) == "object":
        return None
    stride = len(flat) // _CHECKSUM_VALUES_PER_ROW + 1
    values: list[Any] = flat[::stride].tolist()
    return values


def _is_tensor_data_set(data: Any) -> bool:
    """A user's class of the same name, or a subclass, may do more than index its tensors."""
    return type(data) is getattr(sys.modules.get("torch.utils.data"), "TensorDataset", None)


def _is_array(data: Any) -> bool:
    """Returns True for arrays, tensors, sparse matrices and data frames."""
    return hasattr(type(data), "dtype") or hasattr(type(data), "iloc")


def _by_position(column: Any) -> Any:
    """Returns something that is indexed by row number, which pandas does through `iloc`."""
    return getattr(column, "iloc", column)


def _columns_of(data: Any) -> list[Any]:
    """Returns the parts of the data that each have a row for every sample."""
    if isinstance(data, Mapping):
        columns = list(data.values())
    elif isinstance(data, tuple):
        columns = list(data)
    else:
        columns = [data]
    for column in columns:
        if isinstance(column, str | os.PathLike):
            raise TypeError(f"to take data from a file, give bw.records({str(column)[:200]!r})")
        has_length = hasattr(column, "__len__") or _is_array(column)
        if not (has_length and hasattr(column, "__getitem__")):
            raise TypeError(
                "data must be an array, a tuple or dict of arrays, or a data set with __len__ "
                f"and __getitem__, not {type(column).__name__}"
            )
    return columns


def _common_length(columns: list[Any]) -> int:
    lengths = [int(column.shape[0]) if _is_array(column) else len(column) for column in columns]
    if len(set(lengths)) > 1:
        raise ValueError(f"the parts of the data must be equally long, but have {lengths} rows")
    if not any(lengths):
        raise ValueError("the data has no samples")
    return lengths[0]


def _take_rows(column: Any, ids: np.ndarray) -> Any:
    if isinstance(column, OnDisk):
        return column[ids]  # type: ignore[index]
    is_tensor = hasattr(column, "index_select")
    if is_tensor:
        # A blocking copy to a GPU would wait for all the work that is queued there.
        on_device = (
            sys.modules["torch"].from_numpy(ids).to(column.device, non_blocking=column.is_cuda)
        )
        return column.index_select(0, on_device)
    if _is_array(column):
        return _by_position(column)[ids]
    return [column[index] for index in ids.tolist()]


def _default_collate(samples: list[Any]) -> Any:
    """Stack the samples into tensors if the trial uses torch, or else into numpy arrays."""
    if "torch" in sys.modules:
        from torch.utils.data import default_collate

        return default_collate(samples)
    import numpy as np

    first = samples[0]
    if isinstance(first, Mapping):
        return {key: _default_collate([sample[key] for sample in samples]) for key in first}
    if isinstance(first, tuple | list):
        return tuple(_default_collate(list(column)) for column in zip(*samples, strict=True))
    return np.array(samples)
