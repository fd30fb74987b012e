"""The rows of one embedding table, or of one shard of it, and the sparse gradients of rows."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from budwood.tables.index import Index, ensure_capacity, hash64
from budwood.tables.rules import UpdateRule

FIELDS = ("ids", "weight", "state")
"""The arrays that make up a table: each row's id, its values and its update rule's state."""

_PIECE_BYTES = 1 << 24
_REMEMBERED_LOOKUPS = 8


class SparseGradient(NamedTuple):
    """The gradient of some rows of a table: distinct ids, and a row of values for each id."""

    ids: np.ndarray
    values: np.ndarray


def sum_gradients(gradients: list[SparseGradient]) -> SparseGradient:
    """Add one or more gradients, which may be for different ids."""
    if len(gradients) == 1:
        return gradients[0]
    all_ids = np.unique(np.concatenate([ids for ids, _ in gradients]))
    _, first_values = gradients[0]
    total = np.zeros((len(all_ids), *first_values.shape[1:]), first_values.dtype)
    for ids, values in gradients:
        total[np.searchsorted(all_ids, ids)] += values
    return SparseGradient(all_ids, total)


def scale_gradient(gradient: SparseGradient, factor: float) -> SparseGradient:
    if factor == 1:
        return gradient
    ids, values = gradient
    return SparseGradient(ids, values * factor)


def weighted_sum(terms: Iterable[tuple[SparseGradient | None, float]]) -> SparseGradient | None:
    """Add gradients, each multiplied by its weight. Returns None if every gradient is None."""
    scaled = [
        scale_gradient(gradient, weight) for gradient, weight in terms if gradient is not None
    ]
    return sum_gradients(scaled) if scaled else None


@dataclass(frozen=True)
class TableSpec:
    """All that defines a table, apart from the rows that have been trained.

    Attributes:
        dim: The number of values in a row.
        std: The standard deviation of the initial values.
        seed: The seed of the initial values.
    """

    dim: int
    rule: UpdateRule
    std: float
    seed: int
    dtype: str = "float32"

    def pieces(self, count: int) -> Iterator[slice]:
        """Split `count` rows into slices that are small enough to copy or send at once."""
        max_row_bytes = 8 * (1 + self.dim + self.rule.width(self.dim))
        size = _PIECE_BYTES // max_row_bytes + 1
        return (slice(start, start + size) for start in range(0, count, size))

    def initial_rows(self, ids: np.ndarray) -> np.ndarray:
        """Return uniformly distributed values that depend on nothing but the seed and each id.

        So a row is the same in every process, whichever asks for it first.
        """
        seed_hash = hash64(np.array([self.seed])).view(np.int64)
        row_hashes = hash64(ids ^ seed_hash)
        # Each hash of 64 bits gives two columns, of 32 random bits each.
        column_hashes = hash64(np.arange(1, (self.dim + 1) // 2 + 1))
        bits = hash64(row_hashes[:, None] + column_hashes).view(np.int32)[:, : self.dim]
        # A uniform distribution on [-limit, limit] has the standard deviation limit / sqrt(3).
        limit = self.std * math.sqrt(3)
        values: np.ndarray = bits.astype(np.float32) * np.float32(limit / 2**31)
        return values.astype(self.dtype, copy=False)


class RowStore(Protocol):
    """What an `Embedding` needs of its table, whether the rows are in this process or on servers.

    The ids of one call are distinct int64 values.
    """

    spec: TableSpec

    def lookup(self, ids: np.ndarray) -> np.ndarray:
        """Return the values of each id. An id that was never updated has its initial values."""

    def update(self, ids: np.ndarray, gradient: np.ndarray, lr: float) -> None:
        """Take one step of the update rule for these ids."""

    def dump(self) -> dict[str, Any]:
        """Return the array for each of the `FIELDS`."""

    def load(self, spec: TableSpec, ids: Any, weight: Any, state: Any = None) -> None:
        """Replace the spec and all the rows. Without `state`, the update rule starts afresh."""


class _Lookup(NamedTuple):
    """The result of looking ids up, kept so that the update need not look again."""

    ids: np.ndarray
    rows: np.ndarray
    """The row number of each id, or -1 if the id had no row at the time."""


class Table:
    """A `RowStore` in this process's memory. A row takes up memory only from its first update."""

    def __init__(self, spec: TableSpec) -> None:
        self._reset(spec)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "form" in state:  # Release 0.1.0 pickled the spec under this name.
            state["spec"] = state.pop("form")
        self.__dict__.update(state)

    def _reset(self, spec: TableSpec) -> None:
        self.spec = spec
        self._index = Index()
        self._recent: deque[_Lookup] = deque(maxlen=_REMEMBERED_LOOKUPS)
        """The latest lookups. An update is usually for the same ids, and is spared the search."""
        # The arrays are never empty, so that `lookup` may read them at the row number -1.
        self._weight = np.zeros((1, spec.dim), spec.dtype)
        self._state = np.zeros((1, spec.rule.width(spec.dim)), spec.dtype)

    @property
    def count(self) -> int:
        """The number of rows that are stored."""
        return self._index.count

    def find(self, ids: np.ndarray) -> np.ndarray:
        """Return the row number of each id, or -1 for an id that has no stored row."""
        return self._index.find(ids)

    def lookup(self, ids: np.ndarray) -> np.ndarray:
        rows = self._index.find(ids)
        self._recent.append(_Lookup(ids, rows))
        values = self._weight.take(rows, axis=0)
        missing = np.flatnonzero(rows < 0)
        if missing.size:
            values[missing] = self.spec.initial_rows(ids[missing])
        return values

    def update(self, ids: np.ndarray, gradient: np.ndarray, lr: float) -> None:
        rows = self._find_or_create_rows(ids)
        values = self._weight.take(rows, axis=0)
        state = self._state.take(rows, axis=0)
        self.spec.rule.apply(values, state, gradient, lr)
        _put_rows(self._weight, rows, values)
        _put_rows(self._state, rows, state)

    def _find_or_create_rows(self, ids: np.ndarray) -> np.ndarray:
        rows = self._remembered_rows(ids)
        # An id that had no row at its lookup may have been given a row since.
        unknown = np.flatnonzero(rows < 0)
        if unknown.size:
            rows[unknown] = self._index.find(ids[unknown])
            missing = unknown[rows[unknown] < 0]
            added = self.add(ids[missing], self.spec.initial_rows(ids[missing]))
            rows[missing] = np.arange(added.start, added.stop)
        return rows

    def _remembered_rows(self, ids: np.ndarray) -> np.ndarray:
        """Return the row numbers from a recent lookup of the same ids, or else -1 for every id."""
        # A table that release 0.1.0 pickled holds plain tuples here.
        for looked_up_ids, rows in reversed(self._recent):
            if np.array_equal(looked_up_ids, ids):
                return np.asarray(rows)
        return np.full(len(ids), -1)

    def add(self, ids: np.ndarray, weight: np.ndarray, state: np.ndarray | None = None) -> slice:
        """Store rows for ids that have none yet, and return their row numbers."""
        rows = self._index.add(ids)
        self._weight = ensure_capacity(self._weight, rows.stop)
        self._state = ensure_capacity(self._state, rows.stop)
        self._weight[rows] = weight
        if state is not None:
            self._state[rows] = state
        return rows

    def dump(self) -> dict[str, Any]:
        return {field: self.read(field, slice(None)) for field in FIELDS}

    def load(self, spec: TableSpec, ids: Any, weight: Any, state: Any = None) -> None:
        self._reset(spec)
        for piece in spec.pieces(len(ids)):
            piece_ids = ids[piece]
            added = self.add(piece_ids, weight[piece], None if state is None else state[piece])
            # An id that is there twice is found at only one of its rows.
            duplicates = piece_ids[self.find(piece_ids) != np.arange(added.start, added.stop)]
            if duplicates.size:
                raise ValueError(f"the id {duplicates[0]} has two rows")

    def read(self, field: str, rows: slice) -> np.ndarray:
        """Copy some rows of one of the `FIELDS`. A view would dangle once the table has grown."""
        array = {"ids": self._index.ids, "weight": self._weight, "state": self._state}[field]
        return array[: self.count][rows].copy()


def _put_rows(array: np.ndarray, rows: np.ndarray, values: np.ndarray) -> None:
    """Do `array[rows] = values` several times quicker, by treating each row as one opaque item."""
    if values.size:
        whole_row = np.dtype((np.void, array.strides[0]))
        array.view(whole_row).put(rows, values.view(whole_row))
