"""Which trials have changed, for the record and for the indexes that follow the trials.

No event may look at all the trials. So a part of the core that needs to know something about all
of them keeps an index, and brings it up to date with only the trials that have changed.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from budwood.core.sorted_index import SortedIndex
from budwood.protocol.records import TrialRecord

T = TypeVar("T", bound=TrialRecord)


class TrialChanges:
    """Collects the trials that have changed, and hands them to the record and to each feed."""

    def __init__(self) -> None:
        self.fresh: dict[int, TrialRecord] = {}
        """The trials whose fields have changed since `hand_out`. `TrialState` adds itself."""
        self._unwritten: dict[int, TrialRecord] = {}
        self._inboxes: list[set[int]] = []
        """For each feed, the ids of the trials that it has yet to give out."""

    def touch(self, trial_id: int) -> None:
        """Tell the feeds of a change that is no part of the trial's record."""
        for inbox in self._inboxes:
            inbox.add(trial_id)

    def new_inbox(self) -> set[int]:
        inbox: set[int] = set()
        self._inboxes.append(inbox)
        return inbox

    def hand_out(self) -> None:
        for inbox in self._inboxes:
            inbox.update(self.fresh)
        self._unwritten.update(self.fresh)
        self.fresh.clear()

    def take_unwritten(self) -> list[TrialRecord]:
        """Returns each trial that the record lacks a change of, once."""
        if self.fresh:
            self.hand_out()
        trials = list(self._unwritten.values())
        self._unwritten.clear()
        return trials


class ChangeFeed(Generic[T]):
    """Gives one index the trials that have changed. It costs nothing until it is first asked."""

    def __init__(self, changes: TrialChanges, trials: Sequence[T]) -> None:
        self._changes = changes
        self._trials = trials
        self._inbox: set[int] | None = None

    def take(self) -> list[T]:
        """Returns the trials that have changed since the last call; the first call gives all."""
        if self._inbox is None:
            self._inbox = self._changes.new_inbox()
            return list(self._trials)
        if self._changes.fresh:
            self._changes.hand_out()
        if not self._inbox:
            return []
        changed = [self._trials[trial_id] for trial_id in self._inbox]
        self._inbox.clear()
        return changed


class Total(Generic[T]):
    """The sum of a count over all the trials."""

    def __init__(self, feed: ChangeFeed[T], count_of: Callable[[T], int]) -> None:
        self._feed = feed
        self._count_of = count_of
        self._counts: dict[int, int] = {}
        self._total = 0

    def read(self) -> int:
        for trial in self._feed.take():
            self._total -= self._counts.pop(trial.id, 0)
            if count := self._count_of(trial):
                self._counts[trial.id] = count
                self._total += count
        return self._total


class Order(Generic[T]):
    """The trials by a key. A trial whose key is None is left out."""

    def __init__(self, feed: ChangeFeed[T], key_of: Callable[[T], float | None]) -> None:
        self._feed = feed
        self._key_of = key_of
        self._index = SortedIndex()

    def read(self) -> SortedIndex:
        for trial in self._feed.take():
            self._index.set(trial.id, self._key_of(trial))
        return self._index
