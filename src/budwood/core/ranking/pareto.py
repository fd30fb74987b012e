"""Trials in order of merit, when there are several objectives."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from budwood.protocol.goal import Goal
from budwood.protocol.records import Scores

Losses = tuple[float, ...]


class _Entries(Sequence[tuple[float, int]]):
    """Pairs are made on demand: thousands for each decision would set off garbage collections."""

    def __init__(self, counts: list[int], ids: list[int]) -> None:
        self._counts, self._ids = counts, ids

    def __len__(self) -> int:
        return len(self._ids)

    def __getitem__(self, index: Any) -> Any:
        pair = self._counts[index], self._ids[index]
        return list(zip(*pair, strict=True)) if isinstance(index, slice) else pair


class ParetoRanking:
    """Ranks a trial by how many others dominate it, so that scales and weights play no part.

    One trial dominates another if it is no worse in any objective, and better in one.
    """

    def __init__(self, goal: Goal, scores: Iterable[tuple[int, Scores]] = ()) -> None:
        self._goal, self._points = goal, np.full((len(goal.objectives), 64), np.nan)
        """A column for each trial, by id. NaN compares as false, so it stands for no entry."""
        self._counts = np.zeros(64, int)
        self._entries: _Entries | None = None
        for trial, own in scores:
            self.set(trial, own)

    def _compare(self, losses: Losses | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Which trials dominate these losses, and which of them they dominate."""
        point = np.array(losses)[:, None]
        no_worse, no_better = (self._points <= point).all(0), (self._points >= point).all(0)
        return np.asarray(no_worse & ~no_better), np.asarray(no_better & ~no_worse)

    def set(self, trial: int, scores: Scores | None) -> None:
        """Move a trial, or with None take it out."""
        while trial >= len(self._counts):
            self._points = np.hstack([self._points, np.full_like(self._points, np.nan)])
            self._counts = np.hstack([self._counts, np.zeros_like(self._counts)])
        if self._has(trial):
            self._counts -= self._compare(self._points[:, trial])[1]
        self._points[:, trial], self._entries = np.nan, None
        if scores is not None:
            better, worse = self._compare(losses := self._goal.losses(scores))
            self._counts += worse
            self._points[:, trial], self._counts[trial] = losses, better.sum()

    def _has(self, trial: int) -> bool:
        return trial < len(self._counts) and not math.isnan(self._points[0, trial])

    def __len__(self) -> int:
        return int(self._present.sum())

    @property
    def _present(self) -> np.ndarray:
        return np.asarray(~np.isnan(self._points[0]))

    @property
    def entries(self) -> Sequence[tuple[float, int]]:
        """Pairs of that count and a trial's id, best first."""
        if self._entries is None:
            ids = np.flatnonzero(self._present)
            ids = ids[np.lexsort((self._points[0, ids], self._counts[ids]))]
            self._entries = _Entries(self._counts[ids].tolist(), ids.tolist())
        return self._entries

    def place(self, trial: int) -> int:
        """How many trials are strictly better."""
        if not self._has(trial):
            return len(self)
        return int((self._present & (self._counts < self._counts[trial])).sum())

    def is_dominated(self, trial: int, scores: Scores) -> bool:
        """The trial need not be in the ranking."""
        if self._has(trial):
            return bool(self._counts[trial])
        return bool(self._compare(self._goal.losses(scores))[0].any())


def front(losses: dict[int, Losses]) -> list[int]:
    """The trials that no other dominates, in order of their losses."""
    kept: list[int] = []
    points = np.empty((len(losses), len(next(iter(losses.values()), ()))))
    for trial in sorted(losses, key=losses.__getitem__):  # None can dominate an earlier one.
        earlier, point = points[: len(kept)], losses[trial]
        if not ((earlier <= point).all(1) & (earlier < point).any(1)).any():
            points[len(kept)] = point
            kept.append(trial)
    return kept
