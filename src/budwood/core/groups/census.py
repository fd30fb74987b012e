"""What the run needs to know of all its groups together, kept up to date one group at a time."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import NamedTuple

from budwood.core.sorted_index import SortedIndex
from budwood.protocol.records import Resources


class GroupFacts(NamedTuple):
    """What one group adds to the census. The defaults are those of a group that has ended."""

    need: tuple[float, float] = (0, 0)
    """The cores and the GPUs of each worker."""
    processes: int = 0
    deadline: float = math.inf
    loss: float = math.inf
    workers_on_loan: int = 0
    can_spare_a_worker: bool = False
    has_a_worker_leaving: bool = False
    would_borrow: bool = False
    """The group would take on a worker now, if it were given the room."""
    workers_lacking: int = 0
    """The workers that the group should have, and holds no room for."""
    would_try_one_more: bool = False


_ENDED = GroupFacts()


class Census:
    """Sums and orders over the live groups. A group is known by the id of its trial."""

    def __init__(self) -> None:
        self._facts: dict[int, GroupFacts] = {}
        self.processes = 0
        self.workers_on_loan = 0
        self.groups_with_a_worker_leaving = 0
        self.by_deadline = SortedIndex()
        self.lenders = SortedIndex()
        """The groups that can spare a worker, best first."""
        self._borrowers: defaultdict[tuple[float, float], SortedIndex] = defaultdict(SortedIndex)
        """For each need, the groups that would borrow, best first."""
        self._lacking: Counter[tuple[float, float]] = Counter()
        self._to_try: Counter[tuple[float, float]] = Counter()

    def remove(self, trial_id: int) -> None:
        self.update(trial_id, _ENDED)
        self._facts.pop(trial_id, None)

    def update(self, trial_id: int, facts: GroupFacts) -> None:
        old = self._facts.get(trial_id, _ENDED)
        if facts == old:
            return
        self._facts[trial_id] = facts
        self._count(old, sign=-1)
        self._count(facts, sign=+1)
        self.by_deadline.set(trial_id, facts.deadline if facts.deadline < math.inf else None)
        self.lenders.set(trial_id, facts.loss if facts.can_spare_a_worker else None)
        if facts.would_borrow:
            self._borrowers[facts.need].set(trial_id, facts.loss)
        elif old.would_borrow:
            self._borrowers[old.need].set(trial_id, None)
            if not self._borrowers[old.need]:
                del self._borrowers[old.need]

    def _count(self, facts: GroupFacts, sign: int) -> None:
        self.processes += sign * facts.processes
        self.workers_on_loan += sign * facts.workers_on_loan
        self.groups_with_a_worker_leaving += sign * facts.has_a_worker_leaving
        if facts.workers_lacking:
            self._lacking[facts.need] += sign * facts.workers_lacking
        if facts.would_try_one_more:
            self._to_try[facts.need] += sign

    def best_borrower(self, room_for: Callable[[Resources], int]) -> int | None:
        """Returns the best of the groups that would borrow a worker for which there is room."""
        leaders = [
            borrowers[0]
            for need, borrowers in self._borrowers.items()
            if room_for(Resources(*need))
        ]
        return min(leaders)[1] if leaders else None

    def wanted_workers(self, may_try_more: bool) -> list[Resources]:
        counts = self._lacking + self._to_try if may_try_more else self._lacking
        needs = []
        for need, count in counts.items():
            needs += [Resources(*need)] * count
        return needs
