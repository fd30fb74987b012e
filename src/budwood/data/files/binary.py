"""Parquet and `.npy` files."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from budwood.data.files.blocks import BLOCK_BYTES, Columns, chosen
from budwood.errors import needs

WHOLE = ""
"""The one column of an array with no names."""
_ARROW_TYPES = {int: "int64", float: "float64", str: "string"}


class Npy:
    def __init__(self, path: Path, wanted: Columns) -> None:
        self._path, array = path, _mapped(path)
        if not array.dtype.names and wanted:
            raise ValueError(f"{path} holds a plain array, which has no columns to choose from")
        self._columns = chosen(path, array.dtype.names or [WHOLE], wanted)
        self._size = max(BLOCK_BYTES // max(array[:1].nbytes, 1), 1)
        self.sizes = [len(array[at : at + self._size]) for at in range(0, len(array), self._size)]
        self.types = {name: f"{v.dtype}{v.shape[1:]}" for name, v in self._split(array[:0]).items()}

    def _split(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        columns = {name: rows[name] if name else rows for name in self._columns}
        return {name: self._typed(name, own) for name, own in columns.items()}

    def _typed(self, name: str, stored: np.ndarray) -> np.ndarray:
        kind = self._columns[name]
        with np.errstate(invalid="ignore"):
            values = np.array(stored, kind or stored.dtype.newbyteorder("="))
        if kind is int and stored.dtype.kind in "fu" and (changed := stored[values != stored]).size:
            raise ValueError(f"{self._path}: {name!r} has {changed[0]}, which int cannot hold")
        return values

    def read(self, block: int) -> dict[str, np.ndarray]:
        return self._split(_mapped(self._path)[block * self._size : (block + 1) * self._size])


def _mapped(path: Path) -> np.ndarray:
    try:
        array: np.ndarray = np.lib.format.open_memmap(path, mode="r")
    except ValueError as error:
        raise ValueError(f"{path} cannot be read as an array of records: {error}") from None
    if not array.ndim:
        raise ValueError(f"{path} holds a single value, and no records")
    return array


class Parquet:
    """A block is a row group."""

    def __init__(self, path: Path, wanted: Columns) -> None:
        self._path = path
        with self._open() as file:
            schema, metadata = file.schema_arrow, file.metadata
            names = [name for name in schema.names if not name.startswith("__index_level_")]
            self._columns = chosen(path, names, wanted)
            groups = [metadata.row_group(n) for n in range(metadata.num_row_groups)]
            self.sizes = [group.num_rows for group in groups]
            self.types = {n: str(kind or schema.field(n).type) for n, kind in self._columns.items()}
        for n, group in enumerate(groups):  # The first that has gaps is tried now.
            columns = map(group.column, range(group.num_columns))
            if any(column.is_stats_set and column.statistics.null_count for column in columns):
                self.read(n)
                break

    def _open(self) -> Any:
        with needs("parquet", "reading Parquet"):
            from pyarrow import ArrowInvalid, parquet
        try:
            return parquet.ParquetFile(self._path, pre_buffer=False)  # That would start a thread.
        except ArrowInvalid as error:
            raise ValueError(f"{self._path} cannot be read as Parquet: {error}") from None

    def read(self, block: int) -> dict[str, np.ndarray]:
        with self._open() as file:
            table = file.read_row_group(block, list(self._columns), use_threads=False)
        return {name: self._typed(name, table[name].combine_chunks()) for name in self._columns}

    def _typed(self, name: str, values: Any) -> np.ndarray:
        from pyarrow import ArrowException, types

        where = f"the column {name!r} of {self._path}"
        if kind := self._columns[name]:
            try:
                values = values.cast(_ARROW_TYPES[kind], safe=kind is not float)
            except ArrowException as error:
                raise ValueError(f"{where} cannot be read as {kind.__name__}: {error}") from None
        inner = values.dictionary_decode() if types.is_dictionary(values.type) else values
        found: np.ndarray = inner.to_numpy(zero_copy_only=False, writable=True)
        while types.is_list(inner.type) or types.is_large_list(inner.type):
            inner = inner.flatten()
        if inner.null_count and (types.is_integer(inner.type) or types.is_boolean(inner.type)):
            raise ValueError(
                f"{where} has missing values, which whole numbers cannot hold; to get NaN for "
                f"them, give columns={{{name!r}: float, ...}}"
            )
        return found
