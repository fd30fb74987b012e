import random

import numpy as np
import pytest

import budwood as bw
from budwood.store import syncer
from tests.helpers import checkpoints_kept, checkpoints_on_disk, note, notes, statuses, wait_for


def wander(config):
    state = {"step": 0}
    for _ in bw.steps(9, state=state):
        state["step"] += 1
        state["loss"] = config["x"] + random.random()
        bw.report(loss=state["loss"])


@pytest.mark.slow_except("best")
@pytest.mark.parametrize("score", ["best", "last"])
def test_the_disk_is_bounded_and_every_checkpoint_is_its_own_steps(tune, score):
    class Watch(bw.Callback):
        most = 0

        def on_trial_start(self, trial):
            self.most = max(self.most, len(checkpoints_kept("run")))

    watch = Watch()
    options = {"keep_checkpoints": 2, "max_paused": 3, "parallel": 2, "callbacks": [watch]}
    space = {"x": bw.uniform(0, 1)}
    run = tune(wander, space, trials=80, scheduler=bw.ASHA(), score=score, path="run", **options)
    assert 0 < watch.most <= 2 * 2 + 3 * 2 + 2 * 3
    assert statuses(run).count("paused") <= 3
    assert run.best.checkpoint is not None
    kept = set()
    for trial in run.trials:
        if trial.checkpoint:
            assert trial.checkpoint.load()["state"] == {"step": trial.step, "loss": trial.score}
        if trial.status == "paused":
            assert trial.latest_checkpoint.load()["state"]["step"] == len(trial.history)
        kept |= {c.path.name for c in (trial.checkpoint, trial.latest_checkpoint) if c}
    assert sorted(kept) == checkpoints_on_disk("run")


def test_beyond_the_cap_the_least_promising_paused_trial_is_stopped(tune):
    class PauseAll(bw.Scheduler):
        def after_step(self, run, trial):
            return bw.Decision.pause("wait")

    run = tune(wander, {"x": bw.grid([20, 40, 10, 30])}, scheduler=PauseAll(), max_paused=2)
    assert statuses(run) == ["paused", "stopped", "paused", "stopped"]
    assert "least promising of more than max_paused=2" in run.trials[1].reason


def test_the_best_has_its_checkpoint_when_a_better_trial_fails_later(tune):
    def fn(config):
        state = {}
        for step in bw.steps(4, state=state):
            state["step"] = step
            bw.report(loss=config["x"] + abs(step - 1))
            assert config["x"] > 0 or step < 3

    run = tune(fn, {"x": bw.grid([0, 5, 6])}, keep_checkpoints=1, ordered=True, parallel=3)
    assert (run.trials[0].status, run.best.id) == ("failed", 1)
    assert run.best.checkpoint.load() == {"state": {"step": 1}}


def test_a_checkpoint_function_is_called_only_when_one_is_wanted(tune):
    def fn(config):
        for step, loss in enumerate([5, 4, 6, 7, 3, 8, 9]):

            def state(step=step):
                note("saves", (config["x"], step))
                return {"step": step}

            bw.report(loss=config["x"] + loss, checkpoint=state)

    run = tune(fn, {"x": bw.grid([0, 10])}, keep_checkpoints=1, parallel=1)
    assert notes("saves") == ["(0, 0)", "(0, 1)", "(0, 4)", "(0, 6)"]
    assert run.best.checkpoint.load() == {"step": 4}
    assert run.best.latest_checkpoint.load() == {"step": 6}


def test_a_long_trial_is_saved_on_a_timer(train):
    def fn(config):
        for _ in bw.steps(4, state={}):
            bw.report(saved=len(checkpoints_kept(config["path"])))

    # A job always saves the step before its last.
    for seconds, expected in ((1000, [0, 0, 0, 1]), (0, [0, 1, 2, 2])):
        path = f"job{seconds}"
        job = train(fn, {"path": path}, path=path, checkpoint_every=seconds)
        assert [entry["saved"] for entry in job.history] == expected


def test_large_checkpoints_that_were_let_go_do_not_pile_up(train, monkeypatch):
    def fn(config):
        for step in range(6):
            bw.report(checkpoint={"weights": np.full(100_000, step)})
            wait_for(lambda: len(checkpoints_on_disk("job")) <= 3)

    monkeypatch.setattr(syncer, "_LINGER_SECONDS", 1000)
    monkeypatch.setattr(syncer, "_MAX_LINGERING_BYTES", 1_000_000)
    assert train(fn, path="job").checkpoint.load()["weights"][0] == 5
