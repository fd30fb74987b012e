"""The Pareto front of a growing set of trials, and which trials each newcomer pushes off it."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Set

import numpy as np

from budwood.core.ranking.pareto import Losses
from budwood.protocol.goal import Goal
from budwood.protocol.records import Scores


class _Staircase:
    """A front of two objectives. As the first loss rises along it, the second falls.

    So only a point's neighbours need a look, however long the front is.
    """

    def __init__(self) -> None:
        self._entries: list[tuple[Losses, int]] = []

    def dominates(self, point: Losses) -> bool:
        index = bisect_left(self._entries, (point, -1))
        if index == 0:
            return False
        neighbour, _ = self._entries[index - 1]
        return neighbour[1] <= point[1]

    def add(self, trial_id: int, point: Losses) -> list[int]:
        """Add a point that is not dominated. Returns the trials that it pushes off the front."""
        entries = self._entries
        start = end = bisect_left(entries, (point, math.inf))
        while end < len(entries) and entries[end][0][1] >= point[1]:
            end += 1
        pushed_off = [other_id for _, other_id in entries[start:end]]
        entries[start:end] = [(point, trial_id)]
        return pushed_off


class _Surface:
    """A front of more objectives. It has no such order, so numpy compares all its points."""

    def __init__(self, objectives: int) -> None:
        self._ids = np.empty(0, int)
        self._losses = np.empty((objectives, 0))

    def dominates(self, point: Losses) -> bool:
        column = np.array(point)[:, None]
        return bool(((self._losses <= column).all(0) & (self._losses < column).any(0)).any())

    def add(self, trial_id: int, point: Losses) -> list[int]:
        column = np.array(point)[:, None]
        is_dominated = (self._losses >= column).all(0) & (self._losses > column).any(0)
        pushed_off: list[int] = self._ids[is_dominated].tolist()
        self._ids = np.append(self._ids[~is_dominated], trial_id)
        self._losses = np.hstack([self._losses.compress(~is_dominated, axis=1), column])
        return pushed_off


class Front:
    """Knows which of the trials that it was given are dominated by none of the others."""

    def __init__(self, goal: Goal) -> None:
        self._goal = goal
        self._points: dict[int, Losses] = {}
        self._ids: set[int] = set()
        self._shape = self._empty_shape()
        self._is_outdated = False
        """A trial on the front was taken out, so those that it dominated may belong there now."""
        self._changed_ids: set[int] = set()

    def _empty_shape(self) -> _Staircase | _Surface:
        objectives = len(self._goal.objectives)
        return _Staircase() if objectives == 2 else _Surface(objectives)

    def set(self, trial_id: int, scores: Scores | None) -> None:
        """Add a trial or give it new scores. With None, take the trial out."""
        point = None if scores is None else self._goal.losses(scores)
        if point == self._points.get(trial_id):
            return
        self._points.pop(trial_id, None)
        if trial_id in self._ids:
            self._is_outdated = True
        if point is not None:
            self._points[trial_id] = point
            if not self._is_outdated:
                self._admit(trial_id, point)

    def _admit(self, trial_id: int, point: Losses) -> None:
        if not self._shape.dominates(point):
            pushed_off = self._shape.add(trial_id, point)
            self._ids.difference_update(pushed_off)
            self._ids.add(trial_id)
            self._changed_ids.update(pushed_off, [trial_id])

    def _build_if_outdated(self) -> None:
        """Only a trial that is reopened, or scores that turn out to be partial, lead to this."""
        if not self._is_outdated:
            return
        self._is_outdated = False
        self._changed_ids |= self._ids
        self._ids = set()
        self._shape = self._empty_shape()
        for trial_id in sorted(self._points, key=self._points.__getitem__):
            self._admit(trial_id, self._points[trial_id])

    @property
    def ids(self) -> Set[int]:
        self._build_if_outdated()
        return self._ids

    def take_changed_ids(self) -> Set[int]:
        """Returns the trials that may have joined or left the front since the last call."""
        self._build_if_outdated()
        changed_ids = self._changed_ids
        self._changed_ids = set()
        return changed_ids

    def is_dominated(self, trial_id: int, scores: Scores) -> bool:
        """Returns True if any trial dominates this trial, which need not have been added."""
        self._build_if_outdated()
        if trial_id in self._points:
            return trial_id not in self._ids
        return self._shape.dominates(self._goal.losses(scores))
