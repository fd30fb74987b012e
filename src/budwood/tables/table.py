"""The rows of one table, or of one shard of it."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from budwood.tables.index import Index, scramble, with_room
from budwood.tables.rules import UpdateRule

FIELDS = ("ids", "weight", "state")
_PIECE_BYTES = 1 << 24
_REMEMBERED = 8


class SparseGradient(NamedTuple):
    """The gradient of some rows of a table: distinct ids, and a row of values for each id."""

    ids: np.ndarray
    values: np.ndarray


@dataclass(frozen=True)
class TableSpec:
    dim: int
    rule: UpdateRule
    std: float
    seed: int
    dtype: str = "float32"

    def pieces(self, count: int) -> Iterator[slice]:
        """So many rows, in amounts that are fit to be copied or sent."""
        size = _PIECE_BYTES // (8 * (1 + self.dim + self.rule.width(self.dim))) + 1
        return (slice(start, start + size) for start in range(0, count, size))

    def initial(self, ids: np.ndarray) -> np.ndarray:
        """Uniform values that depend on nothing but the seed and the id."""
        keys = scramble(ids ^ scramble(np.array([self.seed])).view(np.int64))
        columns = scramble(np.arange(1, (self.dim + 1) // 2 + 1))
        bits = scramble(keys[:, None] + columns).view(np.int32)[:, : self.dim]
        values: np.ndarray = bits.astype(np.float32) * np.float32(self.std * math.sqrt(3) / 2**31)
        return values.astype(self.dtype, copy=False)


class Rows(Protocol):
    """A table, wherever it is."""

    spec: TableSpec

    def lookup(self, ids: np.ndarray) -> np.ndarray: ...

    def update(self, ids: np.ndarray, gradient: np.ndarray, lr: float) -> None: ...

    def dump(self) -> dict[str, Any]:
        """Its `FIELDS`."""

    def load(self, spec: TableSpec, ids: Any, weight: Any, state: Any = None) -> None:
        """Replace all that it holds."""


class Table:
    """Ids are distinct int64 values. A row is stored at its first update, and read before it."""

    def __init__(self, spec: TableSpec) -> None:
        self._empty(spec)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "form" in state:  # Release 0.1.0 pickled the spec under this name.
            state["spec"] = state.pop("form")
        self.__dict__.update(state)

    def _empty(self, spec: TableSpec) -> None:
        self.spec, self._index = spec, Index()
        self._recent: deque[tuple[np.ndarray, np.ndarray]] = deque(maxlen=_REMEMBERED)
        """Ids that were looked up, with their rows, as the same ones tend to be updated next."""
        self._weight = np.zeros((1, spec.dim), spec.dtype)
        self._state = np.zeros((1, spec.rule.width(spec.dim)), spec.dtype)

    @property
    def count(self) -> int:
        return self._index.count

    def find(self, ids: np.ndarray) -> np.ndarray:
        return self._index.find(ids)

    def lookup(self, ids: np.ndarray) -> np.ndarray:
        self._recent.append((ids, rows := self._index.find(ids)))
        values = self._weight.take(rows, axis=0)
        if (missing := np.flatnonzero(rows < 0)).size:
            values[missing] = self.spec.initial(ids[missing])
        return values

    def update(self, ids: np.ndarray, gradient: np.ndarray, lr: float) -> None:
        known = (rows for own, rows in reversed(self._recent) if np.array_equal(own, ids))
        rows = next(known, np.full(len(ids), -1))
        if (unknown := np.flatnonzero(rows < 0)).size:
            rows[unknown] = self._index.find(ids[unknown])
            missing = unknown[rows[unknown] < 0]
            rows[missing] = np.r_[self.add(ids[missing], self.spec.initial(ids[missing]))]
        values, state = self._weight.take(rows, axis=0), self._state.take(rows, axis=0)
        self.spec.rule.apply(values, state, gradient, lr)
        _put(self._weight, rows, values)
        _put(self._state, rows, state)

    def add(self, ids: np.ndarray, weight: np.ndarray, state: np.ndarray | None = None) -> slice:
        """Store rows that it does not have yet."""
        rows = self._index.add(ids)
        self._weight = with_room(self._weight, rows.stop)
        self._state = with_room(self._state, rows.stop)
        self._weight[rows] = weight
        if state is not None:
            self._state[rows] = state
        return rows

    def dump(self) -> dict[str, Any]:
        return {field: self.read(field, slice(None)) for field in FIELDS}

    def load(self, spec: TableSpec, ids: Any, weight: Any, state: Any = None) -> None:
        self._empty(spec)
        for rows in spec.pieces(len(ids)):
            added = self.add(ids[rows], weight[rows], None if state is None else state[rows])
            if (twice := ids[rows][self.find(ids[rows]) != np.r_[added]]).size:
                raise ValueError(f"the id {twice[0]} has two rows")

    def read(self, field: str, rows: slice) -> np.ndarray:
        """A copy, as a view would dangle once the table has grown."""
        array = {"ids": self._index.ids, "weight": self._weight, "state": self._state}[field]
        return array[: self.count][rows].copy()


def _put(array: np.ndarray, rows: np.ndarray, values: np.ndarray) -> None:
    """As whole rows, which is several times quicker than assigning by an index."""
    if values.size:
        row = np.dtype((np.void, array.strides[0]))
        array.view(row).put(rows, values.view(row))


def summed(parts: list[SparseGradient]) -> SparseGradient:
    """One gradient from several, each of which has distinct ids."""
    if len(parts) == 1:
        return parts[0]
    ids = np.unique(np.concatenate([own for own, _ in parts]))
    total = np.zeros((len(ids), *parts[0][1].shape[1:]), parts[0][1].dtype)
    for own, gradient in parts:
        total[np.searchsorted(ids, own)] += gradient
    return SparseGradient(ids, total)


def weighted_sum(parts: Iterable[tuple[SparseGradient | None, float]]) -> SparseGradient | None:
    """The sum of gradients, each times its share."""
    scaled = [
        own if share == 1 else SparseGradient(own[0], own[1] * share) for own, share in parts if own
    ]
    return summed(scaled) if scaled else None
