"""LightGBM and XGBoost in trials, compared with the same trainings in plain Python."""

import gc
import os
import pickle
import signal
import time
import weakref
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import lightgbm
import numpy as np
import pytest
import xgboost
from sklearn.base import clone

import budwood as bw
from budwood.integrations.lightgbm import Report as LightGBMReport
from budwood.integrations.xgboost import Report as XGBoostReport
from budwood.trial.checkpointing.storage import CheckpointStorage
from tests.helpers import PauseEveryStep, column
from tests.integrations import boosting
from tests.integrations.boosting import TRAIN, VALID, X, Y

pytestmark = pytest.mark.filterwarnings("ignore:.*eval_set.*")


class Library(NamedTuple):
    name: str
    Report: Any
    train: Any
    metric: str
    patience: Any
    """Gives the arguments of `train` for early stopping."""

    def each_round(self, function):
        """Returns a callback that calls `function(rounds, booster)`. Put it after `Report`."""
        if self.name == "lightgbm":

            def callback(state):
                function(state.iteration + 1, state.model)

            callback.order = 26
            return callback

        class Callback(xgboost.callback.TrainingCallback):
            def after_iteration(self, model, epoch, evals_log):
                function(epoch + 1, model)

        return Callback()

    def score_of(self, checkpoint):
        saved = checkpoint.load()[self.name]
        if self.name == "lightgbm":
            return np.mean((lightgbm.Booster(model_str=saved).predict(X[VALID]) - Y[VALID]) ** 2)
        estimator = xgboost.XGBRegressor(n_jobs=1)
        estimator.load_model(saved)
        return np.mean((estimator.predict(X[VALID]) - Y[VALID]) ** 2) ** 0.5


LIGHTGBM = Library(
    "lightgbm",
    LightGBMReport,
    boosting.lightgbm_train,
    "valid/l2",
    lambda rounds: {"early_stopping_round": rounds},
)
XGBOOST = Library(
    "xgboost",
    XGBoostReport,
    boosting.xgboost_train,
    "valid/rmse",
    lambda rounds: {"options": {"early_stopping_rounds": rounds}},
)


@pytest.fixture(params=[LIGHTGBM, XGBOOST], ids=lambda library: library.name)
def library(request):
    return request.param


@pytest.fixture
def job(train):
    return partial(train, backend="inline")


def attempts(trial):
    return len(trial._record.attempts)


def pause_every_step(job, library, training, metric, **options):
    """Returns a trial that has been checked to end with all that plain training gives."""
    outcomes = []

    def fn(config):
        outcomes.append(training([library.Report(every=5)]))

    trial = job(fn, minimize=metric, scheduler=PauseEveryStep(), **options)
    plain = training([])
    assert outcomes == [plain]
    assert (trial.status, trial.inexact) == ("completed", None)
    assert attempts(trial) == len(trial.history) > 1
    for entry in trial.history:
        if entry["rounds"] <= len(plain.curve):  # cv cuts its curve at the best round.
            assert entry[metric] == plain.curve[entry["rounds"] - 1]
    return trial, plain


