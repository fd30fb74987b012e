"""Notes on a trial: what they may hold, and that they are right however the trial was run."""

import datetime
import json
import math
import os
import signal
from pathlib import Path

import numpy as np
import pytest

import budwood as bw
from budwood.trial.notes import to_notes
from tests.helpers import PauseEveryStep, first_time

HOLDS_ITSELF = []
HOLDS_ITSELF.append(HOLDS_ITSELF)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (("a", None, True, 2**70), ["a", None, True, 2**70]),
        ({np.int64(1): np.float32(0.5), "b": np.True_}, {"1": 0.5, "b": True}),
        (np.eye(2, dtype=int), [[1, 0], [0, 1]]),
        (np.array(["age", "größe"]), ["age", "größe"]),
        (np.array([1], dtype=np.longdouble), [1.0]),
        ([Path("data/v7"), math.inf, "\udc80"], ["data/v7", math.inf, "\\udc80"]),
    ],
)
def test_a_note_holds_plain_nested_data(value, expected):
    assert repr(json.loads(to_notes({"x": value})["x"])) == repr(expected)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"x": [{1}]}, "the note 'x' holds a set, but"),
        ({"x": datetime.date(2020, 1, 1)}, "holds a date"),
        ({"x": np.array([1], dtype="datetime64[ns]")}, "holds a ndarray"),
        ({"x": np.clongdouble(1)}, "holds a clongdouble"),
        ({"x": {(1, 2): 3}}, "keys must be text or numbers"),
        ({"x": {1: 1, "1": 2}}, "two keys that read '1'"),
        ({"x": HOLDS_ITSELF}, "holds itself"),
        ({"x": range(10**12)}, "'x' is too large"),
        ({"x": np.broadcast_to(0, (10**6, 10**6))}, "'x' is too large"),
        ({"x": "a" * 50_000, "y": "a" * 60_000}, r"'y' is too large.*bw\.context\(\)\.dir"),
        (dict.fromkeys(map(str, range(1001))), "1,000 notes at most"),
        ({1: 2}, "name must be text"),
    ],
)
def test_anything_else_is_refused_with_the_cause(values, message):
    with pytest.raises((TypeError, ValueError), match=message):
        to_notes(values)


def noting(config):
    bw.note({"data": "v7"}, best=None)
    for step in bw.steps(4, state={}):
        if step < 2:
            bw.note(best=step)
        bw.report(loss=abs(step - 1))
    bw.note(test_auc=0.9)


@pytest.mark.parametrize("scheduler", [None, PauseEveryStep()])
def test_a_note_is_no_step_and_a_pause_changes_none(tune, scheduler):
    run = tune(noting, trials=1, scheduler=scheduler, backend="inline")
    trial = bw.load(run.path).best
    assert trial.notes == {"data": "v7", "best": 1, "test_auc": 0.9}
    assert (len(trial.history), trial.step) == (4, 2)


def test_outside_a_run_a_note_is_only_checked():
    noting({})
    with pytest.raises(TypeError, match="takes a dict or keywords, not str"):
        bw.note("data")


def test_a_kill_takes_back_the_notes_of_the_steps_that_are_done_again(train):
    def fn(config):
        for step in bw.steps(3, state={}):
            if step == 0:
                bw.note(kept=1, replaced="before")
            if step == 1 and first_time("kill"):
                bw.note(replaced="after", lost=1)
                os.kill(os.getpid(), signal.SIGKILL)
            bw.report(loss=-step)

    assert train(fn, minimize="loss", checkpoint_every=0).notes == {"kept": 1, "replaced": "before"}


def test_a_retry_and_a_rerun_begin_with_no_notes(tune):
    def flaky(config):
        if first_time("try"):
            bw.note(first_try=True)
            raise OSError
        bw.note(second_try=True)
        return 1

    options = {"trials": 1, "path": "run", "backend": "inline"}
    assert tune(flaky, retries=1, **options).best.notes == {"second_try": True}
    rerun = tune(lambda c: {"loss": 2, "folds": [2]}, rerun_outdated=True, **options)
    assert rerun.best.notes == {"folds": [2]}


