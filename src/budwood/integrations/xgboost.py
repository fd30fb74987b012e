"""Tuning XGBoost, where a few rounds of boosting are a step."""

from __future__ import annotations

import json
from functools import cached_property
from typing import Any

from budwood.errors import needs
from budwood.integrations._boosting import Training, current_trainings
from budwood.trial.frames import variable_of_a_caller
from budwood.validate import require_int

with needs("xgboost", "budwood.integrations.xgboost"):
    from xgboost.callback import TrainingCallback

__all__ = ["Report"]

_NOTES_OF_EARLY_STOPPING = ("best_iteration", "best_score")


class Report(TrainingCallback):  # type: ignore[misc]
    """A callback for XGBoost that reports the validation scores, and keeps the best model.

    Metrics have names such as `validation_0/rmse`. The best trial's model is
    `xgboost.Booster(model_file=run.best.checkpoint.load()["xgboost"])`.

    Args:
        every: The number of rounds in one step. The last round is always reported.
    """

    def __init__(self, every: int = 10) -> None:
        super().__init__()
        self._every = require_int("every", every, least=1)

    def before_iteration(self, model: Any, epoch: int, evals_log: Any) -> bool:
        if epoch == 0 and (trainings := current_trainings()) is not None:
            # XGBoost gives its callbacks no other way to know how long it will train.
            rounds_planned = variable_of_a_caller("xgboost.training", "num_boost_round")
            trainings.begin(_Training(self._every, rounds_planned, model, evals_log))
        return False

    def after_iteration(self, model: Any, epoch: int, evals_log: Any) -> bool:
        trainings = current_trainings()
        if trainings is not None and (training := trainings.open) is not None:
            training.rounds_done = epoch + 1
            trainings.after_round(training)
        return False

    def after_training(self, model: Any) -> Any:
        trainings = current_trainings()
        if trainings is not None and isinstance(training := trainings.open, _Training):
            training.note_last_round()
            trainings.end()
            training.is_with_the_user = True
        return model


class _Training(Training):
    """The model is a `Booster`, or under `cv` a pack with one for each fold."""

    library = "XGBoost"
    validation_argument = "evals or eval_set"
    model_argument = "xgb_model"

    def __init__(self, every: int, rounds_planned: Any, model: Any, log: Any) -> None:
        """`log` is XGBoost's history of the metrics, to which it adds after each round."""
        planned = None if rounds_planned is None else int(rounds_planned)
        super().__init__(every, planned, model.num_boosted_rounds())
        self._is_cv = hasattr(model, "cvfolds")
        self._boosters = [fold.bst for fold in model.cvfolds] if self._is_cv else [model]
        self._log = log
        self._has_ended = False
        self.is_with_the_user = False
        """XGBoost has returned the model, so a score that the function returns is of that model."""

    def note_last_round(self) -> None:
        """A callback that ends the training hides that round from the callbacks after it."""
        self._has_ended = True
        lengths = (len(values) for metrics in self._log.values() for values in metrics.values())
        self.rounds_done = max(lengths, default=0)

    @cached_property
    def _only_adds_trees(self) -> bool:
        """DART weighs its earlier trees anew, and a linear model has none. Ask after a round."""
        booster = self._boosters[0]
        config = json.loads(booster.save_config())["learner"]["gradient_booster"]
        has_grown = booster.num_boosted_rounds() == self.earlier_rounds + self.rounds_done
        return bool(config["name"] == "gbtree" and not _drops_trees(config) and has_grown)

    def scores(self, rounds: int) -> dict[str, float]:
        """Under `cv`, the log holds pairs of the folds' mean and their standard deviation."""
        scores = {}
        for data_name, metrics in self._log.items():
            for metric, values in metrics.items():
                value = values[rounds - 1]
                scores[f"{data_name}/{metric}"] = float(value[0] if self._is_cv else value)
        return scores

    def closing_round(self) -> int | None:
        if not self._has_ended:
            return None
        best_iteration = self._boosters[0].attr("best_iteration")
        has_stopped_early = best_iteration is not None and self.rounds_done != self.rounds_planned
        if has_stopped_early and self._only_adds_trees:
            best_round = int(best_iteration) + 1 - self.earlier_rounds
            if best_round > 0:  # Otherwise the note came with the model that the user gave.
                return best_round
        return self.rounds_done if self.rounds_done > self.rounds_reported else None

    def export(self, rounds: int) -> Any:
        models = [self._export_booster(booster, rounds) for booster in self._boosters]
        return models if self._is_cv else models[0]

    def _export_booster(self, booster: Any, rounds: int) -> Any:
        """A step's model lacks the notes, by which an estimator would leave its last trees out."""
        if self.is_with_the_user and rounds == self.rounds_done:
            return booster.save_raw("ubj")
        if self._only_adds_trees:
            return _export_first_rounds(booster, self.earlier_rounds + rounds)
        notes = {name: booster.attr(name) for name in _NOTES_OF_EARLY_STOPPING}
        booster.set_attr(**dict.fromkeys(notes))
        try:
            return booster.save_raw("ubj")
        finally:
            booster.set_attr(**notes)

    def keeps(self, rounds: int) -> bool:
        return self._only_adds_trees

    def is_same_model(self, exported: Any, other: Any) -> bool:
        return bool(exported == other)


def _drops_trees(config: dict[str, Any]) -> bool:
    """Newer versions of XGBoost call DART "gbtree" too, and only its parameters tell."""
    dart = config.get("dart_train_param", {})
    return any(float(dart.get(name, 0)) for name in ("rate_drop", "one_drop"))


def _export_first_rounds(booster: Any, rounds: int) -> Any:
    """A slice of a booster has no notes of early stopping, and no names of categories either.

    Without those names, a model would misread a data frame whose categories have another order.
    """
    first_rounds = booster[:rounds]
    if "c" not in (booster.feature_types or ()):
        return first_rounds.save_raw("ubj")
    whole, cut = (json.loads(each.save_raw("json")) for each in (booster, first_rounds))
    whole_trees, cut_trees = (each["learner"]["gradient_booster"]["model"] for each in (whole, cut))
    if "cats" in whole_trees:  # Older versions of XGBoost keep no names.
        cut_trees["cats"] = whole_trees["cats"]
    return bytearray(json.dumps(cut, ensure_ascii=False).encode())
