"""Trainings of boosted trees as people write them, each of which takes further callbacks.

Each returns an `Outcome`, so that a trial can be compared with a call that has no Budwood in it.
All of them sample rows and columns.
"""

from typing import Any, NamedTuple

import lightgbm
import numpy as np
import pandas
import xgboost

_random = np.random.default_rng(0)
X = _random.random((240, 6))
Y = X[:, :3].sum(1) + 0.3 * _random.normal(size=len(X))
CLASSES = np.digitize(Y, [1.2, 1.8])
TRAIN = slice(160)
VALID = slice(160, None)
ROUNDS = 12

LIGHTGBM = {
    "bagging_fraction": 0.7,
    "bagging_freq": 2,
    "feature_fraction": 0.7,
    "feature_fraction_bynode": 0.8,
    "min_child_samples": 5,
    "num_leaves": 6,
    "num_threads": 1,
    "verbose": -1,
}
XGBOOST = {
    "subsample": 0.7,
    "colsample_bytree": 0.7,
    "colsample_bynode": 0.8,
    "max_depth": 3,
    "nthread": 1,
}
_XGBOOST_ESTIMATOR = {"subsample": 0.7, "colsample_bytree": 0.7, "max_depth": 3, "n_jobs": 1}


class Outcome(NamedTuple):
    """The score after each round, and all else that the training has given to its caller."""

    curve: list[float]
    model: Any
    best_iteration: int | None = None


def _noisy_gradients(predictions, data):
    """An objective with random state of its own."""
    noise = np.random.normal(0, 0.1, len(predictions))
    return predictions - data.get_label() + noise, np.ones(len(predictions))


def _frame():
    frame = pandas.DataFrame(X, columns=list("abcdef"))
    return frame.assign(kind=pandas.Categorical(np.where(X[:, 0] > 0.5, "höher", "low")))


def lightgbm_train(callbacks, rounds=ROUNDS, options=None, **params):
    log = {}
    booster = lightgbm.train(
        LIGHTGBM | params,
        lightgbm.Dataset(X[TRAIN], Y[TRAIN]),
        rounds,
        [lightgbm.Dataset(X[VALID], Y[VALID])],
        ["valid"],
        callbacks=[*callbacks, lightgbm.record_evaluation(log)],
        **options or {},
    )
    return Outcome(log["valid"]["l2"], booster.model_to_string(), booster.best_iteration)


def lightgbm_cv(callbacks, rounds=ROUNDS, **params):
    data = lightgbm.Dataset(X, Y)
    options = {"nfold": 2, "stratified": False, "return_cvbooster": True}
    result = lightgbm.cv(LIGHTGBM | params, data, rounds, callbacks=callbacks, **options)
    folds = result["cvbooster"]
    return Outcome(result["valid l2-mean"], folds.model_to_string(), folds.best_iteration)


def lightgbm_own_objective(callbacks):
    np.random.seed(1)
    schedule = lightgbm.reset_parameter(learning_rate=lambda index: 0.3 * 0.9**index)
    return lightgbm_train([*callbacks, schedule], objective=_noisy_gradients, metric="l2")


def lightgbm_from_a_model(callbacks):
    start = lightgbm.Booster(model_str=lightgbm_train([], rounds=3).model)
    return lightgbm_train(callbacks, options={"init_model": start})


def lightgbm_classifier(callbacks):
    model = lightgbm.LGBMClassifier(n_estimators=ROUNDS, **LIGHTGBM, extra_trees=True)
    frame = _frame()
    validation = [(frame[VALID], CLASSES[VALID])]
    model.fit(frame[TRAIN], CLASSES[TRAIN], eval_set=validation, callbacks=callbacks)
    curve = model.evals_result_["valid_0"]["multi_logloss"]
    return Outcome(curve, model.booster_.model_to_string())


def lightgbm_ranker(callbacks):
    model = lightgbm.LGBMRanker(n_estimators=ROUNDS, objective="rank_xendcg", **LIGHTGBM)
    validation = {"eval_set": [(X[VALID], CLASSES[VALID])], "eval_group": [[20] * 4]}
    model.fit(X[TRAIN], CLASSES[TRAIN], group=[20] * 8, callbacks=callbacks, **validation)
    return Outcome(model.evals_result_["valid_0"]["ndcg@5"], model.booster_.model_to_string())


def xgboost_train(callbacks, rounds=ROUNDS, options=None, params=XGBOOST, **more_params):
    log = {}
    booster = xgboost.train(
        params | more_params,
        xgboost.DMatrix(X[TRAIN], Y[TRAIN], nthread=1),
        rounds,
        evals=[(xgboost.DMatrix(X[VALID], Y[VALID], nthread=1), "valid")],
        evals_result=log,
        verbose_eval=False,
        callbacks=callbacks,
        **options or {},
    )
    return Outcome(log["valid"]["rmse"], booster.save_raw(), booster.attr("best_iteration"))


def xgboost_cv(callbacks, rounds=ROUNDS, **options):
    data = xgboost.DMatrix(X, Y, nthread=1)
    table = xgboost.cv(XGBOOST, data, rounds, nfold=2, callbacks=callbacks, **options)
    return Outcome(list(table["test-rmse-mean"]), table.to_dict())


def xgboost_own_objective(callbacks):
    np.random.seed(1)
    schedule = xgboost.callback.LearningRateScheduler(lambda index: 0.3 * 0.9**index)
    options = {"obj": _noisy_gradients, "custom_metric": lambda values, _: ("top", values.max())}
    return xgboost_train([*callbacks, schedule], options=options)


def xgboost_from_a_model(callbacks):
    return xgboost_train(callbacks, options={"xgb_model": xgboost_train([], rounds=3).model})


def xgboost_classifier(callbacks):
    model = xgboost.XGBClassifier(
        n_estimators=ROUNDS, enable_categorical=True, callbacks=callbacks, **_XGBOOST_ESTIMATOR
    )
    frame = _frame()
    validation = [(frame[VALID], CLASSES[VALID])]
    model.fit(frame[TRAIN], CLASSES[TRAIN], eval_set=validation, verbose=False)
    curve = model.evals_result()["validation_0"]["mlogloss"]
    return Outcome(curve, model.get_booster().save_raw())


def xgboost_ranker(callbacks):
    model = xgboost.XGBRanker(
        n_estimators=ROUNDS,
        lambdarank_pair_method="mean",
        callbacks=callbacks,
        **_XGBOOST_ESTIMATOR,
    )
    model.set_params(eval_metric="ndcg@5")
    validation = {"eval_set": [(X[VALID], CLASSES[VALID])], "eval_group": [[20] * 4]}
    model.fit(X[TRAIN], CLASSES[TRAIN], group=[20] * 8, verbose=False, **validation)
    return Outcome(model.evals_result()["validation_0"]["ndcg@5"], model.get_booster().save_raw())
