"""LightGBM: a few rounds of boosting are a step."""

from __future__ import annotations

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
    """Before LightGBM's own early stopping."""

    def __init__(self, every: int = 10) -> None:
        self._every = require_int("every", every, least=1)
        self._unfinished: Any = None

    def __call__(self, state: Any) -> None:
        done = state.iteration - state.begin_iteration + 1
        rounds = state.end_iteration - state.begin_iteration
        if done == 1:
            if not state.evaluation_result_list:
                raise ValueError("there is nothing to report: give LightGBM valid_sets or eval_set")
            expect_steps(-(-rounds // self._every))
            if session := calls.current():
                session.at_return.append(self._after_early_stopping)
        self._unfinished = state.model if done < rounds else None
        if done % self._every == 0 or done == rounds:
            _report(state.model, state.evaluation_result_list, done)

    def _after_early_stopping(self) -> None:
        """No callback hears of that, but the booster is then cut back to its best round."""
        model, self._unfinished = self._unfinished, None
        if scores := getattr(model, "best_score", None):
            rows = [(data, *pair) for data, own in scores.items() for pair in own.items()]
            _report(model, rows, model.best_iteration)


def _report(model: Any, rows: list[Any], rounds: int) -> None:
    metrics = {f"{row[0]}/{row[1]}": row[2] for row in rows} | {"rounds": rounds}
    calls.report(metrics, checkpoint=lambda: {"lightgbm": model.model_to_string()})
