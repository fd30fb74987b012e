"""The data ledger: which samples a trial has had, and which come next.

The order of a pass is a function of the seed and the epoch, so a position is two numbers. Samples
before it are done, or out in the batch that is under way. Under a parameter server, the stretch of
a pass that is under way is cut into tasks, and `training.Progress` says which of those are left.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from budwood.data.order import Order

_REMEMBERED = 64


class Cursor(NamedTuple):
    epoch: int = 0
    offset: int = 0

    def after(self, batch_size: int, length: int) -> Cursor:
        offset = self.offset + batch_size
        return Cursor(self.epoch, offset) if offset < length else Cursor(self.epoch + 1, 0)


def part(length: int, rank: int, size: int) -> slice:
    """A rank's share of so many samples. The first ranks get the odd ones."""
    each, odd = divmod(length, size)
    start = rank * each + min(rank, odd)
    return slice(start, start + each + (rank < odd))


class DataPosition:
    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.batches = 0
        self.cursors: dict[str, Cursor] = {}
        self._latest: dict[str, str] = {}
        """For each length, and each place among a step's data sets of that length: its last key."""
        self._seen: list[tuple[int, Any]] = []

    def name(self, identity: Any, length: int, mark: str | None) -> tuple[str, str]:
        """A key for a data set, and its place in the step. Both are the same in every process.

        The key is its length, with a `mark` of its contents or else its place.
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
        return f"{length}:{mark}" if mark else place, place

    def open(self, key: str, place: str) -> str:
        """New contents carry on from what had their place: they may be the same data, changed."""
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

    def order(self, edges: tuple[int, ...], shuffle: bool) -> Order:
        return Order(edges, self.seed if shuffle else None)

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
