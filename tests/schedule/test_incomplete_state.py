"""Real runs of a loop that draws from a running generator, which no checkpoint can hold."""

import itertools
import os
import signal

import pytest

import budwood as bw
from tests.helpers import PauseEveryStep, column, essence, first_time, statuses

SPACE = {"x": bw.uniform(0, 1)}
STEPS = 8


def make_stream():
    yield from itertools.count(1)


def streaming(config, kill_at=None, has_state=True):
    model = {"seen": 0}
    stream = make_stream()
    for step in bw.steps(STEPS, **({"model": model} if has_state else {})):
        if step == kill_at and first_time("killed"):
            os.kill(os.getpid(), signal.SIGKILL)
        model["seen"] = next(stream)
        bw.report(loss=config["x"] + 1 / model["seen"], seen=model["seen"])


def test_the_default_scheduler_pauses_no_trial_and_the_run_warns_once(tune, backend, capsys):
    run = tune(streaming, SPACE, trials=12, scheduler="auto", backend=backend)
    assert set(statuses(run)) == {"completed", "stopped"}
    assert run.best.status == "completed"
    for trial in run.trials:
        assert column(trial, "seen") == column(trial, "step")
        assert trial.inexact is None
    assert capsys.readouterr().err.count("stream changes in the loop") == 1


@pytest.mark.parametrize("checkpoint_every", [0, 30])
def test_an_ordered_run_decides_as_if_there_were_no_state(tune, two_cores, checkpoint_every):
    options = {"trials": 16, "scheduler": "auto", "ordered": True, "parallel": 2}
    run = tune(streaming, SPACE, checkpoint_every=checkpoint_every, **options)
    assert essence(run) == essence(tune(streaming, SPACE, args={"has_state": False}, **options))


@pytest.mark.parametrize("workers", [1, 2])
def test_a_pause_that_comes_before_any_save_is_called_off(train, two_cores, workers):
    class PausesIfItCan(bw.Scheduler):
        needs_score = False

        def after_step(self, run, trial):
            return bw.Decision.pause("it can") if trial.pause_steps < float("inf") else None

    job = train(streaming, {"x": 0}, scheduler=PausesIfItCan(), workers=workers)
    assert (job.status, job.inexact) == ("completed", None)
    assert column(job, "seen") == list(range(1, STEPS + 1))


def test_a_scheduler_that_insists_on_a_pause_stops_the_trial(train):
    job = train(streaming, {"x": 0}, minimize="loss", scheduler=PauseEveryStep())
    assert job.status == "stopped"
    assert job.reason.endswith("it cannot be paused, as 'stream' could not be saved")


def test_a_killed_job_goes_on_and_is_marked(train):
    job = train(streaming, {"x": 0}, args={"kill_at": 3}, checkpoint_every=0)
    assert job.status == "completed"
    assert job.inexact.startswith("'stream' could not be saved") and job.inexact.endswith("step 3")


def test_a_job_is_marked_only_once_it_goes_on_after_the_end_of_its_budget(train):
    job = train(streaming, {"x": 0}, total_steps=3, path="job")
    assert (job.status, job.inexact) == ("paused", None)
    assert train(streaming, {"x": 0}, start_from=job.checkpoint).inexact is not None
    assert train(streaming, {"x": 0}, path="job").inexact is not None


def test_a_population_evolves_and_its_copies_are_marked(tune):
    run = tune(streaming, SPACE, scheduler=bw.PBT(population=4, interval=2, synchronous=True))
    copies = [trial for trial in run.trials if trial.parent is not None]
    assert copies and all("'stream'" in trial.inexact for trial in copies)
