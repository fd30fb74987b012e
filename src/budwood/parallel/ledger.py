"""The data ledger: which samples a trial has had, and which come next.

The order of a pass is a function of the seed and the epoch, so a position is two numbers. Samples
before it are done, or out in the batch that is under way.
"""

from __future__ import annotations

from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import numpy as np

_REMEMBERED = 64


class Cursor(NamedTuple):
    epoch: int = 0
    offset: int = 0

    def after(self, batch_size: int, length: int) -> Cursor:
        offset = self.offset + batch_size
        return Cursor(self.epoch, offset) if offset < length else Cursor(self.epoch + 1, 0)


@lru_cache(maxsize=4)
def _order(seed: int, epoch: int | None, length: int) -> np.ndarray:
    import numpy as np

    if epoch is None:
        return np.arange(length)
    return np.random.default_rng([seed, epoch]).permutation(length)


def part(length: int, rank: int, size: int) -> slice:
    """A rank's share of so many samples. The first ranks get the odd ones."""
    each, odd = divmod(length, size)
    start = rank * each + min(rank, odd)
    return slice(start, start + each + (rank < odd))


class Ledger:
    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.batches = 0
        self.cursors: dict[str, Cursor] = {}
        self._latest: dict[str, str] = {}
        """For each length, and each place among a step's data sets of that length: its last key."""
        self._seen: list[tuple[int, Any]] = []

    def key(self, identity: Any, length: int, mark: str | None) -> str:
        """A name for a data set that is the same in every process, even if each step rebuilds it.

        It is its length, with a `mark` of its contents or else its place in the step. Contents that
        are new carry on from whatever had their place, as they may be the same data, changed.
        """
        alike = [known for size, known in self._seen if size == length]
        same = (
            n
            for n, known in enumerate(alike)
            if (known is identity or (isinstance(known, str) and known == mark))
        )
        if (order := next(same, len(alike))) == len(alike):
            self._seen = [*self._seen[-_REMEMBERED:], (length, mark or identity)]
        place = f"{length}#{order}"
        key = f"{length}:{mark}" if mark else place
        if key not in self.cursors:
            self.cursors[key] = self.cursors.get(self._latest.get(place, key), Cursor())
        self.cursors[key], self._latest[place] = self.cursors.pop(key), key
        if len(self.cursors) > 4 * _REMEMBERED:
            del self.cursors[next(iter(self.cursors))]
        return key

    def next_step(self) -> None:
        self._seen = []

    def begin_pass(self, key: str) -> None:
        """What is left of a pass that was broken off is skipped."""
        epoch, offset = self.cursors.get(key, Cursor())
        self.cursors[key] = Cursor(epoch + (offset > 0), 0)

    def ids(self, cursor: Cursor, batch_size: int, length: int, shuffle: bool) -> np.ndarray:
        order = _order(self.seed, cursor.epoch if shuffle else None, length)
        return order[cursor.offset : cursor.offset + batch_size].copy()

    def hand_out(self, key: str, batch_size: int, length: int) -> tuple[int, Cursor]:
        """The next batch's index, and where it begins."""
        cursor = self.cursors.get(key, Cursor())
        self.cursors[key] = cursor.after(batch_size, length)
        self.batches += 1
        return self.batches - 1, cursor

    def state(self) -> dict[str, Any]:
        return {
            "batches": self.batches,
            "cursors": dict(self.cursors),
            "latest": dict(self._latest),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.batches, self._latest = state["batches"], dict(state["latest"])
        self.cursors = {key: Cursor(*cursor) for key, cursor in state["cursors"].items()}
