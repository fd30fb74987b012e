"""Tuning LightGBM, where a few rounds of boosting are a step."""

from __future__ import annotations

import re
from typing import Any

from budwood.errors import warn_if_old
from budwood.integrations._boosting import ROUNDING, Training, current_trainings
from budwood.validate import require_int

__all__ = ["Report"]

_NAMES_OF_BOOSTING = ("boosting", "boosting_type", "boost")
_LEAF_VALUES = re.compile(r"leaf_value=([^\n\\]*)")
"""A line ends with a backslash and an n in the JSON that holds the models of `cv`."""


class Report:
    """A callback for LightGBM that reports the validation scores, and keeps the best model.

    Metrics have names such as `valid_0/l2`. The best trial's model is
    `lightgbm.Booster(model_str=run.best.checkpoint.load()["lightgbm"])`.

    Args:
        every: The number of rounds in one step. The last round is always reported.
    """

    order = 25
    """LightGBM calls its callbacks by this number, which puts this one before early stopping."""

    def __init__(self, every: int = 10) -> None:
        warn_if_old("lightgbm", "budwood.integrations.lightgbm")
        self._every = require_int("every", every, least=1)

    def __call__(self, state: Any) -> None:
        trainings = current_trainings()
        if trainings is None:
            return
        if state.iteration == state.begin_iteration:
            trainings.begin(_Training(self._every, state))
        training = trainings.open
        assert isinstance(training, _Training)
        training.add_round(state.evaluation_result_list)
        trainings.after_round(training)


class _Training(Training):
    """The model is a `Booster`, or under `cv` a `CVBooster` with one for each fold."""

    library = "LightGBM"
    validation_argument = "valid_sets or eval_set"
    model_argument = "init_model"

    def __init__(self, every: int, state: Any) -> None:
        """`state` is what LightGBM gives its callbacks after the first round."""
        super().__init__(every, state.end_iteration - state.begin_iteration, state.begin_iteration)
        self._model = state.model
        # A CVBooster answers to any name with a function, so only its own attributes tell.
        self._boosters = vars(state.model).get("boosters", [state.model])
        self._results: list[Any] = []
        is_dart = any(str(state.params.get(name)).lower() == "dart" for name in _NAMES_OF_BOOSTING)
        # Under `cv`, LightGBM does not count the rounds of an `init_model`.
        is_counted = self._boosters[0].current_iteration() == self.earlier_rounds + 1
        self._only_adds_trees = is_counted and not is_dart

    def add_round(self, results: Any) -> None:
        self._results.append(results)
        self.rounds_done += 1

    def scores(self, rounds: int) -> dict[str, float]:
        if rounds > self.rounds_done:  # An earlier callback has ended the training in this round.
            return {
                f"{data_name}/{metric}": float(value)
                for data_name, metrics in self._model.best_score.items()
                for metric, value in metrics.items()
            }
        return {
            f"{data_name}/{metric}": float(value)
            for data_name, metric, value, *_ in self._results[rounds - 1]
        }

    def closing_round(self) -> int | None:
        best_round = int(self._model.best_iteration) - self.earlier_rounds
        if best_round <= 0:
            return None
        if "best_score" in vars(self._model):
            return best_round
        return min(best_round, self.rounds_done)

    def export(self, rounds: int) -> Any:
        if rounds == self.rounds_done or not self._only_adds_trees:
            return self._model.model_to_string()
        return self._model.model_to_string(num_iteration=self.earlier_rounds + rounds)

    def keeps(self, rounds: int) -> bool:
        """Early stopping cuts the model back, and a round that finds no split adds no tree."""
        iterations = self.earlier_rounds + rounds
        if not self._only_adds_trees or 0 < self._model.best_iteration < iterations:
            return False
        return all(booster.current_iteration() >= iterations for booster in self._boosters)

    def is_same_model(self, exported: Any, other: Any) -> bool:
        """Only the leaves count, as the text also holds settings such as the number of threads."""
        import numpy

        leaves, other_leaves = (
            numpy.array(" ".join(_LEAF_VALUES.findall(text)).split(), dtype=float)
            for text in (exported, other)
        )
        if leaves.shape != other_leaves.shape:
            return False
        tolerance = ROUNDING * numpy.abs(leaves).max(initial=0)
        return bool(numpy.allclose(leaves, other_leaves, rtol=0, atol=tolerance, equal_nan=True))
