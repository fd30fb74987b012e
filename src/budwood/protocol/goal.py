"""What makes one trial better than another. These field names are the format on disk."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Literal

from budwood.protocol.records import Row, Scalar, Scores

INFEASIBLE = 1e100
"""Losses from here up stand for a broken constraint, and grow with the excess. So whatever ranks
trials puts the feasible ones first, and then those that are nearest to being so."""


class Objective(Row):
    metric: str
    direction: Literal["minimize", "maximize"]

    def __str__(self) -> str:
        return f"{self.direction}={self.metric!r}"

    def loss(self, value: float) -> float:
        return value if self.direction == "minimize" else -value


class Constraint(Row):
    metric: str
    relation: Literal["<=", ">=", "<", ">"]
    bound: float

    def __str__(self) -> str:
        return f"{self.metric} {self.relation} {self.bound:.15g}"

    def excess(self, value: float) -> float:
        """How far beyond the bound `value` is, as a share of that; 0 or less if it is within."""
        over = value - self.bound if "<" in self.relation else self.bound - value
        return over / (abs(self.bound) or 1) if over or "=" in self.relation else 1e-18


class Goal(Row):
    objectives: tuple[Objective, ...]
    score: Literal["best", "last"]
    constraints: tuple[Constraint, ...] = ()

    def __str__(self) -> str:
        parts = [*map(str, self.objectives), f"score={self.score!r}"]
        parts += [f"constraints={list(map(str, self.constraints))}"] * bool(self.constraints)
        return ", ".join(parts) if self.objectives else "no objective"

    @property
    def metrics(self) -> list[str]:
        """The names of what `Scores` holds."""
        return [o.metric for o in self.objectives] + [c.metric for c in self.constraints]

    @property
    def has_front(self) -> bool:
        return len(self.objectives) > 1

    @property
    def is_plain(self) -> bool:
        return len(self.objectives) == 1 and not self.constraints

    def scores(
        self, metrics: Mapping[str, Scalar], newest: Mapping[str, Scalar] | None = None
    ) -> Scores | None:
        """What a report scores, if it has any of the metrics. The `newest` values fill it up."""
        if self.is_plain:
            value = metrics.get(self.objectives[0].metric)
            return None if value is None else (float(value),)
        names = self.metrics
        values = [(newest or metrics).get(name) for name in names]
        if None in values or metrics.keys().isdisjoint(names):
            return None
        return tuple(float(value) for value in values if value is not None)

    def excess(self, scores: Scores) -> float:
        """That of the constraint which is broken furthest, or is nearest to it."""
        values = scores[len(self.objectives) :]
        return max(map(Constraint.excess, self.constraints, values), default=0)

    def loss(self, scores: Scores | None) -> float:
        """The first objective, turned so that lower is better. NaN and infinity are last."""
        if scores is None or not all(map(math.isfinite, scores)):
            return math.inf
        if self.constraints and (excess := self.excess(scores)) > 0:
            return INFEASIBLE * (1 + 1e20 * excess)
        return self.objectives[0].loss(scores[0])

    def losses(self, scores: Scores | None) -> tuple[float, ...]:
        """The same for each objective."""
        if (first := self.loss(scores)) >= INFEASIBLE or scores is None:
            return (first,) * len(self.objectives)
        return tuple(map(Objective.loss, self.objectives, scores))

    def point(self, scores: Scores) -> tuple[float, ...]:
        losses = tuple(map(Objective.loss, self.objectives, scores))
        return (*losses, self.excess(scores)) if self.constraints else losses

    def is_met(self, scores: Scores | None) -> bool:
        """Whether there are scores, and they break no constraint."""
        return scores is not None and self.excess(scores) <= 0
