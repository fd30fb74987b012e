"""A hash index from 64-bit ids to row numbers, for whole arrays of ids at a time."""

from __future__ import annotations

import numpy as np

_EMPTY = -1
_ROOMY_UP_TO = 1 << 22
"""Rows. A smaller index uses at most a quarter of its slots, which is quicker; a huge one half."""
_WINDOW = 4
_CHUNK = 1 << 20
"""Rows that are moved at once when the index grows, which bounds the temporary arrays."""


def scramble(values: np.ndarray) -> np.ndarray:
    """The finaliser of SplitMix64: each bit of the result depends on every bit of the input."""
    values = values.astype(np.uint64)
    values ^= values >> np.uint64(30)
    values *= np.uint64(0xBF58476D1CE4E5B9)
    values ^= values >> np.uint64(27)
    values *= np.uint64(0x94D049BB133111EB)
    values ^= values >> np.uint64(31)
    return values


def shard_of(ids: np.ndarray, shards: int) -> np.ndarray:
    """By the high bits, as the index of each shard uses the low ones."""
    return np.asarray(scramble(ids) >> np.uint64(40), np.int64) % shards


def with_room(array: np.ndarray, rows: int) -> np.ndarray:
    """A large array grows in place: the allocator remaps it, so it never exists twice."""
    if rows > len(array):
        array = array if array.flags.owndata else array.copy()
        array.resize((max(rows, len(array) * 9 // 8), *array.shape[1:]), refcheck=False)
    return array


class Index:
    """Open addressing with linear probing. Rows are numbered in order of arrival."""

    def __init__(self) -> None:
        self.count = 0
        self.ids = np.zeros(1, np.int64)
        self._slots = np.full(1024, _EMPTY, np.int32)

    def _homes(self, ids: np.ndarray) -> np.ndarray:
        return scramble(ids).view(np.int64) & (len(self._slots) - 1)

    def find(self, ids: np.ndarray) -> np.ndarray:
        """The row of each id, or -1."""
        slots = self._homes(ids)
        found = self._slots.take(slots)
        where = np.flatnonzero((found != _EMPTY) & (self.ids.take(found) != ids))
        start = 1
        while where.size:  # Few are left, so each pass looks at more slots at once.
            rows = self._slots.take(
                slots[where, None] + np.arange(start, _WINDOW * start), mode="wrap"
            )
            ends = (rows == _EMPTY) | (self.ids.take(rows) == ids[where, None])
            first = ends.argmax(1) + np.arange(0, ends.size, ends.shape[1])
            found[where] = rows.take(first)
            where, start = where[~ends.take(first)], _WINDOW * start
        return found

    def add(self, ids: np.ndarray) -> slice:
        """Takes distinct ids that it does not have yet. Returns their rows."""
        rows = slice(self.count, self.count + len(ids))
        if rows.stop >= 2**31:
            raise MemoryError("a table holds at most 2**31 rows on one server: use more servers")
        self.ids = with_room(self.ids, rows.stop)
        self.ids[rows], self.count, first = ids, rows.stop, rows.start
        if (room := 2 * (self.count + min(self.count, _ROOMY_UP_TO))) > len(self._slots):
            self._slots, first = np.full(1 << room.bit_length(), _EMPTY, np.int32), 0
        for start in range(first, self.count, _CHUNK):
            self._place(np.arange(start, min(start + _CHUNK, self.count), dtype=np.int32))
        return rows

    def _place(self, rows: np.ndarray) -> None:
        slots = self._homes(self.ids[rows])
        while rows.size:
            free = self._slots[slots] == _EMPTY
            self._slots[slots[free]] = rows[free]  # Of several that want one slot, one gets it.
            left = self._slots[slots] != rows
            rows, slots = rows[left], (slots[left] + 1) & (len(self._slots) - 1)
