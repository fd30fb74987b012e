"""Grid search."""

from __future__ import annotations

import math
from typing import Any

from budwood.core.algorithms import Searcher, Suggestion
from budwood.core.view import RunView, TrialView
from budwood.search.random import suggest_at_random
from budwood.space.nodes import Parameter
from budwood.space.tree import Space

_FAILURES_BEFORE_JUMPING = 3


class GridSearch(Searcher):
    """Tries every configuration of a finite space, in order. `searcher="grid"`.

    Args:
        strict: Whether it is an error to give `bw.suggest` a distribution with endlessly many
            values. With False, the value is drawn at random.
    """

    def __init__(self, *, strict: bool = True) -> None:
        self._strict = strict

    def check(self, space: Space) -> None:
        for parameter in space.parameters:
            _require_finite(parameter)

    def suggest(self, run: RunView, count: int) -> list[Suggestion]:
        if _keeps_failing(run):
            # A bad corner of the grid would otherwise look just like a broken program.
            return suggest_at_random(run, "away from a stretch of the grid that fails")
        config = run.untried()
        if config is None:
            return []
        return [Suggestion(config, "next in the grid")]

    def choose(self, run: RunView, trial: TrialView, parameter: Parameter) -> Any:
        if not self._strict and parameter.distribution.size == math.inf:
            return super().choose(run, trial, parameter)
        _require_finite(parameter)
        # If the first value has been tried, the core moves on to the first untried value.
        return parameter.distribution.nth(0)


def _require_finite(parameter: Parameter) -> None:
    if parameter.distribution.size == math.inf:
        raise ValueError(
            f'searcher="grid" cannot list every value of {parameter.name}='
            f"{parameter.distribution!r}: list its values, as with bw.grid([...]), give it a "
            'step, or use searcher="random"'
        )


def _keeps_failing(run: RunView) -> bool:
    """Return whether the newest trials have all failed, apart from those that are still running."""
    if len(run.scoreless) < _FAILURES_BEFORE_JUMPING:
        return False
    newest = run.trials[-(len(run.running) + _FAILURES_BEFORE_JUMPING) :]
    return all(trial.status in ("failed", "running", "pending") for trial in newest)
