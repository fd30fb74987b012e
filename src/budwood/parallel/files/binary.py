"""Parquet and `.npy` files."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from budwood.parallel.files.blocks import BLOCK_BYTES, Columns, chosen

WHOLE = ""
"""The one column of an array with no names."""


def _typed(values: np.ndarray, kind: type | None) -> np.ndarray:
    return values if kind is None else values.astype(kind)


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
        return {
            name: _typed(np.array(own, own.dtype.newbyteorder("=")), self._columns[name])
            for name, own in columns.items()
        }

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
            for group in groups:
                for column in map(group.column, range(group.num_columns)):
                    if column.is_stats_set and column.statistics.null_count:
                        self._require_no_gaps(column.path_in_schema)

    def _open(self) -> Any:
        try:
            from pyarrow import ArrowInvalid, parquet
        except ImportError:
            raise ImportError("reading Parquet needs pyarrow: pip install pyarrow") from None
        try:
            return parquet.ParquetFile(self._path, pre_buffer=False)  # That would start a thread.
        except ArrowInvalid as error:
            raise ValueError(f"{self._path} cannot be read as Parquet: {error}") from None

    def _require_no_gaps(self, name: str) -> None:
        if "int" in (kind := self.types.get(name, "")) or "bool" in kind:
            raise ValueError(
                f"the column {name!r} of {self._path} has missing values, which whole numbers "
                f"cannot hold; to get NaN for them, give columns={{{name!r}: float, ...}}"
            )

    def read(self, block: int) -> dict[str, np.ndarray]:
        with self._open() as file:
            table = file.read_row_group(block, list(self._columns), use_threads=False)
        for name in (name for name in self._columns if table[name].null_count):
            self._require_no_gaps(name)
        return {n: _typed(table[n].to_numpy(), kind) for n, kind in self._columns.items()}
