"""Readers of `.npy` and Parquet files.

A user's state may hold these readers inside `bw.records`, so the names of their attributes are
part of the checkpoint format.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from budwood.data.files.bags import bags_of_arrow
from budwood.data.files.blocks import BLOCK_BYTES, Bag, ColumnTypes, select_columns
from budwood.errors import needs

UNNAMED_COLUMN = ""
"""The name of the only column of a plain array, which has no named fields."""

_ARROW_TYPES = {int: "int64", float: "float64", str: "string"}
_PANDAS_INDEX_PREFIX = "__index_level_"


class Npy:
    """Reads a `.npy` file, whose first axis counts the records and whose fields are columns."""

    def __init__(self, path: Path, requested: ColumnTypes | None) -> None:
        array = _memory_map(path)
        if requested and not array.dtype.names:
            raise ValueError(f"{path} holds a plain array, which has no columns to choose from")
        self._path = path
        self._columns = select_columns(path, array.dtype.names or [UNNAMED_COLUMN], requested)
        record_bytes = max(array[:1].nbytes, 1)
        self._size = max(BLOCK_BYTES // record_bytes, 1)
        """The number of records in a full block."""
        block_starts = range(0, len(array), self._size)
        self.sizes = [min(self._size, len(array) - start) for start in block_starts]
        empty_columns = self._split_into_columns(array[:0])
        self.types = {
            name: f"{column.dtype}{column.shape[1:]}" for name, column in empty_columns.items()
        }

    def read(self, block: int) -> dict[str, np.ndarray]:
        start = block * self._size
        return self._split_into_columns(_memory_map(self._path)[start : start + self._size])

    def _split_into_columns(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        columns = {}
        for name in self._columns:
            stored = rows if name == UNNAMED_COLUMN else rows[name]
            columns[name] = self._convert(name, stored)
        return columns

    def _convert(self, name: str, stored: np.ndarray) -> np.ndarray:
        """Copy a column into memory, with the requested type or else in native byte order."""
        requested_type = self._columns[name]
        if isinstance(requested_type, Bag):
            raise ValueError(f"{self._path}: {name!r} cannot hold bags; save it as CSV or Parquet")
        with np.errstate(invalid="ignore"):
            values = np.array(stored, requested_type or stored.dtype.newbyteorder("="))
        is_float_or_unsigned = stored.dtype.kind in "fu"
        if requested_type is int and is_float_or_unsigned:
            changed = stored[values != stored]
            if changed.size:
                raise ValueError(f"{self._path}: {name!r} has {changed[0]}, which int cannot hold")
        return values


def _memory_map(path: Path) -> np.ndarray:
    try:
        array: np.ndarray = np.lib.format.open_memmap(path, mode="r")
    except ValueError as error:
        raise ValueError(f"{path} cannot be read as an array of records: {error}") from None
    if array.ndim == 0:
        raise ValueError(f"{path} holds a single value, and no records")
    return array


class Parquet:
    """Reads a Parquet file. Each row group is a block."""

    def __init__(self, path: Path, requested: ColumnTypes | None) -> None:
        self._path = path
        with self._open() as file:
            schema = file.schema_arrow
            metadata = file.metadata
            row_groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
        names = [name for name in schema.names if not name.startswith(_PANDAS_INDEX_PREFIX)]
        self._columns = select_columns(path, names, requested)
        self.sizes = [row_group.num_rows for row_group in row_groups]
        self.types = {
            name: str(requested_type or schema.field(name).type)
            for name, requested_type in self._columns.items()
        }
        # What a column cannot hold should be refused before training starts.
        if row_groups and any(isinstance(each, Bag) for each in self._columns.values()):
            self.read(0)
        for block, row_group in enumerate(row_groups):
            if _has_missing_values(row_group):
                self.read(block)
                break

    def read(self, block: int) -> dict[str, np.ndarray]:
        with self._open() as file:
            table = file.read_row_group(block, list(self._columns), use_threads=False)
        columns = {}
        for name, requested_type in self._columns.items():
            values = table[name].combine_chunks()
            if isinstance(requested_type, Bag):
                columns[name] = self._convert_to_bags(name, requested_type, values, block)
            else:
                columns[name] = self._convert(name, requested_type, values)
        return columns

    def _open(self) -> Any:
        with needs("parquet", "reading Parquet"):
            from pyarrow import ArrowInvalid, parquet
        try:
            # Buffering ahead would start a thread, and a process with threads cannot safely fork.
            return parquet.ParquetFile(self._path, pre_buffer=False)
        except ArrowInvalid as error:
            raise ValueError(f"{self._path} cannot be read as Parquet: {error}") from None

    def _convert_to_bags(self, name: str, bag: Bag, values: Any, block: int) -> np.ndarray:
        from pyarrow import ArrowException

        try:
            return bags_of_arrow(self._path, name, bag, values, sum(self.sizes[:block]))
        except ArrowException as error:
            raise ValueError(
                f"the column {name!r} of {self._path} cannot be read as {bag}: {error}"
            ) from None

    def _convert(self, name: str, requested_type: type | None, values: Any) -> np.ndarray:
        """Turn an Arrow array into a numpy array, with the requested type if there is one."""
        from pyarrow import ArrowException, types

        column = f"the column {name!r} of {self._path}"
        if requested_type is not None:
            try:
                values = values.cast(_ARROW_TYPES[requested_type], safe=requested_type is not float)
            except ArrowException as error:
                raise ValueError(
                    f"{column} cannot be read as {requested_type.__name__}: {error}"
                ) from None
        if types.is_dictionary(values.type):
            values = values.dictionary_decode()
        converted: np.ndarray = values.to_numpy(zero_copy_only=False, writable=True)

        elements = values
        while types.is_list(elements.type) or types.is_large_list(elements.type):
            elements = elements.flatten()
        is_integral = types.is_integer(elements.type) or types.is_boolean(elements.type)
        if is_integral and elements.null_count:
            raise ValueError(
                f"{column} has missing values, which whole numbers cannot hold; to get NaN for "
                f"them, give columns={{{name!r}: float, ...}}"
            )
        return converted


def _has_missing_values(row_group: Any) -> bool:
    columns = (row_group.column(index) for index in range(row_group.num_columns))
    return any(column.is_stats_set and column.statistics.null_count for column in columns)
