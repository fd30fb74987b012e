"""A hash index from 64-bit ids to row numbers, which works on whole arrays of ids at a time."""

from __future__ import annotations

import numpy as np

_EMPTY = -1
_INITIAL_SLOTS = 1024
_MAX_ROWS = 2**31
_SPARSE_UP_TO = 1 << 22
"""An index with up to so many rows fills at most a quarter of its slots, which makes probing
quick. A huge index, or one with a limit on its memory, fills up to half of its slots."""
_PROBE_GROWTH = 4
"""Each pass of `Index.find` probes so many times further than the pass before."""
_REHASH_CHUNK = 1 << 16
"""So many rows are placed at once when the index grows, which bounds the temporary arrays."""

HASH_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))
"""The shift and the factor of each round of `hash64`."""
HASH_LAST_SHIFT = 31


def hash64(values: np.ndarray) -> np.ndarray:
    """Hash by the finaliser of SplitMix64: each output bit depends on every input bit."""
    values = values.astype(np.uint64)
    for shift, factor in HASH_ROUNDS:
        values ^= values >> np.uint64(shift)
        values *= np.uint64(factor)
    values ^= values >> np.uint64(HASH_LAST_SHIFT)
    return values


def shard_of(ids: np.ndarray, shards: int) -> np.ndarray:
    """Return the shard of each id. It uses the hash's high bits, as an index uses the low bits."""
    return np.asarray(hash64(ids) >> np.uint64(40), np.int64) % shards


def ensure_capacity(array: np.ndarray, rows: int, expected_rows: int | None = None) -> np.ndarray:
    """Return the array, grown with zeros if necessary to have at least so many rows.

    It gets rows to spare as well, but none beyond `expected_rows`.

    An array that owns its data grows in place, and the allocator remaps it so that it never exists
    twice. Its memory may move, so the caller must not keep any view of the array.
    """
    if rows > len(array):
        if not array.flags.owndata:  # An unpickled array, for example, cannot be resized.
            array = array.copy()
        capacity = len(array) * 9 // 8
        if expected_rows is not None:
            capacity = min(capacity, expected_rows)
        array.resize((max(rows, capacity), *array.shape[1:]), refcheck=False)
    return array


class Index:
    """A hash table with open addressing and linear probing. Rows are numbered from 0, with no gaps.

    Attributes:
        count: The number of rows.
        ids: The id of each row. Entries from `count` on are spare capacity.
    """

    def __init__(self, expected_count: int | None = None) -> None:
        """Given the count at which it will stay, an index takes as little memory as it can."""
        self._expected_count = expected_count
        self.count = 0
        # The array is never empty, so that `find` may read it at the row number `_EMPTY`.
        self.ids = np.zeros(1, np.int64)
        self._slots = np.full(_INITIAL_SLOTS, _EMPTY, np.int32)
        """The row in each slot, or `_EMPTY`. The number of slots is a power of two."""

    def find(self, ids: np.ndarray) -> np.ndarray:
        """Return the row of each id, or -1 for an id that has no row."""
        first_slots = self._first_slots(ids)
        rows = self._slots.take(first_slots)
        # The search for an id ends at its own row or at an empty slot. `pending` holds the places,
        # in `ids`, of the searches that have not ended.
        pending = np.flatnonzero((rows != _EMPTY) & (self.ids.take(rows) != ids))
        offset = 1
        while pending.size:
            # Few searches are left, so each pass probes a wider window of slots at once.
            window = np.arange(offset, _PROBE_GROWTH * offset)
            probed_rows = self._slots.take(first_slots[pending, None] + window, mode="wrap")
            ends_here = (probed_rows == _EMPTY) | (self.ids.take(probed_rows) == ids[pending, None])
            # This is the first end in each window, as an index into the flattened arrays.
            first_end = ends_here.argmax(1) + np.arange(0, ends_here.size, len(window))
            rows[pending] = probed_rows.take(first_end)
            pending = pending[~ends_here.take(first_end)]
            offset *= _PROBE_GROWTH
        return rows

    def add(self, ids: np.ndarray) -> slice:
        """Add ids that are distinct and not yet in the index, and return their rows."""
        rows = slice(self.count, self.count + len(ids))
        if rows.stop >= _MAX_ROWS:
            raise MemoryError("a table holds at most 2**31 rows on one server: use more servers")
        self.ids = ensure_capacity(self.ids, rows.stop, self._expected_count)
        self.ids[rows] = ids
        self.count = rows.stop

        first_unplaced = rows.start
        slots_needed = 2 * self.count
        if self._expected_count is None:
            slots_needed += 2 * min(self.count, _SPARSE_UP_TO)
        if slots_needed > len(self._slots):
            del self._slots  # The old and the new slots are never in memory together.
            self._slots = np.full(1 << slots_needed.bit_length(), _EMPTY, np.int32)
            first_unplaced = 0
        for start in range(first_unplaced, self.count, _REHASH_CHUNK):
            stop = min(start + _REHASH_CHUNK, self.count)
            self._place(np.arange(start, stop, dtype=np.int32))
        return rows

    def remove(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Remove distinct rows. The last rows fill the gaps: returns their old and new numbers."""
        self._empty_slots(self._slots_of(rows))
        new_count = self.count - len(rows)
        gaps = np.sort(rows[rows < new_count])
        is_kept = np.ones(len(rows), bool)
        is_kept[rows[rows >= new_count] - new_count] = False
        moved = new_count + np.flatnonzero(is_kept)
        self._slots[self._slots_of(moved)] = gaps
        self.ids[gaps] = self.ids[moved]
        self.count = new_count
        return moved, gaps

    def _slots_of(self, rows: np.ndarray) -> np.ndarray:
        """Return the slot that holds each of these rows."""
        slots = self._first_slots(self.ids[rows])
        pending = np.flatnonzero(self._slots[slots] != rows)
        while pending.size:
            slots[pending] = self._next_slots(slots[pending])
            pending = pending[self._slots[slots[pending]] != rows[pending]]
        return slots

    def _empty_slots(self, slots: np.ndarray) -> None:
        """A search ends at an empty slot, so the rows that follow these slots are placed anew."""
        displaced = [np.empty(0, np.int32)]
        while slots.size:
            self._slots[slots] = _EMPTY
            slots = self._next_slots(slots)
            slots = slots[self._slots[slots] != _EMPTY]
            displaced.append(self._slots[slots])
        self._place(np.concatenate(displaced))

    def _next_slots(self, slots: np.ndarray) -> np.ndarray:
        next_slots: np.ndarray = (slots + 1) & (len(self._slots) - 1)
        return next_slots

    def _first_slots(self, ids: np.ndarray) -> np.ndarray:
        """Return the slot at which probing begins for each id."""
        return hash64(ids).view(np.int64) & (len(self._slots) - 1)

    def _place(self, rows: np.ndarray) -> None:
        """Put each row into the first empty slot, counted from the slot of its id."""
        slots = self._first_slots(self.ids[rows])
        while rows.size:
            is_empty = self._slots[slots] == _EMPTY
            # If several rows want the same slot, one of them gets it, and the others probe on.
            self._slots[slots[is_empty]] = rows[is_empty]
            is_unplaced = self._slots[slots] != rows
            rows = rows[is_unplaced]
            slots = self._next_slots(slots[is_unplaced])