_LINEAR = {"booster": "gblinear", "updater": "coord_descent", "feature_selector": "shuffle"}
FORMS = {
    "lightgbm train": (boosting.lightgbm_train, "valid/l2"),
    "lightgbm dart": (partial(boosting.lightgbm_train, boosting="dart", skip_drop=0), "valid/l2"),
    "lightgbm forest": (partial(boosting.lightgbm_train, boosting="rf"), "valid/l2"),
    "lightgbm goss": (
        partial(boosting.lightgbm_train, boosting="goss", bagging_fraction=1, learning_rate=0.5),
        "valid/l2",
    ),
    "lightgbm cv": (boosting.lightgbm_cv, "valid/l2"),
    "lightgbm own objective": (boosting.lightgbm_own_objective, "valid/l2"),
    "lightgbm from a model": (boosting.lightgbm_from_a_model, "valid/l2"),
    "lightgbm classifier": (boosting.lightgbm_classifier, "valid_0/multi_logloss"),
    "lightgbm ranker": (boosting.lightgbm_ranker, "valid_0/ndcg@5"),
    "xgboost train": (boosting.xgboost_train, "valid/rmse"),
    "xgboost dart": (partial(boosting.xgboost_train, booster="dart", rate_drop=0.3), "valid/rmse"),
    "xgboost forest": (partial(boosting.xgboost_train, num_parallel_tree=2, seed=7), "valid/rmse"),
    "xgboost linear": (
        partial(boosting.xgboost_train, params=_LINEAR, nthread=1),
        "valid/rmse",
    ),
    "xgboost cv": (boosting.xgboost_cv, "test/rmse"),
    "xgboost own objective": (boosting.xgboost_own_objective, "valid/rmse"),
    "xgboost from a model": (boosting.xgboost_from_a_model, "valid/rmse"),
    "xgboost classifier": (boosting.xgboost_classifier, "validation_0/mlogloss"),
    "xgboost ranker": (boosting.xgboost_ranker, "validation_0/ndcg@5"),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_paused_trial_gives_the_numbers_and_the_model_of_plain_training(job, form):
    library = LIGHTGBM if form.startswith("lightgbm") else XGBOOST
    trial, plain = pause_every_step(job, library, *FORMS[form])
    assert column(trial, "rounds") == [5, 10, 12]
    saved = trial.latest_checkpoint.load()[library.name]
    if library is LIGHTGBM:
        assert saved == plain.model
    elif form != "xgboost cv":  # That call returns no model.
        assert xgboost.Booster(model_file=saved).save_raw() == plain.model


def test_early_stopping_keeps_its_patience_and_its_best_round_is_the_last_step(job, library):
    training = partial(library.train, rounds=500, learning_rate=0.4, **library.patience(8))
    trial, plain = pause_every_step(job, library, training, library.metric)
    assert len(plain.curve) < 50
    assert trial.history[-1]["rounds"] == np.argmin(plain.curve) + 1
    assert trial.score == min(plain.curve) == pytest.approx(library.score_of(trial.checkpoint))


@pytest.mark.filterwarnings("ignore:.*booster=dart. is deprecated")
@pytest.mark.parametrize("dropping", [{"rate_drop": 0.5}, {"one_drop": 1}])
def test_dart_is_never_cut_back_to_its_best_step(job, dropping):
    """DART weighs its earlier trees anew. Newer versions of XGBoost no longer name it as a kind."""

    def fn(config):
        XGBOOST.train([XGBoostReport(every=2)], booster="dart", **dropping)

    trial = job(fn, maximize=XGBOOST.metric)
    assert trial.step < len(trial.history)
    assert trial.score == pytest.approx(XGBOOST.score_of(trial.checkpoint))


def test_cv_stops_early(job):
    training = partial(boosting.lightgbm_cv, rounds=500, learning_rate=0.4, early_stopping_round=6)
    trial, plain = pause_every_step(job, LIGHTGBM, training, "valid/l2")
    folds = lightgbm.CVBooster().model_from_string(trial.checkpoint.load()["lightgbm"])
    assert [booster.num_trees() for booster in folds.boosters] == [len(plain.curve)] * 2
    assert trial.score == plain.curve[-1]

    training = partial(boosting.xgboost_cv, rounds=500, early_stopping_rounds=6)
    trial, plain = pause_every_step(job, XGBOOST, training, "test/rmse")
    boosters = [xgboost.Booster(model_file=raw) for raw in trial.checkpoint.load()["xgboost"]]
    assert [booster.num_boosted_rounds() for booster in boosters] == [len(plain.curve)] * 2
    assert trial.score == plain.curve[-1]


def test_xgboost_may_stop_early_before_it_calls_report(job):
    def training(callbacks):
        stopping = xgboost.callback.EarlyStopping(rounds=8, save_best=True)
        return boosting.xgboost_train([stopping, *callbacks], rounds=500)

    trial, plain = pause_every_step(job, XGBOOST, training, "valid/rmse")
    assert trial.score == min(plain.curve) == pytest.approx(XGBOOST.score_of(trial.checkpoint))


@pytest.mark.parametrize("last_round", [10, 11])
def test_a_callback_of_the_user_may_end_the_training(tune, last_round):
    class End(xgboost.callback.TrainingCallback):
        def after_iteration(self, model, epoch, evals_log):
            return epoch + 1 == last_round

    def fn(config):
        boosting.xgboost_train([XGBoostReport(5), End()], learning_rate=0.05)

    trial = tune(fn, {"x": bw.grid([1])}, minimize="valid/rmse", backend="inline").best
    assert (attempts(trial), trial.history[-1]["rounds"]) == (1, last_round)
    assert XGBOOST.score_of(trial.checkpoint) == pytest.approx(trial.score)


def test_a_killed_trial_goes_on_from_its_checkpoint(train, library):
    training = partial(library.train, rounds=500, learning_rate=0.4, **library.patience(20))
    plain = training([])
    last_round = len(plain.curve)

    def die_once(rounds, booster):
        if rounds == last_round - 2 and not Path("died").exists():
            Path("died").touch()
            os.kill(os.getpid(), signal.SIGKILL)

    def fn(config):
        outcome = training([library.Report(every=2), library.each_round(die_once)])
        Path("outcome").write_bytes(pickle.dumps(outcome))

    trial = train(fn, minimize=library.metric, checkpoint_every=0)
    assert pickle.loads(Path("outcome").read_bytes()) == plain
    assert (attempts(trial), trial.inexact) == (2, None)
    assert trial.history[0]["pid"] != trial.history[-1]["pid"]
    if library.name == "xgboost" and xgboost.__version__.startswith(("2.", "3.0.", "3.1.")):
        pytest.skip("this XGBoost calls its callbacks in any order, so it may stop before a report")
    assert column(trial, library.metric) == [*plain.curve[1::2], min(plain.curve)]


def test_the_best_step_is_cut_from_the_last_and_no_other_step_is_saved(job, library, monkeypatch):
    saved_steps = []
    write = CheckpointStorage.write

    def note_write(self, snapshot, request):
        saved_steps.append(request.position.step)
        return write(self, snapshot, request)

    monkeypatch.setattr(CheckpointStorage, "write", note_write)
    training = partial(library.train, rounds=60, learning_rate=0.2, **library.patience(100))
    outcomes = []
    trial = job(lambda _: outcomes.append(training([library.Report(2)])), minimize=library.metric)
    assert outcomes == [training([])]
    assert attempts(trial) == 1
    assert saved_steps == [np.argmin(outcomes[0].curve[1::2]) + 1, 30]
    assert library.score_of(trial.checkpoint) == pytest.approx(trial.score)
    assert library.score_of(trial.latest_checkpoint) == pytest.approx(outcomes[0].curve[-1])


def test_a_best_step_that_early_stopping_has_cut_off_is_retrained(job):
    def fn(config):
        stopping = lightgbm.early_stopping(7, min_delta=10, verbose=False)
        boosting.lightgbm_train([LightGBMReport(3), stopping])

    trial = job(fn, minimize="valid/l2")
    assert column(trial, "rounds") == [3, 6, 1]
    assert LIGHTGBM.score_of(trial.checkpoint) == pytest.approx(trial.history[1]["valid/l2"])


def test_the_default_scheduler_pauses_and_continues_with_no_max_steps(tune, library):
    def fn(config):
        library.train([library.Report(every=2)], rounds=16, **config)

    space = {"learning_rate": bw.loguniform(0.003, 0.3)}
    options = {"scheduler": "auto", "searcher": "random", "ordered": True, "backend": "inline"}
    run = tune(fn, space, minimize=library.metric, trials=8, **options)
    assert "paused" in {trial.status for trial in run.trials}
    assert any(attempts(trial) > 1 for trial in run.trials)
    for trial in run.trials:
        curve = library.train([], rounds=2 * len(trial.history), **trial.config).curve
        assert column(trial, library.metric) == curve[1::2]
    assert len(run.best.history) == 8
    assert library.score_of(run.best.checkpoint) == pytest.approx(run.best.score)


def test_catching_up_does_not_count_towards_a_step(job, library, skip):
    def fn(config):
        library.train([library.each_round(lambda *_: skip(1)), library.Report(2)])

    trial = job(fn, minimize=library.metric, scheduler=PauseEveryStep())
    assert attempts(trial) == 6
    assert max(column(trial, "step_seconds")) < 4
    assert trial.history[-1]["total_seconds"] < 20  # With the catching up, that would be 42.


def test_catching_up_may_take_longer_than_step_timeout(train):
    def fn(config):
        is_catching_up = bw.context().step > 0

        def dawdle(rounds, booster):
            if is_catching_up and rounds < 11:
                time.sleep(0.15)

        LIGHTGBM.train([LightGBMReport(11), LIGHTGBM.each_round(dawdle)])

    trial = train(fn, minimize="valid/l2", scheduler=PauseEveryStep(), step_timeout=1.2)
    assert (trial.status, attempts(trial)) == ("completed", 2)


def test_a_score_that_is_reported_after_the_training_gets_the_model(job, library):
    def fn(config):
        bw.report(test=library.train([library.Report(5)]).curve[-1])

    trial = job(fn, minimize="test")
    assert attempts(trial) == 1
    assert library.score_of(trial.checkpoint) == pytest.approx(trial.score)


def test_max_steps_ends_a_trial_at_once_and_may_be_raised(job, library):
    seen = []

    def fn(config):
        library.train([library.Report(4), library.each_round(lambda n, _: seen.append(n))])

    job(fn, minimize=library.metric, max_steps=2, path="run")
    assert max(seen) <= 8
    trial = job(fn, minimize=library.metric, max_steps=3, path="run")
    assert column(trial, library.metric) == library.train([]).curve[3::4]


def test_a_training_that_comes_out_differently_is_marked(job, library):
    seeds = iter(range(1, 9))

    def fn(config):
        library.train([library.Report(5)], seed=next(seeds))

    trial = job(fn, minimize=library.metric, scheduler=PauseEveryStep())
    assert trial.inexact.startswith("its first 5 rounds gave another model")
    assert column(trial, "rounds") == [5, 10, 12]


def test_another_model_with_the_same_scores_is_marked(job):
    seeds = iter(range(1, 9))

    def fn(config):
        data = lightgbm.Dataset(X, Y)
        params = boosting.LIGHTGBM | {"seed": next(seeds), "metric": "None"}
        options = {"feval": lambda *_: ("loss", 1, False), "callbacks": [LightGBMReport(5)]}
        lightgbm.train(params, data, 10, [data], **options)

    assert job(fn, minimize="training/loss", scheduler=PauseEveryStep()).inexact


def test_a_training_that_ends_before_its_checkpoint_starts_over(job, library):
    lengths = iter([12, 4, 4])

    def fn(config):
        library.train([library.Report(5)], rounds=next(lengths))

    trial = job(fn, minimize=library.metric, scheduler=PauseEveryStep())
    assert (trial.status, column(trial, "rounds")) == ("completed", [4])
    assert trial.score == library.train([], rounds=4).curve[-1]


def test_several_trainings_and_own_reports_are_continued_with_a_warning(job, library, capfd):
    def fn(config):
        bw.report(features=6)
        for seed in (1, 2):
            outcome = library.train([library.Report(5)], 500, seed=seed, **library.patience(7))
            bw.report(last=outcome.curve[-1])

    def numbers(trial):
        return [column(trial, name) for name in ("features", "last", "rounds", library.metric)]

    whole = job(fn, minimize=library.metric)
    assert "trains several models" in capfd.readouterr().err
    paused = job(fn, minimize=library.metric, scheduler=PauseEveryStep())
    assert attempts(paused) > 4 and paused.inexact is None
    assert numbers(paused) == numbers(whole)
    assert library.score_of(paused.checkpoint) == pytest.approx(paused.score)


def test_a_training_in_each_step_of_a_loop_gives_that_step_its_best_round(job, library):
    training = partial(library.train, rounds=500, learning_rate=0.4, **library.patience(3))

    def fn(config):
        for fold in bw.steps(3):
            training([library.Report()], seed=fold)

    trial = job(fn, minimize=library.metric, score="mean")
    best_scores = [min(training([], seed=fold).curve) for fold in range(3)]
    assert column(trial, library.metric) == best_scores
    assert trial._record.max_steps == 3


def test_a_function_may_go_on_from_the_saved_model_by_itself(job):
    def fn(config):
        saved = bw.last_checkpoint()
        start = lightgbm.Booster(model_str=saved["lightgbm"]) if saved else None
        rounds = 15 - (start.num_trees() if start else 0)
        boosting.lightgbm_train([LightGBMReport(5)], rounds, {"init_model": start})

    trial = job(fn, minimize="valid/l2", scheduler=PauseEveryStep())
    assert attempts(trial) == len(trial.history) == 3
    assert lightgbm.Booster(model_str=trial.checkpoint.load()["lightgbm"]).num_trees() == 15


def test_the_trees_of_another_trial_are_refused_with_the_cure(job, library):
    def fn(config):
        library.train([library.Report(5)])

    donor = job(fn, minimize=library.metric, max_steps=1)
    with pytest.raises(Exception, match=r"cannot resume from the trees.*bw\.last_checkpoint"):
        job(fn, minimize=library.metric, start_from=donor.checkpoint)


def test_a_training_with_no_validation_data_is_refused(job):
    estimator = xgboost.XGBRegressor(n_estimators=2, n_jobs=1, callbacks=[XGBoostReport()])
    with pytest.raises(Exception, match="give XGBoost evals or eval_set"):
        job(lambda config: clone(estimator).fit(X, Y))
    with pytest.raises(Exception, match="give LightGBM valid_sets or eval_set"):
        data = lightgbm.Dataset(X, Y)
        job(lambda config: lightgbm.train(boosting.LIGHTGBM, data, callbacks=[LightGBMReport()]))
    assert estimator.fit(X, Y).get_booster().num_boosted_rounds() == 2  # Outside a run it trains.


def test_a_returned_score_comes_with_the_model_that_the_estimator_has_used(job):
    def fn(config):
        options = {"learning_rate": 0.9, "early_stopping_rounds": 100, "n_jobs": 1}
        estimator = xgboost.XGBRegressor(n_estimators=20, callbacks=[XGBoostReport()], **options)
        estimator.fit(X[TRAIN], Y[TRAIN], eval_set=[(X[VALID], Y[VALID])], verbose=False)
        assert estimator.best_iteration < 19
        loaded = pickle.loads(pickle.dumps(estimator))
        return np.mean((loaded.predict(X[VALID]) - Y[VALID]) ** 2) ** 0.5

    trial = job(fn, minimize="validation_0/rmse")
    assert XGBOOST.score_of(trial.checkpoint) == pytest.approx(trial.score)


def test_a_callback_that_trials_share_keeps_no_booster(tune, library):
    report = library.Report(5)
    boosters = weakref.WeakSet()

    def fn(config):
        library.train([report, library.each_round(lambda _, booster: boosters.add(booster))])

    options = {"backend": "inline", "scheduler": PauseEveryStep()}
    run = tune(fn, {"x": bw.grid([1, 2])}, minimize=library.metric, **options)
    assert [column(trial, "rounds") for trial in run.trials] == [[5, 10, 12]] * 2
    gc.collect()
    assert not boosters