def test_a_note_after_the_loop_stands_until_the_trial_gets_further(train):
    def fn(config):
        for step in bw.steps(5, state={}):
            if step == 2 and first_time("fail"):
                bw.note(lost=1)
                raise OSError
            if step == 3:
                bw.stop("enough")
            bw.report(loss=-step)
        bw.note(test_auc=0.9)

    options = {"minimize": "loss", "path": "job", "backend": "inline"}
    train(fn, max_steps=2, **options)
    with pytest.raises(bw.RunFailed):
        train(fn, max_steps=3, **options)
    assert bw.load("job").best.notes == {"test_auc": 0.9}
    assert train(fn, max_steps=5, **options).notes == {}


def test_a_failed_or_stopped_trial_keeps_its_notes(tune):
    def fn(config):
        try:
            bw.stop("enough") if config["x"] else 1 / 0
        finally:
            bw.note(x=config["x"])

    run = tune(fn, {"x": bw.grid([1, 0])}, backend="inline")
    assert [(t.status, t.notes) for t in run.trials] == [
        ("stopped", {"x": 1}),
        ("failed", {"x": 0}),
    ]


def test_the_limit_is_for_all_of_a_trials_notes(train):
    def fn(config):
        for name in "aab":
            bw.note({name: "x" * 60_000})

    with pytest.raises(bw.RunFailed, match="is too large") as failure:
        train(fn, backend="inline")
    assert list(failure.value.run.best.notes) == ["a"]


def test_a_returned_list_is_a_note_and_a_reported_list_is_refused(train):
    valid = {"loss": 1, "folds": np.array([0.5, 1.5])}
    result = {"valid": valid, "train": {"loss": 2}, "features": ["age"]}
    job = train(lambda c: result, minimize="valid/loss", backend="inline")
    assert job.notes == {"valid": {"loss": 1, "folds": [0.5, 1.5]}, "features": ["age"]}
    assert (job.score, job.history[0]["train/loss"]) == (1, 2)
    with pytest.raises(bw.RunFailed, match="the metric 'loss' is a list"):
        train(lambda c: {"loss": [1, 2]}, minimize="loss", backend="inline")
    with pytest.raises(TypeError, match=r"use bw\.note"):
        bw.report(folds=[1, 2])


def test_a_callback_notes_on_the_trial_that_it_is_told_of(tune, backend):
    class Noting(bw.Callback):
        def on_trial_pause(self, trial):
            bw.note(paused=True)

        def on_report(self, trial, metrics):
            bw.note(reports=trial.notes.get("reports", 0) + 1)

        def on_trial_finish(self, trial):
            bw.note(seen=[trial.id, trial.notes["test_auc"]])

    options = {"scheduler": PauseEveryStep(), "callbacks": [Noting()], "backend": backend}
    run = tune(noting, {"x": bw.grid([0, 1])}, **options)
    for trial in bw.load(run.path).trials:
        noted = trial.notes
        assert (noted["paused"], noted["reports"], noted["seen"]) == (True, 4, [trial.id, 0.9])


def test_a_copy_in_a_population_has_only_its_own_notes(tune):
    def fn(config):
        bw.note(rate=config["rate"])
        for step in bw.steps(6, state={}):
            if step == 0:
                bw.note(began=True)
            bw.report(loss=config["rate"])

    scheduler = bw.PBT(population=4, interval=2)
    run = tune(fn, {"rate": bw.uniform(0, 1)}, scheduler=scheduler, max_steps=6, backend="inline")
    copies = [trial for trial in run.trials if trial.parent is not None]
    assert copies
    assert all(trial.notes == {"rate": trial.config["rate"]} for trial in copies)


def test_a_group_has_the_notes_of_rank_0(train):
    def fn(config):
        rank = bw.context().world_rank
        bw.note({f"of_{rank}": True}, rank=rank)
        bw.barrier()
        return {"loss": 1, "ranks": [rank]}

    assert train(fn, workers=2).notes == {"of_0": True, "rank": 0, "ranks": [0]}
