"""Ids in the order of their keys, for every index of the core that must stay sorted."""

from __future__ import annotations

from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, chain, takewhile
from typing import Any, overload

Entry = tuple[float, int]
"""A key, and the id that has it."""

_LONGEST_BLOCK = 4096
"""An insertion shifts the entries after it, which is quick only in a list of about this length."""


class SortedIndex(Sequence[Entry]):
    """Pairs of a key and an id, lowest key first. A change is quick even among millions of ids.

    >>> index = SortedIndex({7: 0.5, 8: 0.25})
    >>> index.set(9, 0.4)
    >>> index[:], index.count_below(0.5)
    ([(0.25, 8), (0.4, 9), (0.5, 7)], 2)

    Attributes:
        keys: The key of each id in the index.
    """

    def __init__(self, keys: dict[int, float] | None = None) -> None:
        self.keys = keys or {}
        entries = sorted((key, entry_id) for entry_id, key in self.keys.items())
        starts = range(0, len(entries), _LONGEST_BLOCK)
        self._blocks = [entries[start : start + _LONGEST_BLOCK] for start in starts] or [[]]
        self._borders = [block[0] for block in self._blocks[1:]]
        """The lowest entry that belongs in each block, from the second block on."""
        self._cached_starts: list[int] | None = None

    def set(self, entry_id: int, key: float | None) -> None:
        """Add an id, or move it to the place of its new key. With None, take the id out."""
        old_key = self.keys.get(entry_id)
        if old_key == key:
            return
        self._cached_starts = None
        if old_key is not None:
            del self.keys[entry_id]
            self._remove((old_key, entry_id))
        if key is not None:
            self.keys[entry_id] = key
            self._insert((key, entry_id))

    def _insert(self, entry: Entry) -> None:
        number = bisect_right(self._borders, entry)
        block = self._blocks[number]
        insort(block, entry)
        if len(block) > _LONGEST_BLOCK:
            middle = len(block) // 2
            self._blocks[number : number + 1] = [block[:middle], block[middle:]]
            self._borders.insert(number, block[middle])

    def _remove(self, entry: Entry) -> None:
        number = bisect_right(self._borders, entry)
        block = self._blocks[number]
        del block[bisect_left(block, entry)]
        if not block and self._borders:
            del self._blocks[number]
            del self._borders[max(number - 1, 0)]

    def count_below(self, key: float, entry_id: float = -1) -> int:
        """Returns how many entries have a lower key, or have this key and a lower id."""
        entry = (key, entry_id)
        if not self._borders:
            return bisect_left(self._blocks[0], entry)
        number = bisect_right(self._borders, entry)
        return self._starts()[number] + bisect_left(self._blocks[number], entry)

    def ids_up_to(self, key: float) -> list[int]:
        """Returns the ids whose keys are at most this key, in order."""
        return [entry_id for _, entry_id in takewhile(lambda entry: entry[0] <= key, self)]

    def lowest_key(self, default: float) -> float:
        return self._blocks[0][0][0] if self.keys else default

    def highest_key(self, default: float) -> float:
        return self._blocks[-1][-1][0] if self.keys else default

    def __len__(self) -> int:
        return len(self.keys)

    def __iter__(self) -> Iterator[Entry]:
        return chain.from_iterable(self._blocks)

    @overload
    def __getitem__(self, index: int) -> Entry: ...
    @overload
    def __getitem__(self, index: slice) -> list[Entry]: ...
    def __getitem__(self, index: int | slice) -> Any:
        if not self._borders:
            return self._blocks[0][index]
        positions = range(len(self.keys))
        if isinstance(index, slice):
            return self._entries_at(positions[index])
        return self._entries_at([positions[index]])[0]

    def _entries_at(self, positions: Iterable[int]) -> list[Entry]:
        starts = self._starts()
        entries = []
        for position in positions:
            number = bisect_right(starts, position) - 1
            entries.append(self._blocks[number][position - starts[number]])
        return entries

    def _starts(self) -> list[int]:
        """Returns the position of each block's first entry among all the entries."""
        if self._cached_starts is None:
            self._cached_starts = list(accumulate(map(len, self._blocks), initial=0))
        return self._cached_starts
