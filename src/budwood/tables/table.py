"""The rows of one table, or of one shard of it."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from budwood.tables.index import Index, scramble, with_room
from budwood.tables.rules import Rule

FIELDS = ("ids", "weight", "state")
Gradient = tuple[np.ndarray, np.ndarray]
"""Distinct ids, and a row for each."""
_PIECE_BYTES = 1 << 24
_REMEMBERED = 8


@dataclass(frozen=True)
class Form:
    dim: int
    rule: Rule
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

    form: Form

    def lookup(self, ids: np.ndarray) -> np.ndarray: ...

    def update(self, ids: np.ndarray, gradient: np.ndarray, lr: float) -> None: ...

    def dump(self) -> dict[str, Any]:
        """Its `FIELDS`."""

    def load(self, form: Form, ids: Any, weight: Any, state: Any = None) -> None:
        """Replace all that it holds."""


class Table:
    """Ids are distinct int64 values. A row is stored at its first update, and read before it."""

    def __init__(self, form: Form) -> None:
        self._empty(form)

    def _empty(self, form: Form) -> None:
        self.form, self._index = form, Index()
        self._recent: deque[tuple[np.ndarray, np.ndarray]] = deque(maxlen=_REMEMBERED)
        """Ids that were looked up, with their rows, as the same ones tend to be updated next."""
        self._weight = np.zeros((1, form.dim), form.dtype)
        self._state = np.zeros((1, form.rule.width(form.dim)), form.dtype)

    @property
    def count(self) -> int:
        return self._index.count

    def find(self, ids: np.ndarray) -> np.ndarray:
        return self._index.find(ids)

    def lookup(self, ids: np.ndarray) -> np.ndarray:
        self._recent.append((ids, rows := self._index.find(ids)))
        values = self._weight.take(rows, axis=0)
        if (missing := np.flatnonzero(rows < 0)).size:
            values[missing] = self.form.initial(ids[missing])
        return values

    def update(self, ids: np.ndarray, gradient: np.ndarray, lr: float) -> None:
        known = (rows for own, rows in reversed(self._recent) if np.array_equal(own, ids))
        rows = next(known, np.full(len(ids), -1))
        if (unknown := np.flatnonzero(rows < 0)).size:
            rows[unknown] = self._index.find(ids[unknown])
            missing = unknown[rows[unknown] < 0]
            rows[missing] = np.r_[self.add(ids[missing], self.form.initial(ids[missing]))]
        values, state = self._weight.take(rows, axis=0), self._state.take(rows, axis=0)
        self.form.rule.apply(values, state, gradient, lr)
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

    def load(self, form: Form, ids: Any, weight: Any, state: Any = None) -> None:
        self._empty(form)
        for rows in form.pieces(len(ids)):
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


def summed(parts: list[Gradient]) -> Gradient:
    """One gradient from several, each of which has distinct ids."""
    if len(parts) == 1:
        return parts[0]
    ids = np.unique(np.concatenate([own for own, _ in parts]))
    total = np.zeros((len(ids), *parts[0][1].shape[1:]), parts[0][1].dtype)
    for own, gradient in parts:
        total[np.searchsorted(ids, own)] += gradient
    return ids, total


def weighted(parts: Iterable[tuple[Gradient | None, float]]) -> Gradient | None:
    """The sum of gradients, each times its share."""
    scaled = [own if share == 1 else (own[0], own[1] * share) for own, share in parts if own]
    return summed(scaled) if scaled else None
