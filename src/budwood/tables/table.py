"""The rows of one embedding table, or of one shard of it, and the sparse gradients of rows."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from budwood.tables.index import hash64
from budwood.tables.loading import latest_update, pieces_to_load
from budwood.tables.row_limits import NO_LIMITS, RowLimits
from budwood.tables.rules import UpdateRule
from budwood.tables.section import ROWS, WAITING, Field, Section, SectionSpec

_PIECE_BYTES = 1 << 22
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
    limits: RowLimits = NO_LIMITS  # A spec that an earlier release pickled reads this default.

    def sections(self) -> dict[str, SectionSpec]:
        """Describe the arrays that make up the table. Only a table with limits keeps ages."""
        number = Field((), "int64")
        width = self.rule.width(self.dim)
        fields = {
            "ids": number,
            "weight": Field((self.dim,), self.dtype),
            "state": Field((width,), self.dtype),
        }
        if self.limits:
            fields["last_update"] = number
        row_bytes = (self.dim + width) * np.dtype(self.dtype).itemsize
        sections = {ROWS: SectionSpec(fields, self.limits.max_rows(row_bytes))}
        if self.limits.min_count > 1:
            fields = {"ids": number, "count": Field((), "int32"), "last_update": number}
            sections[WAITING] = SectionSpec(fields, self.limits.max_waiting_ids)
        return sections

    def pieces(self, count: int) -> Iterator[slice]:
        """Split `count` rows into slices that are small enough to copy or send at once."""
        max_row_bytes = 8 * (1 + self.dim + self.rule.width(self.dim))
        size = _PIECE_BYTES // max_row_bytes + 1
        return (slice(start, start + size) for start in range(0, count, size))

    @property
    def seed_hash(self) -> int:
        return int(hash64(np.array([self.seed])).view(np.int64)[0])

    @property
    def initial_scale(self) -> np.float32:
        """The factor that turns a random int32 into an initial value."""
        # A uniform distribution on [-limit, limit] has the standard deviation limit / sqrt(3).
        limit = self.std * math.sqrt(3)
        return np.float32(limit / 2**31)

    def initial_rows(self, ids: np.ndarray) -> np.ndarray:
        """Return uniformly distributed values that depend on nothing but the seed and each id.

        So a row is the same in every process, whichever asks for it first.
        """
        row_hashes = hash64(ids ^ self.seed_hash)
        # Each hash of 64 bits gives two columns, of 32 random bits each.
        column_hashes = hash64(np.arange(1, (self.dim + 1) // 2 + 1))
        bits = hash64(row_hashes[:, None] + column_hashes).view(np.int32)[:, : self.dim]
        values: np.ndarray = bits.astype(np.float32) * self.initial_scale
        return values.astype(self.dtype, copy=False)


class RowStore(Protocol):
    """What an `Embedding` needs of its table, whether the rows are in this process or on servers.

    The ids of one call are distinct int64 values.
    """

    spec: TableSpec

    def lookup(self, ids: np.ndarray) -> np.ndarray:
        """Return the values of each id, which the caller must not change.

        An id that has no row has its initial values.
        """

    def update(self, ids: np.ndarray, gradient: np.ndarray, lr: float) -> None:
        """Take one step of the update rule for these ids, and then evict what the limits demand."""

    def dump(self) -> dict[str, Any]:
        """Return the array for each field of each section, by its key in a state dict."""

    def load(self, spec: TableSpec, **saved: Any) -> None:
        """Replace the spec and all the rows, by those of a `dump` that are within the limits.

        Only `ids` and `weight` are needed. Without `state`, the update rule starts afresh.
        """


BeforeChange = Callable[[np.ndarray], None]
"""Is called with ids whose rows are about to be created, updated or evicted."""


def _ignore_change(ids: np.ndarray) -> None:
    pass


class _Lookup(NamedTuple):
    """The result of looking ids up, kept so that the update need not look again."""

    ids: np.ndarray
    rows: np.ndarray
    """The row number of each id, or -1 if the id had no row at the time."""


class Table:
    """A `RowStore` in this process's memory. A row takes up memory only once it is admitted.

    Attributes:
        updates: The number of the latest update. Ages are counted from it.
        sections: The rows, and with a `min_count` also the ids that wait for a row.
    """

    def __init__(self, spec: TableSpec, shard_count: int = 1, updates: int = 0) -> None:
        """The table holds one of `shard_count` shards of the rows that `spec` describes."""
        self._reset(spec, shard_count, updates)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "sections" in state:
            self.__dict__.update(state)
            return
        # Earlier releases pickled the arrays themselves, and 0.1.0 called the spec "form".
        index = state["_index"]
        arrays = {"ids": index.ids, "weight": state["_weight"], "state": state["_state"]}
        spec = state["form"] if "form" in state else state["spec"]
        self.load(spec, **{field: array[: index.count] for field, array in arrays.items()})

    def _reset(self, spec: TableSpec, shard_count: int, updates: int) -> None:
        self.spec = spec
        self.updates = updates
        self.sections = {name: Section(each, shard_count) for name, each in spec.sections().items()}
        self._rows = self.sections[ROWS]
        self._recent: deque[_Lookup] = deque(maxlen=_REMEMBERED_LOOKUPS)
        """The latest lookups. An update is usually for the same ids, and is spared the search."""

    def lookup(self, ids: np.ndarray) -> np.ndarray:
        rows = self._rows.find(ids)
        self._recent.append(_Lookup(ids.copy(), rows))
        return self._values(ids, rows)

    def rows_of(self, ids: np.ndarray) -> np.ndarray:
        """Like `lookup`, for ids that no update is going to follow."""
        return self._values(ids, self._rows.find(ids))

    def _values(self, ids: np.ndarray, rows: np.ndarray) -> np.ndarray:
        values = self._rows.take("weight", rows)
        missing = np.flatnonzero(rows < 0)
        if missing.size:
            values[missing] = self.spec.initial_rows(ids[missing])
        return values

    # Training.

    def update(
        self,
        ids: np.ndarray,
        gradient: np.ndarray,
        lr: float,
        before_change: BeforeChange = _ignore_change,
    ) -> None:
        if len(ids) == 0:
            return
        self.updates += 1
        self._train(ids, gradient, lr, before_change)
        if self.spec.limits:
            self._evict(before_change)

    def _train(
        self, ids: np.ndarray, gradient: np.ndarray, lr: float, before_change: BeforeChange
    ) -> None:
        rows = self._find_rows(ids)
        if WAITING in self.sections:
            is_trained = rows >= 0
            is_trained[rows < 0] = self._count_and_admit(ids[rows < 0])
            ids = ids[is_trained]
            rows = rows[is_trained]
            gradient = gradient[is_trained]

        before_change(ids)
        new = np.flatnonzero(rows < 0)
        if new.size:
            rows[new] = self._rows.add(ids[new], weight=self.spec.initial_rows(ids[new]))
        values = self._rows.take("weight", rows)
        state = self._rows.take("state", rows)
        self.spec.rule.apply(values, state, gradient, lr)
        self._rows.put(rows, weight=values, state=state)
        if self.spec.limits:
            self._rows.put(rows, last_update=self.updates)

    def _find_rows(self, ids: np.ndarray) -> np.ndarray:
        """Return the row number of each id, or -1. A recent lookup may have found most of them."""
        for lookup in reversed(self._recent):
            if np.array_equal(lookup.ids, ids):
                rows: np.ndarray = lookup.rows
                # An id that had no row at its lookup may have been given a row since.
                unknown = np.flatnonzero(rows < 0)
                if unknown.size:
                    rows[unknown] = self._rows.find(ids[unknown])
                return rows
        return self._rows.find(ids)

    def _count_and_admit(self, ids: np.ndarray) -> np.ndarray:
        """Count these ids, which have no row. Returns a mask of those that are to get one now."""
        waiting = self.sections[WAITING]
        places = waiting.find(ids)
        is_known = places >= 0
        counts = np.where(is_known, waiting.take("count", places), 0) + 1
        is_admitted: np.ndarray = counts >= self.spec.limits.min_count
        waiting.put(places[is_known], count=counts[is_known], last_update=self.updates)
        waiting.remove(places[is_admitted])
        waiting.add(ids[~is_known], count=1, last_update=self.updates)
        return is_admitted

    # Evicting.

    def _evict(self, before_change: BeforeChange) -> None:
        max_age = self.spec.limits.max_age
        for section in self.sections.values():
            if max_age is not None:
                self._remove(section, section.expired(self.updates - max_age).ids, before_change)
            if section.share is not None and section.count > section.share:
                surplus = section.oldest(section.count - section.share)
                self._remove(section, surplus.ids, before_change)

    def _remove(self, section: Section, ids: np.ndarray, before_change: BeforeChange) -> None:
        if ids.size == 0:
            return
        if section is self._rows:
            before_change(ids)
            self._recent.clear()  # Other rows move into the gaps.
        section.remove(section.find(ids))

    # Saving and loading.

    def dump(self) -> dict[str, Any]:
        """Under a `max_memory` there is no room for a copy, so the arrays are only lent."""
        is_capped = self.spec.limits.max_memory is not None
        return {
            name + field: section.lend(field) if is_capped else section.read(field, slice(None))
            for name, section in self.sections.items()
            for field in section.spec.fields
        }

    def load(self, spec: TableSpec, **saved: Any) -> None:
        self._reset(spec, 1, latest_update(saved))
        for name, entries in pieces_to_load(spec, saved):
            section = self.sections[name]
            ids = entries["ids"]
            places = section.add(**entries)
            # An id that is there twice is found at only one of its places.
            duplicates = ids[section.find(ids) != places]
            if duplicates.size:
                raise ValueError(f"the id {duplicates[0]} has two rows")
