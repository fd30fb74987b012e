"""`bw.records`: files as data for `bw.batches` and `evaluate`."""

from __future__ import annotations

import os
import sys
import zlib
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, cast, get_args

import numpy as np

from budwood.data.files.bags import is_column_of_bags
from budwood.data.files.binary import UNNAMED_COLUMN, Npy, Parquet
from budwood.data.files.blocks import Bag, BlockReader, ColumnType, ColumnTypes
from budwood.data.files.delimited import Csv
from budwood.data.sources import OnDisk
from budwood.files import AnyPath
from budwood.identity.checksums import files_checksum

_READER_BY_SUFFIX: dict[str, Callable[[Path, ColumnTypes | None], BlockReader]] = {
    ".csv": Csv,
    ".tsv": Csv,
    ".parquet": Parquet,
    ".npy": Npy,
}
_SUFFIXES = ", ".join(_READER_BY_SUFFIX)
_CACHED_BLOCKS = 3
_COLUMNS_RULE = (
    "columns must be a list of names, or a dict that gives each name int, float, str or None; or "
    'for bags list[str] or list[int], with any separator as in (list[str], "|")'
)

Columns = Iterable[str] | Mapping[str, type | tuple[type, str] | None]
"""The argument `columns`."""


class _FileStamp(NamedTuple):
    """The facts about a file that change whenever its content does."""

    size: int
    modified_ns: int

    @classmethod
    def of(cls, path: Path) -> _FileStamp:
        status = path.stat()
        return cls(status.st_size, status.st_mtime_ns)


class _BlockLocation(NamedTuple):
    """Where one block of a data set is stored."""

    path: Path
    reader: BlockReader
    number_in_file: int


@lru_cache(maxsize=1024)
def _open_reader(
    path: Path, stamp: _FileStamp, columns: tuple[tuple[str, ColumnType], ...]
) -> BlockReader:
    """Make the reader of a file. `stamp` is here so that a changed file misses the cache."""
    return _READER_BY_SUFFIX[path.suffix.lower()](path, dict(columns) or None)


@lru_cache(maxsize=128)
def _checksum(stamped_paths: tuple[tuple[Path, _FileStamp], ...]) -> str:
    """The stamps are here so that a changed file misses the cache."""
    return files_checksum([path for path, _ in stamped_paths])


class Records(OnDisk):
    """The records of one or more files, numbered from 0 and read a block at a time.

    A user's state may hold this object, so the names of its attributes are part of the checkpoint
    format. Older pickles hold plain tuples in `_stamps` and `_blocks`.
    """

    def __init__(self, paths: list[Path], columns: ColumnTypes | None) -> None:
        self._stamps = {path: _FileStamp.of(path) for path in paths}
        hashable_columns = tuple((columns or {}).items())
        readers = [_open_reader(path, self._stamps[path], hashable_columns) for path in paths]
        self._blocks: list[_BlockLocation] = []
        for path, reader in zip(paths, readers, strict=True):
            if reader.types != readers[0].types:
                raise ValueError(
                    f"{path} has the columns {reader.types}, but {paths[0]} has "
                    f"{readers[0].types}; give their names and types as columns={{...}}"
                )
            for number, size in enumerate(reader.sizes):
                if size:
                    self._blocks.append(_BlockLocation(path, reader, number))
        block_sizes = (block.reader.sizes[block.number_in_file] for block in self._blocks)
        self.edges = (0, *accumulate(block_sizes))
        self._edges = np.array(self.edges)
        # The mark leaves out folders and times, so that it stays the same when the files move.
        names_and_sizes = [(path.name, stamp.size) for path, stamp in self._stamps.items()]
        self.mark = f"{zlib.crc32(ascii(names_and_sizes).encode()):x}"
        self._kept: dict[int, dict[str, np.ndarray]] = {}
        """The cached blocks by number, with the least recently used first."""

    def checksum(self) -> str:
        return _checksum(tuple(self._stamps.items()))

    def contents(self) -> tuple[str, dict[str, str]]:
        """Return what stands for the files, as they are now, in a digest."""
        stamps_now = tuple((path, _FileStamp.of(path)) for path in self._stamps)
        return _checksum(stamps_now), self._blocks[0].reader.types

    def __len__(self) -> int:
        return self.edges[-1]

    def __iter__(self) -> NoReturn:
        raise TypeError("go through records in batches: bw.batches(records, batch_size=...)")

    def __repr__(self) -> str:
        first, *others = self._stamps
        more = f" and {len(others)} more files" if others else ""
        return f"<{len(self):,} records in {first}{more}>"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_kept": {}}

    def __getitem__(self, ids: Any) -> Any:
        """Return the records with these numbers, as a batch."""
        columns = self._gather(self._record_numbers(ids))
        batch = {name: _as_model_input(values) for name, values in columns.items()}
        return batch.get(UNNAMED_COLUMN, batch)

    def _record_numbers(self, ids: Any) -> np.ndarray:
        """Check a slice or a sequence of numbers, and return the numbers as an array."""
        numbers = np.arange(*ids.indices(len(self))) if isinstance(ids, slice) else np.asarray(ids)
        if numbers.size and numbers.dtype.kind not in "iu":
            raise TypeError(f"records go by their numbers, and not by {numbers.dtype} values")
        if numbers.ndim != 1 or ((numbers < 0) | (numbers >= len(self))).any():
            raise IndexError(f"give a slice, or a list of numbers below {len(self)}, not {ids!r}")
        return numbers.astype(np.int64, copy=False)

    def _gather(self, numbers: np.ndarray) -> dict[str, np.ndarray]:
        """Collect each column's values for these records, and visit each block only once."""
        block_of_record = np.searchsorted(self._edges, numbers, side="right") - 1
        # An empty batch still needs a block, from which its columns get their types.
        blocks = np.unique(block_of_record).tolist() or [0]
        pieces = []
        for block in blocks:
            rows = numbers[block_of_record == block] - self.edges[block]
            pieces.append({name: values[rows] for name, values in self._block(block).items()})
        if len(pieces) == 1:
            return pieces[0]
        order_by_block = np.argsort(block_of_record, kind="stable")
        requested_order = np.argsort(order_by_block)
        return {
            name: np.concatenate([piece[name] for piece in pieces])[requested_order]
            for name in pieces[0]
        }

    def _block(self, number: int) -> dict[str, np.ndarray]:
        """Return the columns of a block, from the cache if they are there."""
        block = self._kept.pop(number, None)
        if block is None:
            path, reader, number_in_file = self._blocks[number]
            if _FileStamp.of(path) != self._stamps[path]:
                raise RuntimeError(f"{path} has changed since bw.records read it")
            if len(self._kept) >= _CACHED_BLOCKS:
                least_recently_used = next(iter(self._kept))
                del self._kept[least_recently_used]
            block = reader.read(number_in_file)
        self._kept[number] = block
        return block


