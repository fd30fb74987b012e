"""The ranking of trials by several objectives.

One trial *dominates* another if it is no worse in any objective, and better in at least one. The
trials that no trial dominates are the Pareto *front*.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from budwood.protocol.goal import Goal
from budwood.protocol.records import Scores

Losses = tuple[float, ...]
"""A loss for each objective."""

_INITIAL_CAPACITY = 64


class _Dominance(NamedTuple):
    """How each trial compares with one point, as masks over the trials' ids."""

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

    It has the interface of `Ranking`, with that count in place of the loss.
    """

    def __init__(self, goal: Goal, scores: Iterable[tuple[int, Scores]] = ()) -> None:
        self._goal = goal
        self._losses = np.full((len(goal.objectives), _INITIAL_CAPACITY), np.nan)
        """A column for each trial, by id. A trial that is not in the ranking has NaN, for which
        every comparison is false."""
        self._dominator_counts = np.zeros(_INITIAL_CAPACITY, int)
        self._cached_entries: _Entries | None = None
        for trial_id, trial_scores in scores:
            self.set(trial_id, trial_scores)

    def __len__(self) -> int:
        return int(np.count_nonzero(self._is_ranked()))

    @property
    def entries(self) -> Sequence[tuple[float, int]]:
        """Pairs of a trial's count and its id, best first. The first objective breaks ties."""
        if self._cached_entries is None:
            counts = self._dominator_counts
            ids = np.flatnonzero(self._is_ranked())
            ids = ids[np.lexsort((self._losses[0, ids], counts[ids]))]
            self._cached_entries = _Entries(counts[ids].tolist(), ids.tolist())
        return self._cached_entries

    def set(self, trial_id: int, scores: Scores | None) -> None:
        """Add a trial or move it to the place of its new scores. With None, take the trial out."""
        while trial_id >= len(self._dominator_counts):
            self._double_capacity()
        self._cached_entries = None
        # Adding or subtracting a mask changes the count of each trial in the mask by one.
        if self._contains(trial_id):
            self._dominator_counts -= self._compare(self._losses[:, trial_id]).dominated
            self._losses[:, trial_id] = np.nan
        if scores is not None:
            losses = self._goal.losses(scores)
            dominance = self._compare(losses)
            self._dominator_counts += dominance.dominated
            self._dominator_counts[trial_id] = np.count_nonzero(dominance.dominating)
            self._losses[:, trial_id] = losses

    def place(self, trial_id: int) -> int:
        """Return how many trials rank strictly better than this trial."""
        if not self._contains(trial_id):
            return len(self)
        counts = self._dominator_counts
        return int(np.count_nonzero(self._is_ranked() & (counts < counts[trial_id])))

    def is_dominated(self, trial_id: int, scores: Scores) -> bool:
        """Return whether any trial dominates this trial, which need not be in the ranking."""
        if self._contains(trial_id):
            return bool(self._dominator_counts[trial_id])
        return bool(self._compare(self._goal.losses(scores)).dominating.any())

    def _compare(self, losses: Losses | np.ndarray) -> _Dominance:
        point = np.array(losses)[:, None]
        is_no_worse = (self._losses <= point).all(0)
        is_no_better = (self._losses >= point).all(0)
        return _Dominance(
            dominating=np.asarray(is_no_worse & ~is_no_better),
            dominated=np.asarray(is_no_better & ~is_no_worse),
        )

    def _contains(self, trial_id: int) -> bool:
        return trial_id < len(self._dominator_counts) and not math.isnan(self._losses[0, trial_id])

    def _is_ranked(self) -> np.ndarray:
        """Return a mask of the ids that are in the ranking."""
        return np.asarray(~np.isnan(self._losses[0]))

    def _double_capacity(self) -> None:
        counts = self._dominator_counts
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
