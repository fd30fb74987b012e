"""What a model is told of a run: a bounded number of results, partial ones included."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from budwood.core.goal import INFEASIBLE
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


def gather(run: RunView, rng: np.random.Generator) -> Evidence:
    ranked = [trial for _, trial in run.ranking()[:]]
    leaders = [run.trials[trial] for trial in ranked[:_MOST_ROWS]]
    last = max(run.max_steps or 2, *(trial.steps[-1] for trial in leaders))
    cut_short = [t.steps[-1] for t in leaders if t.status in ("paused", "stopped")]
    first = max(min(cut_short, default=last), 1)
    nothing = (math.inf,) * len(run.directions)

    def rows_of(trial: TrialView) -> Iterator[tuple[int, float, tuple[float, ...]]]:
        """A trial that went further also shows how it stood where others were cut short."""
        if trial.score is None or trial.status == "failed":
            yield trial.id, 0 if cut_short else 1, nothing
            return
        steps, losses = trial.steps, trial.losses
        ends = {bisect_right(steps, step) for step in (first, steps[-1] // 2) if step >= first}
        for end in sorted(ends - {0} | {len(steps)}):
            is_now = end == len(steps)
            index = end - 1 if trial.loss == losses[-1] else min(trial.best_index, end - 1)
            time = math.log(max(steps[end - 1], 1)) / math.log(last)
            yield (
                trial.id,
                1 if is_now and trial.status == "completed" else time,
                trial.all_losses[index],
            )

    rows: list[tuple[int, float, tuple[float, ...]]] = []
    rest = iter(ranked)
    for trial in rest:
        rows += rows_of(run.trials[trial])
        if len(rows) >= _BEST_SHARE * _MOST_ROWS:
            break
    for trial in rng.permutation([*rest, *run.scoreless]).tolist():
        if len(rows) >= _MOST_ROWS:
            break
        rows += rows_of(run.trials[trial])
    trials, times, losses = map(np.array, zip(*rows, strict=True))
    return Evidence(trials, times.astype(float), warp(_blend(losses, rng)))


def _blend(losses: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """One loss from several, by weights that are new each time (ParEGO; Knowles, 2006)."""
    feasible = losses[:, 0] < INFEASIBLE
    if losses.shape[1] == 1 or not feasible.any():
        return losses[:, 0]
    points = losses[feasible]
    best, extremes = points.min(0), points[points.argmin(0)]
    spans = extremes.max(0) - best
    spans = np.where(spans > 0, spans, points.max(0) - best + 1e-300)
    weighed = (points - best) / spans * rng.dirichlet(np.ones(len(spans)))
    blended = losses[:, 0].copy()
    blended[feasible] = weighed.max(1) + 0.05 * weighed.sum(1)
    return blended
