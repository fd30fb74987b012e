import itertools
import os
import sys
import time
from functools import partial
from pathlib import Path

import pytest

import budwood as bw
from budwood.integrations._bridge import Bridge
from budwood.trial import calls
from tests.helpers import column, statuses

SPACE = {"x": bw.uniform(0, 1)}


def counting(config):
    state = {"count": 0}
    for _ in bw.steps(10, state=state):
        state["count"] += 1
        bw.report(loss=config["x"], count=state["count"])


def endless(config):
    for _ in itertools.count():
        yield config["x"]


def steps_in(run):
    return sum(len(trial.history) for trial in run.trials)


def test_total_steps_is_met_exactly_and_can_be_raised(tune):
    run = tune(counting, SPACE, total_steps=25, parallel=2, path="run")
    assert steps_in(run) == 25
    assert "paused" in statuses(run)
    assert steps_in(tune(counting, SPACE, total_steps=25, parallel=2, path="run")) == 25
    run = tune(counting, SPACE, total_steps=40, parallel=1, path="run")
    assert [column(trial, "count") for trial in run.trials] == [list(range(1, 11))] * 4


def test_a_trial_with_no_state_is_stopped_when_the_steps_run_out(tune):
    run = tune(endless, SPACE, total_steps=50, parallel=2)
    assert (steps_in(run), statuses(run)) == (50, ["stopped"] * 2)
    assert run.best.reason == "the budget of 50 steps is spent"


def test_seconds_is_a_total_over_all_calls(tune):
    def fn(config):
        time.sleep(0.01)
        return config["x"]

    run = tune(fn, SPACE, seconds=0.3, path="run")
    assert run.reason == "the run's time is up"
    assert set(statuses(run)) == {"completed"}
    assert len(tune(fn, SPACE, seconds=0.3, path="run").trials) == len(run.trials)
    assert len(tune(fn, SPACE, seconds=1.5, path="run").trials) > len(run.trials)


def test_the_first_budget_reached_ends_the_run(tune):
    assert len(tune(counting, SPACE, trials=2, total_steps=1000, seconds=1000).trials) == 2


@pytest.mark.parametrize("fn", [counting, endless])
def test_max_steps_completes_a_trial(tune, fn):
    run = tune(fn, SPACE, trials=2, max_steps=4)
    assert [(trial.status, len(trial.history)) for trial in run.trials] == [("completed", 4)] * 2


@pytest.mark.parametrize("length", [4, 5])
def test_a_function_that_finishes_at_max_steps_runs_to_its_end(tune, length):
    def with_a_callback(config):
        for _ in range(length):
            bw.report(loss=0.1)
        return 0.5

    trial = tune(with_a_callback, SPACE, trials=1, max_steps=4, total_steps=4).best
    expected = (0.5, None) if length == 4 else (0.1, "reached max_steps")
    assert (trial.score, trial.reason) == expected
    assert (trial.status, len(trial.history)) == ("completed", 4)


def over_a_range(length, done):
    for step in range(1, length + 1):
        done.append(step)
        bw.report(loss=1)


def until_a_break(length, done):
    while True:
        done.append(len(done) + 1)
        bw.report(loss=1, checkpoint={"step": len(done)})
        if len(done) == length:
            break


def until_an_error(length, done):
    steps = iter(range(1, length + 1))
    try:
        while True:
            done.append(next(steps))
            bw.report(loss=1)
    except StopIteration:
        pass


def with_an_idle_last_round(length, done):
    for step in range(1, length + 2):
        if step <= length:
            done.append(step)
            bw.report(loss=1)


@pytest.mark.parametrize(
    ("loop", "steps_run"),
    [(over_a_range, 3), (until_a_break, 3), (until_an_error, 4), (with_an_idle_last_round, 3)],
)
def test_a_plain_loop_runs_a_step_after_max_steps_only_if_it_may_end_first(tune, loop, steps_run):
    done = {9: [], 3: []}
    finished = []

    def fn(config):
        loop(config["length"], done[config["length"]])
        finished.append(config["length"])

    tracer = sys.gettrace()
    run = tune(fn, {"length": bw.grid([9, 3])}, max_steps=3, backend="inline")
    assert [(trial.reason, len(trial.history)) for trial in run.trials] == [
        ("reached max_steps", 3),
        (None, 3),
    ]
    assert finished == [3]
    assert len(done[9]) == (steps_run if tracer is None else 4)
    assert sys.gettrace() is tracer


def test_a_step_after_max_steps_leaves_no_checkpoint(train):
    def save_step(step, folder):
        (folder / "weights").write_text(str(step))
        return folder / "weights", {}

    def framework_of_unknown_length(config):
        bridge = Bridge(calls.running_session("the test"), "weights")
        with bridge.restoring(optimizers=[], schedulers=[]):
            pass  # This framework has nothing to restore.
        for step in itertools.count(1):
            save = partial(save_step, step)
            bridge.between_batches(save)
            bridge.report({"loss": 1}, save, may_be_last=False)

    job = train(framework_of_unknown_length, max_steps=2, checkpoint_every=0, backend="inline")
    assert job.latest_checkpoint.load()["weights"].read_text() == "2"


def breaks_on_request(config):
    for _ in bw.steps(6, state={}):
        if Path("raise").exists():
            raise KeyError("the cause")
        if Path("exit").exists():
            os._exit(3)
        bw.report(loss=1)


@pytest.mark.parametrize(("request_file", "cause"), [("raise", "the cause"), ("exit", "status 3")])
def test_a_job_that_cannot_go_on_under_a_higher_max_steps_says_why(train, request_file, cause):
    train(breaks_on_request, max_steps=3, path="job")
    Path(request_file).touch()
    with pytest.raises(bw.RunFailed, match=cause):
        train(breaks_on_request, path="job")
    job = bw.load("job").best
    assert (job.status, len(job.history)) == ("completed", 3)
    assert job.reason.startswith("it could not resume") and cause in job.reason

    Path(request_file).unlink()
    job = train(breaks_on_request, path="job")
    assert (len(job.history), job.reason, job.error) == (6, None, None)


def test_a_trial_that_cannot_go_on_under_a_higher_max_steps_keeps_its_score(tune):
    tune(breaks_on_request, SPACE, trials=2, max_steps=3, path="run")
    Path("raise").touch()
    run = tune(breaks_on_request, SPACE, trials=2, path="run")
    assert run.best.score == 1
    assert all("the cause" in trial.reason for trial in run.trials)


def test_a_job_with_no_state_says_that_a_higher_max_steps_changes_nothing(train, capsys):
    def stateless(config):
        for _ in bw.steps(6):
            bw.report(loss=1)

    train(stateless, max_steps=3, path="job")
    assert len(train(stateless, path="job").history) == 3
    assert "no checkpoint of step 3 to resume from" in capsys.readouterr().err


def test_raising_max_steps_continues_a_job(train):
    train(counting, {"x": 1}, max_steps=4, path="job")
    job = train(counting, {"x": 1}, max_steps=7, path="job")
    assert column(job, "count") == [1, 2, 3, 4, 5, 6, 7]
    assert len(set(column(job, "pid"))) == 2


def test_an_endless_space_needs_a_budget(tune):
    with pytest.raises(ValueError, match=r"x=uniform.* needs a budget"):
        tune(counting, SPACE)
