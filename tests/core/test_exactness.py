"""Which trials are marked as inexact, and which trials may be paused."""

from dataclasses import dataclass

import pytest
from msgspec.structs import replace

import budwood as bw
from budwood.protocol.commands import Launch
from budwood.protocol.events import WentOnInexactly
from budwood.protocol.records import CheckpointRecord, Position
from tests.core.harness import Harness, only, the, warnings

STREAM = ("stream",)


@pytest.mark.parametrize("unsaved", [(), ("stream", "env")])
def test_a_trial_is_inexact_once_it_goes_on_from_an_incomplete_checkpoint(unsaved):
    run = Harness()
    run.step(0, 1, 0.5, unsaved=unsaved)
    assert run.trial().inexact is None
    run.end(0, "lost", reason="it was killed")
    expected = (
        "'stream', 'env' could not be saved, and training went on from the checkpoint at step 1"
    )
    assert run.trial().inexact == (expected if unsaved else None)


def test_a_trial_that_starts_from_an_incomplete_checkpoint_of_another_run_is_inexact():
    origin = CheckpointRecord("start-1", Position(4, 1, 7), "a", 0, True, unsaved=STREAM)
    assert Harness(origin=origin).trial().inexact.endswith("from the checkpoint in step 5")


@pytest.mark.parametrize(("workers", "process"), [(None, 0), ((2, 2), 1)])
def test_any_process_can_mark_its_trial_and_the_first_reason_stays(workers, process):
    run = Harness(workers=workers)
    for reason in ("the cause", "a consequence"):
        run.send(run.event(WentOnInexactly, process=process, reason=reason))
    assert run.trial().inexact == "the cause"


@dataclass
class FromTheLastTrial(bw.Scheduler):
    """Starts each trial from the one before it."""

    inherit: str

    def on_room(self, run):
        donor = run.trials[-1] if run.trials else None
        config = {"x": len(run.trials)}
        suggestion = bw.Suggestion(config, start_from=donor, inherit=self.inherit, offer=True)
        return bw.Decision.start(suggestion)


@pytest.mark.parametrize("inherit", ["state", "weights"])
def test_a_copy_of_an_incomplete_checkpoint_is_inexact_and_a_warm_start_is_not(inherit):
    run = Harness(trials=2, schedulers=(FromTheLastTrial(inherit),))
    run.step(0, 1, 0.5, unsaved=STREAM)
    run.end(0, "returned")
    assert run.trial(0).inexact is None
    assert (run.trial(1).inexact is not None) == (inherit == "state")


def test_all_copies_of_an_inexact_trial_name_that_ancestor():
    run = Harness(trials=3, schedulers=(FromTheLastTrial("state"),))
    run.send(run.event(WentOnInexactly, reason="'env' was lost"))
    for trial_id in (0, 1):
        run.step(trial_id, trial_id + 1, 0.5)
        run.end(trial_id, "returned")
    for trial_id in (1, 2):
        assert run.trial(trial_id).inexact == "'env' was lost (in its ancestor, trial 0)"


@pytest.mark.parametrize("told_by", ["the checkpoint", "the worker"])
def test_inexact_retraining_gives_the_checkpoint_a_caveat_and_the_trial_no_mark(told_by):
    run = Harness()
    run.step(0, 1, 0.5, unsaved=STREAM if told_by == "the checkpoint" else ())
    run.send(replace(run.step_event(0, 2, 0.1, saved=False), is_left_unsaved=True))
    run.step(0, 3, 0.3)
    assert the(run.end(0, "returned"), Launch).checkpoint.step == 1
    if told_by == "the worker":
        run.send(run.event(WentOnInexactly, reason="'stream' could not be restored"))
    run.step(0, 2, 0.1)
    commands = run.end(0, "obeyed")
    assert "was inexact ('stream' could not be" in run.trial().at_score.caveat
    assert warnings(commands) == [run.trial().at_score.caveat]
    assert not only(commands, Launch)
    assert run.trial().inexact is None
