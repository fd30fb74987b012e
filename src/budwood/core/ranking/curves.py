"""A trial's scores over its steps, and trials in order of merit."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterable
from typing import TYPE_CHECKING

from budwood.protocol.goal import Goal
from budwood.protocol.records import Scalar, Scores

if TYPE_CHECKING:
    from budwood.core.ranking.pareto import ParetoRanking


class Curve:
    """The steps at which one trial reported the objective."""

    __slots__ = ("best", "losses", "parts", "scores", "steps")

    def __init__(self) -> None:
        self.steps: list[int] = []
        self.scores: list[Scores] = []
        self.losses: list[float] = []
        self.best = 0
        """The index of the first lowest loss."""
        self.parts: dict[str, list[tuple[int, Scalar]]] | None = None
        """If a score takes several metrics: the steps that reported each, with the values."""

    def assemble(self, goal: Goal, step: int, metrics: dict[str, Scalar]) -> Scores | None:
        """A step is scored if it has the first objective. Earlier steps may give the rest."""
        parts = self.parts = self.parts or {name: [] for name in goal.metrics}
        for name, values in parts.items():
            if metrics.get(name) is not None:
                values.append((step, metrics[name]))
        if not all(parts.values()):
            return None
        # What a function returns after its last report may count as one more step.
        age = step - parts[goal.objectives[0].metric][-1][0]
        newest = {name: values[-1][1] for name, values in parts.items()}
        return goal.scores(metrics, newest) if age <= (not self.steps) else None

    def roll_back(self, from_step: int) -> None:
        self.cut(from_step)
        for values in (self.parts or {}).values():
            values[:] = [(step, value) for step, value in values if step < from_step]

    def put(self, step: int, scores: Scores, loss: float) -> None:
        """Add a step, or replace the last one."""
        if self.steps and self.steps[-1] >= step:
            self.cut(step)
        self.steps.append(step)
        self.scores.append(scores)
        self.losses.append(loss)
        if loss < self.losses[self.best]:
            self.best = len(self.steps) - 1

    def cut(self, from_step: int) -> None:
        keep = bisect_left(self.steps, from_step)
        del self.steps[keep:], self.scores[keep:], self.losses[keep:]
        if self.best >= keep:
            self.best = self.losses.index(min(self.losses)) if keep else 0

    def scores_at(self, step: int) -> Scores | None:
        """The first at or after `step`: not every step need report the objective."""
        index = bisect_left(self.steps, step)
        return self.scores[index] if index < len(self.steps) else None


class Ranking:
    """Trials by their loss. `entries` are pairs of that and a trial's id, best first."""

    def __init__(self, goal: Goal, scores: Iterable[tuple[int, Scores]] = ()) -> None:
        self._goal = goal
        self.losses = {trial: goal.loss(own) for trial, own in scores}
        self.entries = sorted((loss, trial) for trial, loss in self.losses.items())

    def __len__(self) -> int:
        return len(self.entries)

    def set(self, trial: int, scores: Scores | None) -> None:
        """Move a trial, or with None take it out."""
        old, loss = self.losses.get(trial), None if scores is None else self._goal.loss(scores)
        if old == loss:
            return
        if old is not None:
            del self.entries[bisect_left(self.entries, (old, trial))], self.losses[trial]
        if loss is not None:
            self.losses[trial] = loss
            insort(self.entries, (loss, trial))

    def place(self, trial: int) -> int:
        """How many trials are strictly better."""
        return bisect_left(self.entries, (self.losses.get(trial, math.inf), -1))


def pareto_ranking(goal: Goal, scores: Iterable[tuple[int, Scores]] = ()) -> ParetoRanking:
    from budwood.core.ranking.pareto import ParetoRanking  # numpy is slow to import.

    return ParetoRanking(goal, scores)


class StepRankings:
    """Rankings by the scores at one step, each built when first asked for and then kept current."""

    def __init__(self, goal: Goal, curves: list[Curve]) -> None:
        self._goal, self._curves = goal, curves
        self._steps: list[int] = []
        self._rankings: dict[int, Ranking | ParetoRanking] = {}

    def at(self, step: int) -> Ranking | ParetoRanking:
        if step not in self._rankings:
            found = enumerate(curve.scores_at(step) for curve in self._curves)
            scores = ((trial, own) for trial, own in found if own)
            kind = pareto_ranking if self._goal.has_front else Ranking
            self._rankings[step] = kind(self._goal, scores)
            insort(self._steps, step)
        return self._rankings[step]

    def refresh(self, trial: int, after: float = -1, upto: float = math.inf) -> None:
        """The trial's curve has changed between these steps."""
        steps = self._steps
        index = bisect_right(steps, after)
        while index < len(steps) and steps[index] <= upto:
            self._rankings[steps[index]].set(trial, self._curves[trial].scores_at(steps[index]))
            index += 1
