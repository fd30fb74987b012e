"""A strategy from outside Budwood gets groups, checkpoints, pauses and recovery for nothing."""

import os
import signal

import numpy as np
import pytest

import budwood as bw
from tests.helpers import PauseEveryStep, first_time, note, notes
from tests.strategies.local_sgd import LocalSGD

TARGETS = np.arange(8.0) ** 2
STEPS = 4
TWO_WORKERS = {"strategy": LocalSGD(), "workers": 2, "cpus": 0.2}


def descend(weight, targets, rate):
    """This update is not linear, so averaging once a step differs from averaging every batch."""
    weight -= rate * np.cbrt(weight - targets.mean())


def fit(config, kills_a_worker=False):
    weight = np.zeros(1)
    steps = bw.steps(STEPS, weight=weight)
    if bw.context().world_rank == 0:
        note("first steps", STEPS - len(steps))
    for step in steps:
        # The copies are averaged after a step's reports, so no score can be that of the checkpoint.
        bw.report(loss=abs(weight[0] - TARGETS.mean()))
        for batch in bw.batches(TARGETS, batch_size=4, shuffle=False):
            descend(weight, batch.data, config["rate"])
            is_victim = kills_a_worker and step == 2 and bw.context().world_rank == 1
            if is_victim and first_time("killed"):
                os.kill(os.getpid(), signal.SIGKILL)


def local_sgd_by_hand(rate, steps=STEPS):
    weight = np.zeros(1)
    for _ in range(steps):
        copies = [weight.copy(), weight.copy()]
        for batch in TARGETS.reshape(2, 4):
            for copy, targets in zip(copies, batch.reshape(2, 2), strict=True):
                descend(copy, targets, rate)
        weight = np.mean(copies, axis=0)
    return weight


@pytest.mark.parametrize("kills_a_worker", [False, True])
def test_local_sgd_gives_the_weights_that_it_gives_by_hand(train, kills_a_worker):
    arguments = {"kills_a_worker": kills_a_worker}
    job = train(fit, {"rate": 1}, args=arguments, checkpoint_every=0, **TWO_WORKERS)
    assert job.checkpoint.load()["weight"] == local_sgd_by_hand(rate=1)
    assert notes("first steps") == (["0", "2"] if kills_a_worker else ["0"])


def test_trials_under_local_sgd_are_paused_and_continued(tune):
    space = {"rate": bw.grid([1.2, 0.3])}
    run = tune(fit, space, scheduler=PauseEveryStep(), parallel=1, **TWO_WORKERS)
    assert set(notes("first steps")) >= {"0", "1", "2", "3"}
    for trial in run.trials:
        with pytest.warns(UserWarning, match="'weight' changed after step 4 had reported"):
            checkpoint = trial.latest_checkpoint
        expected = local_sgd_by_hand(trial.config["rate"], checkpoint.step)
        assert checkpoint.load()["weight"] == expected
