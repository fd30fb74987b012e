"""Ask and tell."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

import budwood as bw
from budwood.api.control import stop_run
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


def test_a_told_list_becomes_a_note(tuner):
    trial = tuner.ask()
    with pytest.raises(ValueError, match="too large"):
        tuner.tell(trial, loss=1, folds=[0.5] * 50_000)
    tuner.tell(trial, {"loss": 2, "folds": [1, 3]})
    assert (tuner.run.best.score, tuner.run.best.notes) == (2, {"folds": [1, 3]})


def test_a_request_to_stop_is_told_that_the_run_is_a_tuners(tuner):
    with pytest.raises(bw.BudwoodError, match="end the processes that ask for its trials"):
        stop_run("run", wait=False)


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


def test_a_told_score_leaves_the_reported_steps_alone(tuner):
    trial = tuner.ask()
    tuner.report(trial, loss=3)
    tuner.tell(trial, 5)
    assert [entry["loss"] for entry in tuner.run.best.history] == [3, 5]
    assert tuner.run.best.score == 5


def test_a_call_that_is_interrupted_records_nothing_and_the_tuner_goes_on():
    class Interrupts(bw.Scheduler):
        def after_step(self, run, trial):
            if trial.metrics["loss"] == 9:
                raise KeyboardInterrupt

    with bw.Tuner(SPACE, minimize="loss", scheduler=Interrupts(), path="run") as tuner:
        trial = tuner.ask()
        with pytest.raises(KeyboardInterrupt):
            tuner.report(trial, loss=9)
        tuner.report(trial, loss=1)
        tuner.tell(trial)
    assert column(bw.load("run").best, "loss") == [1]


def test_a_close_in_the_middle_of_a_call_waits_for_the_call():
    class Closes(bw.Scheduler):
        def after_step(self, run, trial):
            tuner.close()  # A signal handler may do so.

    tuner = bw.Tuner(SPACE, minimize="loss", scheduler=Closes(), path="run")
    tuner.report(tuner.ask(), loss=1)
    with pytest.raises(bw.BudwoodError, match="closed"):
        tuner.ask()
    assert column(bw.load("run").trials[0], "loss") == [1]


def test_a_folder_that_was_removed_begins_anew(tuner, capsys):
    tuner.ask()
    shutil.rmtree("run")
    with bw.Tuner(SPACE, maximize="other", path="run") as other:
        assert other.ask().id == 0
    assert capsys.readouterr().err == ""


def test_tune_continues_its_run_and_runs_the_trials_that_are_out(tuner, tune, capsys):
    def fn(config, offset):
        for step in bw.steps(2, state={}):
            bw.report(loss=offset + step)

    def continue_with_tune():
        return tune(fn, SPACE, trials=3, path="run", backend="inline", args={"offset": 5})

    tuner.tell(tuner.ask(), 1)
    tuner.report(tuner.ask(), loss=0)
    with pytest.raises(bw.StorageError, match=r"a bw.Tuner has open.*docs/reference/clusters\.md"):
        continue_with_tune()
    tuner.close()
    run = continue_with_tune()
    assert [column(trial, "loss") for trial in run.trials] == [[1], [5, 6], [5, 6]]
    assert (run.best.id, run.best.outdated) == (0, False)
    (warning,) = capsys.readouterr().err.splitlines()
    assert "never told of (1)" in warning
    with pytest.raises(ValueError, match="has checkpoints"):
        bw.Tuner(SPACE, minimize="loss", path="run")


def test_it_continues_a_run_of_tune_that_has_no_checkpoints(scripts):
    source = """
        def fn(config):
            bw.report(loss=7)
            if os.path.exists("first has run"):
                bw.report(loss=0)
                os.kill(os.getpid(), signal.SIGKILL)
            Path("first has run").touch()

        space = {"x": bw.uniform(-3, 3)}
        options = {"searcher": "random", "scheduler": None, "backend": "inline"}
        bw.tune(fn, space, minimize="loss", trials=2, path="run", **options)
    """
    scripts.run(source, code=-9)
    with bw.Tuner(SPACE, minimize="loss", trials=3, path="run") as tuner:
        while trial := tuner.ask():
            tuner.report(trial, loss=trial.id)
            tuner.tell(trial)
    assert [column(trial, "loss") for trial in bw.load("run").trials] == [[7], [1], [2]]


def test_it_asks_only_for_configurations_that_meet_the_conditions():
    space = {"low": bw.integer(0, 2), "high": bw.integer(0, 2)}
    with bw.Tuner(space, minimize="loss", conditions="low < high", path="run") as tuner:
        configs = [trial.config for trial in iter(tuner.ask, None)]
    assert sorted((each["low"], each["high"]) for each in configs) == [(0, 1), (0, 2), (1, 2)]
