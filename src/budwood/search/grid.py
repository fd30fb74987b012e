"""Grid search."""

from __future__ import annotations

import math
from typing import Any

from budwood.core.algorithms import Searcher, Suggestion
from budwood.core.view import RunView, TrialView
from budwood.search.random import draw
from budwood.space.tree import Parameter, Space

_FAILURES_BEFORE_JUMPING = 3


def _require_finite(parameter: Parameter) -> None:
    if parameter.distribution.size == math.inf:
        raise ValueError(
            f'searcher="grid" cannot list every value of {parameter.name}='
            f'{parameter.distribution!r}: use bw.grid([...]) or step=, or searcher="random"'
        )


class GridSearch(Searcher):
    """Tries every configuration of a finite space, in order. `searcher="grid"`."""

    def __init__(self, *, strict: bool = True) -> None:
        """Unless `strict`, an endless distribution given to `bw.suggest` is drawn from."""
        self._strict = strict

    def check(self, space: Space) -> None:
        for parameter in space.parameters:
            _require_finite(parameter)

    def suggest(self, run: RunView, count: int) -> list[Suggestion]:
        if self._keeps_failing(run):
            # A bad corner of the grid would otherwise look just like a broken program.
            return draw(run, "away from a stretch of the grid that fails")
        config = run.untried()
        return [] if config is None else [Suggestion(config, "next in the grid")]

    def choose(self, run: RunView, trial: TrialView, parameter: Parameter) -> Any:
        if not self._strict and parameter.distribution.size == math.inf:
            return super().choose(run, trial, parameter)
        _require_finite(parameter)
        return parameter.distribution.nth(0)  # The run moves on to the first untried one.

    def _keeps_failing(self, run: RunView) -> bool:
        if len(run.scoreless) < _FAILURES_BEFORE_JUMPING:
            return False
        recent = run.trials[-(len(run.running) + _FAILURES_BEFORE_JUMPING) :]
        return all(trial.status in ("failed", "running", "pending") for trial in recent)
