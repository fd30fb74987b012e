"""What `bw.steps` returns."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from budwood.trial.break_watch import BreakWatch


class Steps(Iterator[int]):
    """A loop with a length, for progress bars.

    Each `for` gets an iterator of its own, which a `break` drops even if a variable or a progress
    bar still holds this object. All those iterators take their steps from the one loop.
    """

    def __init__(
        self, indexes: Iterator[int], values: range, length: int, watch: BreakWatch | None = None
    ) -> None:
        self._indexes = indexes
        self._values = values
        self._length = length
        self._watch = watch

    def __iter__(self) -> Iterator[int]:
        watch = self._watch
        is_new_iterator = True
        while True:
            was_left = watch is not None and watch.is_left
            try:
                value = next(self)
            except StopIteration:
                return
            if watch is not None and (is_new_iterator or was_left):
                watch.begin(sys._getframe(1))
            is_new_iterator = False
            try:
                yield value
            except GeneratorExit:
                if watch is not None:
                    watch.leave()
                raise

    def __next__(self) -> int:
        if self._watch is not None and self._watch.is_left:
            self._watch.come_back()
        return self._values[next(self._indexes)]

    def __len__(self) -> int:
        return self._length
