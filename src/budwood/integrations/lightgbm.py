"""Tuning LightGBM, where a few rounds of boosting are a step."""

from __future__ import annotations

import math
from typing import Any

from budwood.integrations._bridge import expect_steps
from budwood.trial import calls
from budwood.validate import require_int

__all__ = ["Report"]


class Report:
    """A callback that reports every `every` rounds, and after the last.

    Metrics are named like "valid_0/l2". The best trial's model is
    `lightgbm.Booster(model_str=run.best.checkpoint.load()["lightgbm"])`.
    """

    order = 25
    """LightGBM calls its callbacks by this number, which puts this one before early stopping."""

    def __init__(self, every: int = 10) -> None:
        self._every = require_int("every", every, least=1)
        self._unfinished_model: Any = None
        """The booster, for as long as it has not reached its last round."""

    def __call__(self, state: Any) -> None:
        rounds_done = state.iteration - state.begin_iteration + 1
        rounds_planned = state.end_iteration - state.begin_iteration
        if rounds_done == 1:
            self._start(state, rounds_planned)
        is_last = rounds_done == rounds_planned
        self._unfinished_model = None if is_last else state.model
        if is_last or rounds_done % self._every == 0:
            scores = {
                f"{data_name}/{metric}": value
                for data_name, metric, value, *_ in state.evaluation_result_list
            }
            _report(state.model, scores, rounds_done)

    def _start(self, state: Any, rounds_planned: int) -> None:
        if not state.evaluation_result_list:
            raise ValueError("there is nothing to report: give LightGBM valid_sets or eval_set")
        expect_steps(math.ceil(rounds_planned / self._every))
        if (session := calls.current()) is not None:
            session.at_return.append(self._report_after_early_stopping)

    def _report_after_early_stopping(self) -> None:
        """Report the best round, if LightGBM has stopped early and cut the booster back to it.

        LightGBM tells no callback that it has stopped, so this runs when the function returns.
        """
        model = self._unfinished_model
        self._unfinished_model = None
        best_scores = getattr(model, "best_score", None)
        if best_scores:
            scores = {
                f"{data_name}/{metric}": value
                for data_name, metrics in best_scores.items()
                for metric, value in metrics.items()
            }
            _report(model, scores, model.best_iteration)


def _report(model: Any, scores: dict[str, Any], rounds: int) -> None:
    metrics = scores | {"rounds": rounds}
    calls.report(metrics, checkpoint=lambda: {"lightgbm": model.model_to_string()})
