"""`bw.records`: files as data for `bw.batches` and `evaluate`."""

from __future__ import annotations

import os
import sys
import zlib
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from budwood.data.files.binary import WHOLE, Npy, Parquet
from budwood.data.files.blocks import Columns, Reader
from budwood.data.files.delimited import Csv
from budwood.data.sources import OnDisk
from budwood.files import AnyPath

_READERS: dict[str, Callable[[Path, Columns], Reader]] = {
    ".csv": Csv,
    ".tsv": Csv,
    ".parquet": Parquet,
    ".npy": Npy,
}
_BLOCKS_KEPT = 3


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


@lru_cache(maxsize=1024)
def _reader(path: Path, stamp: object, columns: tuple[tuple[str, type | None], ...]) -> Reader:
    return _READERS[path.suffix.lower()](path, dict(columns) or None)


class Records(OnDisk):
    def __init__(self, paths: list[Path], columns: Columns) -> None:
        self._stamps = {path: _stamp(path) for path in paths}
        wanted = tuple((columns or {}).items())
        readers = [(path, _reader(path, self._stamps[path], wanted)) for path in paths]
        for path, reader in readers:
            if reader.types != readers[0][1].types:
                raise ValueError(
                    f"{path} has the columns {reader.types}, but {paths[0]} has "
                    f"{readers[0][1].types}; give their names and types as columns={{...}}"
                )
        self._blocks = [(p, r, n) for p, r in readers for n, size in enumerate(r.sizes) if size]
        self.edges = (0, *accumulate(reader.sizes[n] for _, reader, n in self._blocks))
        files = [(path.name, size) for path, (size, _) in self._stamps.items()]
        self.mark = f"{zlib.crc32(ascii(files).encode()):x}"  # It outlasts a move of the files.
        self._edges, self._kept = np.array(self.edges), dict[int, dict[str, np.ndarray]]()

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

    def _block(self, number: int) -> dict[str, np.ndarray]:
        if (block := self._kept.pop(number, None)) is None:
            path, reader, own = self._blocks[number]
            if _stamp(path) != self._stamps[path]:
                raise RuntimeError(f"{path} has changed since bw.records read it")
            if len(self._kept) >= _BLOCKS_KEPT:
                del self._kept[next(iter(self._kept))]
            block = reader.read(own)
        self._kept[number] = block
        return block

    def __getitem__(self, ids: Any) -> Any:
        """The records with these numbers, as a batch."""
        wanted = np.arange(*ids.indices(len(self))) if isinstance(ids, slice) else np.asarray(ids)
        if wanted.size and wanted.dtype.kind not in "iu":
            raise TypeError(f"records go by their numbers, and not by {wanted.dtype} values")
        if wanted.ndim != 1 or ((wanted < 0) | (wanted >= len(self))).any():
            raise IndexError(f"give a slice, or a list of numbers below {len(self)}, not {ids!r}")
        wanted = wanted.astype(np.int64, copy=False)
        numbers = np.searchsorted(self._edges, wanted, side="right") - 1
        pieces = [
            {
                name: own[wanted[numbers == n] - self.edges[n]]
                for name, own in self._block(n).items()
            }
            for n in np.unique(numbers).tolist() or [0]
        ]
        columns = pieces[0]
        if len(pieces) > 1:
            back = np.argsort(np.argsort(numbers, kind="stable"))
            columns = {name: np.concatenate([p[name] for p in pieces])[back] for name in columns}
        batch = {name: _for_a_model(values) for name, values in columns.items()}
        return batch.get(WHOLE, batch)


def _for_a_model(values: np.ndarray) -> Any:
    if values.dtype.kind not in "biuf":
        return values.tolist()
    return sys.modules["torch"].from_numpy(values) if "torch" in sys.modules else values


def _files(path: Any) -> list[Path]:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"bw.records takes a path, or a list of paths, not {path!r}")
    path, kinds = Path(path).expanduser().absolute(), ", ".join(_READERS)
    if path.is_dir():
        inside = [p for p in sorted(path.iterdir()) if not p.name.startswith((".", "_"))]
        for other in inside:
            if other.is_dir() or not _READERS.keys().isdisjoint(other.suffixes[-2:-1]):
                raise ValueError(f"{other} would be left out: unpack it, or give a list of paths")
        if not (files := [p for p in inside if p.suffix.lower() in _READERS]):
            raise ValueError(f"the folder {path} has no file that ends in {kinds}")
        return files
    if not path.exists():
        raise FileNotFoundError(f"there is no file {path}")
    if path.suffix.lower() not in _READERS:
        raise ValueError(f"bw.records reads files that end in {kinds}, and not {path.name}")
    return [path]


def records(
    path: AnyPath | Iterable[AnyPath],
    *,
    columns: Iterable[str] | Mapping[str, type | None] | None = None,
) -> Records:
    """The records of CSV, Parquet or `.npy` files, as data that need not fit into memory.

    A batch of it is a dict of columns, or for a plain `.npy` file an array. Numbers come as
    tensors if torch is imported, and text as lists.

    Args:
        path: A file, a folder of files, or a list of those.
        columns: The names of those to read, or a dict that gives each `int`, `float` or `str`.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = pathlib.Path(folder, "a.csv").write_text("name;size\\nAsh;1,5\\nElm;2\\n")
    ...     batch = records(folder)[:]
    >>> batch["name"], batch["size"].tolist()
    (['Ash', 'Elm'], [1.5, 2.0])
    """
    given = list(path) if isinstance(path, Iterable) and not isinstance(path, str) else [path]
    wanted = None if columns is None else _columns(columns)
    found = Records([file for each in given for file in _files(each)], wanted)
    if not len(found):
        raise ValueError(f"there are no records in {path}")
    return found


def _columns(columns: Any) -> Columns:
    is_list = isinstance(columns, Iterable) and not isinstance(columns, str)
    kinds = (
        dict(columns) if isinstance(columns, Mapping) else dict.fromkeys(columns if is_list else ())
    )
    if not kinds or not all(
        isinstance(name, str) and kind in (int, float, str, None) for name, kind in kinds.items()
    ):
        raise TypeError(
            "columns must be a list of names, or a dict that gives each name int, float, str or "
            f"None, not {columns!r}"
        )
    return kinds
