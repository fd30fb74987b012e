"""When a real worker waits for the driver, and when it does not."""

import time
from collections import Counter

import numpy as np
import pytest

import budwood as bw
from budwood.core.machine import Core
from budwood.protocol.events import CheckpointSaved, Heartbeat, StepReported


@pytest.fixture
def heard(monkeypatch):
    """The events that the core gets."""
    events = []
    handle = Core.handle

    def note_and_handle(core, event, now):
        events.append(event)
        return handle(core, event, now)

    monkeypatch.setattr(Core, "handle", note_and_handle)
    return events


def steps_that_waited(heard):
    return [each.report.step for each in heard if isinstance(each, StepReported) and each.waits]


def test_slow_steps_wait_only_at_the_rungs(train, heard):
    def fn(config):
        for _ in range(5):
            time.sleep(0.02)
            bw.report(loss=1)

    train(fn, minimize="loss", scheduler=bw.ASHA())
    assert steps_that_waited(heard) == [1, 3]


def test_a_quick_trial_gets_only_so_far_ahead_of_the_driver(train, heard):
    def fn(config):
        for _ in range(250):
            bw.report(loss=1)

    assert len(train(fn).history) == 250
    assert steps_that_waited(heard) == [1, 102, 203]


def test_the_best_step_is_saved_and_waits_for_its_commit(train, heard):
    def fn(config):
        state = {}
        for index in bw.steps(6, state=state):
            state["step"] = index + 1
            bw.report(loss=[3, 4, 1, 2, 2, 2][index])

    job = train(fn, minimize="loss")
    assert steps_that_waited(heard) == [1, 3, 5, 6]  # The last two steps are always saved.
    assert job.checkpoint.load()["state"] == {"step": 3}


def test_a_step_that_takes_its_score_back_lets_a_later_step_be_saved_as_the_best(train):
    def fn(config):
        for step, loss in [(1, 1), (1, 5), (2, 3), (3, 4)]:
            bw.report(loss=loss, step=step, checkpoint=lambda step=step: {"step": step})

    job = train(fn, minimize="loss")
    assert (job.score, job.checkpoint.load()) == (3, {"step": 2})


def test_a_trial_with_a_permit_hears_that_the_time_is_up(tune, heard):
    def fn(config):
        for _ in range(90):
            time.sleep(0.1)
            bw.report(loss=1)

    [trial] = tune(fn, {"x": bw.grid([1])}, seconds=0.55).trials
    assert trial.status == "stopped"
    assert steps_that_waited(heard) == [1, len(trial.history)]


def test_a_long_step_sends_one_heartbeat_and_another_when_it_is_to_halt(tune, heard):
    def fn(config):
        for _ in bw.steps(1, state={}):
            for batch in bw.batches(np.arange(10_000), batch_size=1):
                time.sleep(0.01 * len(batch.data))

    [trial] = tune(fn, {"x": bw.grid([1])}, seconds=1.1).trials
    counts = Counter(map(type, heard))
    assert (trial.status, counts[CheckpointSaved]) == ("paused", 1)
    assert counts[Heartbeat] <= 2
