"""What a model is told of a run: a bounded number of results, partial ones included."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from budwood.core.view import RunView, TrialView
from budwood.surrogates.warp import warp

_MOST_ROWS = 80
_BEST_SHARE = 2 / 3
"""Of the rows. The others are from trials drawn at random, to keep the bad regions in view."""


@dataclass(frozen=True)
class Evidence:
    """Each row says how good a trial was by some time, from 0 (the first step) to 1 (the end)."""

    trials: np.ndarray
    times: np.ndarray
    values: np.ndarray
    excesses: np.ndarray | None
    """If there are constraints: above 0 where they are broken."""


Row = tuple[int, float, tuple[float, ...]]


def gather(run: RunView, rng: np.random.Generator) -> Evidence:
    """There must be a trial with a score."""
    ranked = [trial for _, trial in run.ranking()[:]]
    leaders = [run.trials[trial] for trial in ranked[:_MOST_ROWS]]
    last = max(run.max_steps or 0, 2, *(trial.steps[-1] for trial in leaders))
    cut_short = [t.steps[-1] for t in leaders if t.status in ("paused", "stopped")]
    first = max(min(cut_short, default=last), 1)
    nothing = (math.inf,) * len(leaders[0].points[0])

    def rows_of(trial: TrialView) -> Iterator[Row]:
        """A trial that went further also shows how it stood where others were cut short."""
        if (at_score := trial.score_index) is None or trial.status == "failed":
            yield trial.id, 0 if cut_short else 1, nothing
            return
        steps, points = trial.steps[:], trial.points
        ends = {bisect_right(steps, step) for step in (first, steps[-1] // 2) if step >= first}
        for end in sorted(ends - {0} | {len(steps)}):
            is_final = end == len(steps) and trial.status == "completed"
            time = 1 if is_final else math.log(max(steps[end - 1], 1)) / math.log(last)
            yield trial.id, time, points[min(at_score, end - 1)]

    rows: list[Row] = []
    rest = iter(ranked)
    for trial in rest:
        rows += rows_of(run.trials[trial])
        if len(rows) >= _BEST_SHARE * _MOST_ROWS:
            break
    for trial in rng.permutation([*rest, *run.scoreless]).tolist():
        if len(rows) >= _MOST_ROWS:
            break
        rows += rows_of(run.trials[trial])
    trials, times, points = map(np.array, zip(*rows, strict=True))
    points[~np.isfinite(points).all(1)] = math.inf
    losses, excesses = np.hsplit(points, [len(run.directions)])
    values = warp(_blend(losses, np.asarray((excesses <= 0).all(1)), rng))
    return Evidence(
        trials, times.astype(float), values, _tame(excesses[:, 0]) if excesses.size else None
    )


def _tame(excesses: np.ndarray) -> np.ndarray:
    """Keeps the sign, and the distances near 0."""
    usual = np.median(abs(excesses[np.isfinite(excesses)])) or 1
    return np.asarray(np.arcsinh(np.clip(excesses / usual, -20, 20)))


def _blend(losses: np.ndarray, feasible: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """One loss from several, by weights that are new each time (ParEGO; Knowles, 2006)."""
    if losses.shape[1] == 1:
        return losses[:, 0]
    finite = np.isfinite(losses[:, 0])
    points = losses[finite & feasible if (finite & feasible).any() else finite]
    best, extremes = points.min(0), points[points.argmin(0)]
    spans = extremes.max(0) - best
    spans = np.where(spans > 0, spans, points.max(0) - best)
    weighed = (losses - best) / np.where(spans > 0, spans, 1) * rng.dirichlet(np.ones(len(spans)))
    return np.asarray(weighed.max(1) + 0.05 * weighed.sum(1))
