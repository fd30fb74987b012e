from collections import Counter

import pytest

import budwood as bw
from tests.helpers import PauseEveryStep, statuses


class Diary(bw.Callback):
    def __init__(self):
        self.heard, self.workers = [], []

    def on_worker_start(self, worker):
        self.workers.append(("start", worker.id, worker.pid))

    def on_worker_stop(self, worker):
        self.workers.append(("stop", worker.id, worker.pid))

    def on_trial_start(self, trial):
        self.heard.append(("start", trial.id))

    def on_report(self, trial, metrics):
        assert trial.history[-1] == metrics
        self.heard.append(("report", metrics["step"]))

    def on_trial_pause(self, trial):
        self.heard.append(("pause", trial.latest_checkpoint.step))

    def on_trial_finish(self, trial):
        assert bw.load("run").trials[trial.id].status == trial.status
        self.heard.append(("finish", trial.score, trial.checkpoint.load()))

    def on_trial_fail(self, trial):
        self.heard.append(("fail", trial.reason))


def fn(config):
    for step in bw.steps(2, state={}):
        bw.report(loss=1 / config["x"] - step)


def test_callbacks_hear_everything_once_it_is_recorded(tune, backend):
    diary = Diary()
    options = {"scheduler": PauseEveryStep(), "parallel": 1, "backend": backend, "path": "run"}
    run = tune(fn, {"x": bw.grid([1, 0])}, callbacks=[diary], **options)
    assert diary.heard == [
        *[("start", 0), ("report", 1), ("pause", 1)],
        *[("start", 0), ("report", 2), ("finish", 0, {"state": {}})],
        *[("start", 1), ("fail", run.trials[1].reason)],
    ]
    pid = run.best.history[0]["pid"]
    assert diary.workers == [("start", 0, pid), ("stop", 0, pid)]


def test_every_worker_that_starts_is_heard_to_stop(tune):
    diary = Diary()
    tune(fn, {"x": bw.grid([1, 2, 3])}, callbacks=[diary], reuse_workers=False, path="run")
    assert Counter(what for what, _, _ in diary.workers) == {"start": 3, "stop": 3}


def test_an_error_in_a_callback_ends_the_run_and_loses_nothing(tune, backend):
    class PeerLost(bw.Callback):
        def on_report(self, trial, metrics):
            if trial.id == 1:
                raise KeyError("oops")

    options = {"path": "run", "parallel": 1, "backend": backend}
    with pytest.raises(KeyError, match="oops"):
        tune(fn, {"x": bw.grid([1, 2])}, callbacks=[PeerLost()], **options)
    assert statuses(bw.load("run")) == ["completed", "paused"]
    assert statuses(tune(fn, {"x": bw.grid([1, 2])}, **options)) == ["completed"] * 2


def test_a_misspelt_hook_is_refused(tune):
    class Typo(bw.Callback):
        def on_trial_finished(self, trial):
            pass

    with pytest.raises(ValueError, match="Did you mean 'on_trial_finish'"):
        tune(fn, callbacks=[Typo()])
