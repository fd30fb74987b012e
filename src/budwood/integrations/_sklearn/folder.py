"""The run folder of a search, which must never mix the scores of two problems.

A `Tuner` knows nothing of the data. So the folder also holds digests of all that a score depends
on. The names of these files begin with a dot, as they are written before the folder is a run.
"""

from __future__ import annotations

import copy
import json
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from sqlite3 import Connection
from typing import Any

import joblib
import numpy as np
from scipy import sparse

from budwood import files
from budwood.errors import StorageError
from budwood.identity.data import is_array, is_instance_of
from budwood.identity.digest import Detail, Digester
from budwood.layout import Layout
from budwood.results.run import load
from budwood.space.distributions import Choice
from budwood.space.scipy_distributions import ScipyDistribution
from budwood.store import lock
from budwood.store.schema import storage_errors
from budwood.store.writer import require_run_or_empty
from budwood.system.disk import flush_drive

Splits = list[tuple[np.ndarray, np.ndarray]]
_NESTED_ADVICE = (
    "Leave path out of a search that is fitted on several data sets, as it is in cross_val_score"
)


class SearchFolder:
    """What a folder knows of the search that it holds.

    Attributes:
        seed: The seed with which the search began, or None if the search is new.
    """

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._terms_file = layout.search_terms
        self._splits_file = layout.root / ".splits.npz"
        self._digests: dict[str, str] | None = None
        self.seed: int | None = None
        if not layout.record.exists() or not load(layout.root).trials:
            return
        if not self._terms_file.exists():
            raise ValueError(
                f"the run at {layout.root} was not made by SearchCV: choose a new path"
            )
        terms = json.loads(self._terms_file.read_text())
        self._digests = terms["digests"]
        self.seed = terms["seed"]

    def keep_splits(self, splits: Splits) -> Splits:
        """Return the splits with which the search began, for a splitter that draws them anew."""
        if self._digests is None:
            with files.write_atomically(self._splits_file) as path, path.open("wb") as file:
                np.savez(file, *(rows for split in splits for rows in split))
            files.sync_file(self._splits_file)
        if not self._splits_file.exists():  # The search began with another kind of splitter.
            return splits
        with np.load(self._splits_file) as saved:
            rows = [saved[name] for name in saved.files]
        return list(zip(rows[::2], rows[1::2], strict=True))

    def require_same_search(self, parts: Mapping[str, Any], seed: int) -> None:
        """Raise if any of the parts differs from the earlier calls. A new search records them."""
        digester = Digester(Detail.ALL)
        digests = {name: str(digester.of(_comparable(part))) for name, part in parts.items()}
        if self._digests is None:
            with files.write_atomically(self._terms_file) as path:
                path.write_text(json.dumps({"digests": digests, "seed": seed}))
                files.sync_file(path)
                flush_drive(path.parent)
            return
        changed = [name for name in digests if digests[name] != self._digests.get(name)]
        if changed:
            raise ValueError(
                f"the search at {self._layout.root} began with other values of "
                f"{', '.join(changed)}, so its scores do not hold for this call. Choose a new "
                f"path, or delete that folder. {_NESTED_ADVICE}"
            )


@contextmanager
def open_folder(path: files.AnyPath) -> Iterator[SearchFolder]:
    """Hold the folder for one search. Unlike those of a `Tuner`, its trials cannot be shared."""
    layout = Layout.at(path)
    require_run_or_empty(layout)
    with storage_errors(layout, "write to"):
        layout.root.mkdir(parents=True, exist_ok=True)
        held = _take_lock(layout)
    with closing(held):
        yield SearchFolder(layout)


def _take_lock(layout: Layout) -> Connection:
    """Take a lock beside the folder's own, which the search's `Tuner` will need."""
    with_other_lock = copy.copy(layout)
    with_other_lock.lock = layout.root / ".search.lock"
    try:
        return lock.acquire(with_other_lock)
    except StorageError:
        raise StorageError(
            f"another search is running at {layout.root}: wait for it, or choose another path. "
            f"{_NESTED_ADVICE}"
        ) from None


def _comparable(value: Any) -> Any:
    """Leave out what merely using a value changes: a matrix's flags, scipy's generator."""
    if isinstance(value, dict):
        return {key: _comparable(item) for key, item in sorted(value.items(), key=_key_as_text)}
    if isinstance(value, Choice):
        return [getattr(value, "weights", None), *map(_comparable, value.options)]
    if sparse.issparse(value):
        matrix = value.tocsr(copy=True)
        matrix.sum_duplicates()
        return [matrix.shape, matrix.data, matrix.indices, matrix.indptr]
    if isinstance(value, ScipyDistribution):
        return repr(value)
    return value


def with_all_objects(data: Any) -> list[Any]:
    """Return `X` or `y` with a hash of all its texts, of which a digest reads only a sample."""
    if is_instance_of(data, "pandas", "DataFrame"):
        columns = [column for _, column in data.items()]
    else:
        columns = [data]
    hashes = []
    for column in columns:
        if isinstance(column, list | tuple):
            hashes.append(joblib.hash(column))
        elif is_array(column) and getattr(column.dtype, "kind", None) == "O":
            hashes.append(joblib.hash(np.asarray(column).tolist()))
    return [_comparable(data), hashes]


def _key_as_text(item: tuple[Any, Any]) -> str:
    return str(item[0])
