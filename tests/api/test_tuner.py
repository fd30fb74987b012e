"""Ask and tell."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import budwood as bw
from tests.helpers import column, statuses

SPACE = {"x": bw.uniform(-3, 3)}


@pytest.fixture
def tuner():
    with bw.Tuner(SPACE, minimize="loss", path="run", seed=0, max_steps=16) as made:
        yield made


def test_it_asks_what_tune_would_have_run(tuner, tune):
    for _ in range(15):
        trial = tuner.ask()
        tuner.tell(trial, trial.config["x"] ** 2)
    run = tune(lambda c: c["x"] ** 2, SPACE, trials=15, parallel=1, max_steps=16)
    assert [(t.config, t.score) for t in tuner.run.trials] == [
        (t.config, t.score) for t in run.trials
    ]


def test_trials_that_are_out_survive_a_kill(scripts):
    source = """
        tuner = bw.Tuner({"x": bw.uniform(-3, 3)}, minimize="loss", path="run", trials=4)
        first, second, third = tuner.ask(), tuner.ask(), tuner.ask()
        tuner.tell(first, 5)
        tuner.report(second, loss=4)
        os.kill(os.getpid(), signal.SIGKILL)
    """
    scripts.run(source, code=-9)
    assert statuses(bw.load("run")) == ["completed", "running", "running"]
    with bw.Tuner(SPACE, minimize="loss", path="run", trials=4) as tuner:
        tuner.report(1, loss=3)
        tuner.tell(1)
        tuner.fail(2, MemoryError("too big"))
        assert (tuner.ask().id, tuner.ask()) == (3, None)
    run = bw.load("run")
    assert (run.best.id, column(run.best, "loss"), run.trials[2].reason) == (1, [4, 3], "too big")


def test_reports_stop_poor_trials_early(tuner):
    for _ in range(30):
        trial, step = tuner.ask(), 1
        while tuner.report(trial, loss=trial.config["x"] ** 2 + 1 / step):
            step += 1
        tuner.tell(trial)
    run = tuner.run
    assert (run.best.status, run.best.step) == ("completed", 16)
    assert statuses(run).count("stopped") > 15
    assert all("ranked" in trial.reason for trial in run.trials if trial.status == "stopped")


def test_a_wrong_call_changes_nothing(tuner):
    trial = tuner.ask()
    for call, message in [
        (lambda: tuner.tell(trial), "never reported 'loss'"),
        (lambda: tuner.tell(trial, los=1), "it reported: los"),
        (lambda: tuner.tell(trial, "low"), "was given a str"),
        (lambda: tuner.report(trial, loss=1, step=7), "leave step out"),
        (lambda: tuner.tell(5, 1), "no trial 5"),
        (lambda: tuner.tell(trial.config, 1), "the trial, or its id"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
    assert bw.load("run").trials[0].history == []
    tuner.tell(trial, 1)
    with pytest.raises(ValueError, match="ended already"):
        tuner.tell(trial, 0)
    assert tuner.run.best.score == 1


def test_threads_may_share_it(tuner):
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda n: tuner.tell(tuner.ask(), n), range(20)))
    assert sorted(trial.score for trial in bw.load("run").trials) == list(range(20))


def test_a_new_tuner_in_this_process_takes_the_folder_over(tuner):
    trial = tuner.ask()
    with bw.Tuner(SPACE, minimize="loss", path="run") as other:
        other.tell(trial, 1)
    with pytest.raises(bw.BudwoodError, match="closed"):
        tuner.ask()
    with pytest.raises(ValueError, match=r"made by bw\.Tuner"):
        bw.tune(lambda c: 0, SPACE, minimize="loss", trials=1, path="run")


def test_a_told_score_leaves_the_reported_steps_alone(tuner):
    trial = tuner.ask()
    tuner.report(trial, loss=3)
    tuner.tell(trial, 5)
    assert [entry["loss"] for entry in tuner.run.best.history] == [3, 5]
    assert tuner.run.best.score == 5