def _as_model_input(values: np.ndarray) -> Any:
    """Return text and bags as lists, and numbers as a tensor if torch is imported."""
    if is_column_of_bags(values):
        return list(map(list, values))
    is_numeric = values.dtype.kind in "biuf"
    if not is_numeric:
        return values.tolist()
    if "torch" in sys.modules:
        return sys.modules["torch"].from_numpy(values)
    return values


def _files_at(given: Any) -> list[Path]:
    """Return the data files that a path stands for: the file itself, or those in the folder."""
    if not isinstance(given, str | os.PathLike):
        raise TypeError(f"bw.records takes a path, or a list of paths, not {given!r}")
    path = Path(given).expanduser().absolute()
    if path.is_dir():
        return _files_in_folder(path)
    if not path.exists():
        raise FileNotFoundError(f"there is no file {path}")
    if path.suffix.lower() not in _READER_BY_SUFFIX:
        raise ValueError(f"bw.records reads files that end in {_SUFFIXES}, and not {path.name}")
    return [path]


def _files_in_folder(folder: Path) -> list[Path]:
    """List a folder's data files. Refuse a folder with data that would be silently left out."""
    entries = [path for path in sorted(folder.iterdir()) if not path.name.startswith((".", "_"))]
    for entry in entries:
        is_compressed = len(entry.suffixes) > 1 and entry.suffixes[-2] in _READER_BY_SUFFIX
        if entry.is_dir() or is_compressed:
            raise ValueError(f"{entry} would be left out: unpack it, or give a list of paths")
    files = [entry for entry in entries if entry.suffix.lower() in _READER_BY_SUFFIX]
    if not files:
        raise ValueError(f"the folder {folder} has no file that ends in {_SUFFIXES}")
    return files


def _column_types(columns: Any) -> ColumnTypes:
    """Check the argument `columns`, and return it as a dict."""
    if isinstance(columns, Mapping):
        types = dict(columns)
    elif isinstance(columns, Iterable) and not isinstance(columns, str):
        types = dict.fromkeys(columns)
    else:
        types = {}
    if not (types and all(isinstance(name, str) for name in types)):
        raise TypeError(f"{_COLUMNS_RULE}, not {columns!r}")
    return {name: _column_type(name, declared) for name, declared in types.items()}


def _column_type(name: str, declared: Any) -> ColumnType:
    if declared in (int, float, str, None):
        return cast("type | None", declared)
    has_separator = isinstance(declared, tuple | list) and len(declared) == 2
    kind, separator = declared if has_separator else (declared, None)
    is_valid_separator = not has_separator or (isinstance(separator, str) and separator != "")
    if kind not in (list[str], list[int]) or not is_valid_separator:
        raise TypeError(f"{_COLUMNS_RULE}, but it gives {name!r} {declared!r}")
    if separator is not None:
        separator = separator.strip() or separator  # Spaces around an item never count.
    return Bag(get_args(kind)[0], separator)


def as_paths(given: Any) -> list[Any]:
    """Return the argument `path` of `bw.records` as a list."""
    is_list = isinstance(given, Iterable) and not isinstance(given, str)
    return list(given) if is_list else [given]


def files_at(paths: Iterable[AnyPath]) -> list[Path]:
    """Return the data files that these files and folders stand for."""
    return [file for path in paths for file in _files_at(path)]


def records(
    path: AnyPath | Iterable[AnyPath],
    *,
    columns: Columns | None = None,
) -> Records:
    """Open files as a data set. The arguments are those of `bw.records`."""
    paths = as_paths(path)
    column_types = None if columns is None else _column_types(columns)
    data = Records(files_at(paths), column_types)
    if len(data) == 0:
        raise ValueError(f"there are no records in {', '.join(map(str, paths)) or 'no file'}")
    return data
