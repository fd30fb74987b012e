"""The ranking of trials by several objectives.

One trial *dominates* another if it is no worse in any objective, and better in at least one. The
trials that no trial dominates are the Pareto *front*.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from budwood.protocol.goal import Goal
from budwood.protocol.records import Scores

Losses = tuple[float, ...]
"""A loss for each objective."""

_INITIAL_CAPACITY = 64


class _Dominance(NamedTuple):
    """How each trial compares with one point, as masks over the trials' columns."""

    dominating: np.ndarray
    dominated: np.ndarray


class _Entries(Sequence[tuple[float, int]]):
    """The pairs of two lists, made on demand.

    Making thousands of tuples for each decision would set off garbage collections.
    """

    def __init__(self, counts: list[int], ids: list[int]) -> None:
        self._counts = counts
        self._ids = ids

    def __len__(self) -> int:
        return len(self._ids)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return list(zip(self._counts[index], self._ids[index], strict=True))
        return self._counts[index], self._ids[index]


class ParetoRanking:
    """Ranks each trial by how many trials dominate it, so that scales and weights play no part.

    It has the interface of `Ranking`, with that count in place of the loss. One new score may
    change the count of every other trial, so numpy goes through them all. That is put off until a
    count is read, and many scores are replaced before then.
    """

    def __init__(self, goal: Goal, scores: Iterable[tuple[int, Scores]] = ()) -> None:
        self._goal = goal
        self._points: dict[int, Losses] = {}
        self._uncounted: set[int] = set()
        """The trials whose points have changed since the arrays were brought up to date."""
        self._columns: dict[int, int] = {}
        """The column of each trial that the arrays have ever had."""
        self._ids = np.zeros(_INITIAL_CAPACITY, int)
        self._losses = np.full((len(goal.objectives), _INITIAL_CAPACITY), np.nan)
        """A trial that has left the ranking has NaN, for which every comparison is false."""
        self._dominator_counts = np.zeros(_INITIAL_CAPACITY, np.int32)
        self._cached_entries: _Entries | None = None
        self._cached_places: dict[int, int] = {}
        """The place that goes with each count that has been asked about."""
        for trial_id, trial_scores in scores:
            self.set(trial_id, trial_scores)

    def __len__(self) -> int:
        return len(self._points)

    def has(self, trial_id: int) -> bool:
        return trial_id in self._points

    def set(self, trial_id: int, scores: Scores | None) -> None:
        """Add a trial or move it to the place of its new scores. With None, take the trial out."""
        point = None if scores is None else self._goal.losses(scores)
        if point == self._points.get(trial_id):
            return
        self._uncounted.add(trial_id)
        if point is None:
            del self._points[trial_id]
        else:
            self._points[trial_id] = point

    @property
    def entries(self) -> Sequence[tuple[float, int]]:
        """Pairs of a trial's count and its id, best first. The first objective breaks ties."""
        self._catch_up()
        if self._cached_entries is None:
            columns = np.flatnonzero(self._is_ranked())
            ids = self._ids[columns]
            counts = self._dominator_counts[columns]
            order = np.lexsort((ids, self._losses[0, columns], counts))
            self._cached_entries = _Entries(counts[order].tolist(), ids[order].tolist())
        return self._cached_entries

    def front_ids(self) -> list[int]:
        self._catch_up()
        ids: list[int] = self._ids[self._is_ranked() & (self._dominator_counts == 0)].tolist()
        return ids

    def place(self, trial_id: int) -> int:
        """Return how many trials rank strictly better than this trial."""
        if trial_id not in self._points:
            return len(self)
        self._catch_up()
        count = int(self._dominator_counts[self._columns[trial_id]])
        if count == 0:
            return 0
        if count not in self._cached_places:
            is_better = self._is_ranked() & (self._dominator_counts < count)
            self._cached_places[count] = int(np.count_nonzero(is_better))
        return self._cached_places[count]

    def _catch_up(self) -> None:
        if not self._uncounted:
            return
        self._cached_entries = None
        self._cached_places = {}
        for trial_id in self._uncounted:
            self._count_anew(self._column_of(trial_id), self._points.get(trial_id))
        self._uncounted.clear()

    def _column_of(self, trial_id: int) -> int:
        column = self._columns.setdefault(trial_id, len(self._columns))
        if column == len(self._ids):
            self._double_capacity()
        self._ids[column] = trial_id
        return column

    def _count_anew(self, column: int, point: Losses | None) -> None:
        # Adding or subtracting a mask changes the count of each trial in the mask by one.
        counts = self._dominator_counts[: len(self._columns)]
        if not np.isnan(self._losses[0, column]):
            counts -= self._compare(self._losses[:, column]).dominated
            self._losses[:, column] = np.nan
        if point is not None:
            dominance = self._compare(point)
            counts += dominance.dominated
            counts[column] = np.count_nonzero(dominance.dominating)
            self._losses[:, column] = point

    def _compare(self, losses: Losses | np.ndarray) -> _Dominance:
        point = np.array(losses)[:, None]
        in_use = self._losses[:, : len(self._columns)]
        is_no_worse = (in_use <= point).all(0)
        is_no_better = (in_use >= point).all(0)
        return _Dominance(
            dominating=np.asarray(is_no_worse & ~is_no_better),
            dominated=np.asarray(is_no_better & ~is_no_worse),
        )

    def _is_ranked(self) -> np.ndarray:
        """Return a mask of the columns whose trials are in the ranking."""
        return np.asarray(~np.isnan(self._losses[0]))

    def _double_capacity(self) -> None:
        counts = self._dominator_counts
        self._ids = np.hstack([self._ids, np.zeros_like(self._ids)])
        self._losses = np.hstack([self._losses, np.full_like(self._losses, np.nan)])
        self._dominator_counts = np.hstack([counts, np.zeros_like(counts)])


def front(losses: dict[int, Losses]) -> list[int]:
    """Return the ids of the trials that no trial dominates, in order of their losses."""
    objective_count = len(next(iter(losses.values()), ()))
    front_ids: list[int] = []
    front_losses = np.empty((len(losses), objective_count))
    # In sorted order, no trial can dominate an earlier trial. So one pass is enough.
    for trial_id in sorted(losses, key=losses.__getitem__):
        point = losses[trial_id]
        earlier = front_losses[: len(front_ids)]
        is_dominating = (earlier <= point).all(1) & (earlier < point).any(1)
        if not is_dominating.any():
            front_losses[len(front_ids)] = point
            front_ids.append(trial_id)
    return front_ids
