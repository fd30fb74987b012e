"""Which trials are marked as inexact, and which trials may be paused."""

from dataclasses import dataclass
from functools import partial

import pytest
from msgspec.structs import replace

import budwood as bw
from budwood.protocol.commands import Abort, Launch, StepReply
from budwood.protocol.events import CheckpointSaved, Interrupted, WentOnInexactly
from budwood.protocol.records import CheckpointRecord, Position
from budwood.schedule.auto import AutoScheduler
from tests.core.harness import Harness, only, the, warnings
from tests.helpers import PauseEveryStep

STREAM = ("stream",)


@pytest.mark.parametrize("unsaved", [(), ("stream", "env")])
def test_a_trial_is_inexact_once_it_goes_on_from_an_incomplete_checkpoint(unsaved):
    run = Harness()
    run.step(0, 1, 0.5, unsaved=unsaved)
    assert run.trial().inexact is None
    run.end(0, "lost", reason="it was killed")
    expected = (
        "'stream', 'env' could not be saved, and training resumed from the checkpoint at step 1"
    )
    assert run.trial().inexact == (expected if unsaved else None)


@pytest.mark.parametrize("outcome", ["unusable checkpoint", "damaged checkpoint"])
def test_a_trial_that_does_all_its_steps_again_is_exact_again(outcome):
    run = Harness()
    run.step(0, 1, 0.5, unsaved=STREAM)
    run.end(0, "lost", reason="it was killed")
    assert run.trial().inexact is not None
    assert the(run.end(0, outcome, reason="it is of no use"), Launch).checkpoint is None
    run.step(0, 1, 0.5, unsaved=STREAM)
    assert run.trial().inexact is None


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


def test_retraining_reads_a_checkpoint_three_times_whatever_the_restarts():
    run = Harness(restarts=0)
    run.step(0, 1, 0.5)
    run.send(replace(run.step_event(0, 2, 0.1, saved=False), is_left_unsaved=True))
    run.step(0, 3, 0.3)
    run.end(0, "returned")
    for _ in range(2):
        assert the(run.end(0, "unreadable checkpoint", reason="EIO"), Launch).is_retraining
    [warning] = warnings(run.end(0, "unreadable checkpoint", reason="EIO"))
    assert warning.endswith("could not be trained again: EIO")


# Pauses.


def auto(**settings):
    return Harness(schedulers=(AutoScheduler(),), max_steps=8, trials=20, **settings)


def incomplete_step(run, trial_id, step, loss, how, process=0):
    """Report a step of a function that cannot save "stream". Returns the reply that counts."""
    event = run.step_event(trial_id, step, loss, saved=False, process=process)
    if how != "after the reply":
        committed = how == "with the report"
        checkpoint = run.checkpoint(trial_id, step, committed=committed, unsaved=STREAM)
        event = replace(event, checkpoint=checkpoint)
    reply = the(run.send(event), StepReply)
    if how == "after the reply" and reply.needs_whole_state:
        return the(ask_again(run, trial_id, step, process), StepReply)
    return reply


def ask_again(run, trial_id, step, process=0):
    checkpoint = run.checkpoint(trial_id, step, unsaved=STREAM)
    fields = {"checkpoint": checkpoint, "waits": True}
    return run.send(run.event(CheckpointSaved, trial_id, process=process, **fields))


WAYS_TO_SAVE = ["with the report", "pending", "after the reply"]


def test_the_default_scheduler_pauses_its_first_trial_if_the_state_is_whole():
    run = auto()
    assert not run.step(0, 1, 0.5).go_on
    run.end(0, "obeyed")
    assert run.trial().status == "paused"


@pytest.mark.parametrize("how", WAYS_TO_SAVE)
@pytest.mark.parametrize("ordered", [False, True])
def test_a_good_trial_goes_on_if_its_pause_would_lose_a_variable(how, ordered):
    run = auto(ordered=ordered)
    assert incomplete_step(run, 0, 1, 0.5, how).go_on
    assert run.step(0, 2, 0.4, saved=False).go_on
    assert (run.trial().decision, run.trial().inexact) == (None, None)


@pytest.mark.parametrize("how", ["with the report", "after the reply"])
def test_the_default_scheduler_then_decides_as_for_a_function_with_no_state(how):
    def outcomes(report):
        run = auto(ordered=True)
        for trial_id in range(20):
            step = 1
            while report(run, trial_id, step, (trial_id * 7 + 5) % 20 + 1 / step).go_on:
                step += 1
            run.end(trial_id, "obeyed")
        return [(run.trial(each).status, run.trial(each).step) for each in range(20)]

    stateless = outcomes(partial(Harness.step, resumable=False))
    assert {status for status, _ in stateless} == {"completed", "stopped"}
    assert outcomes(partial(incomplete_step, how=how)) == stateless


@pytest.mark.parametrize("how", WAYS_TO_SAVE)
def test_a_scheduler_that_insists_on_a_pause_stops_the_trial(how):
    run = Harness(schedulers=(PauseEveryStep(),))
    assert not incomplete_step(run, 0, 1, 0.5, how).go_on
    if how == "pending":
        run.send(run.event(CheckpointSaved, checkpoint=run.checkpoint(0, 1, unsaved=STREAM)))
    run.end(0, "obeyed")
    assert run.trial().status == "stopped"
    assert run.trial().reason == (
        "a test of pausing; it cannot be paused, as 'stream' could not be saved"
    )


def test_a_kill_after_the_save_does_not_bring_the_pause_back():
    run = auto()
    incomplete_step(run, 0, 1, 0.5, "after the reply")
    assert the(run.continue_run(), Launch).trial == 0
    assert run.trial().inexact is not None


@pytest.mark.parametrize("code_changed", [False, True])
def test_a_continued_run_tries_to_pause_again_only_if_the_code_has_changed(code_changed):
    run = auto(ordered=True)
    incomplete_step(run, 0, 1, 0.5, "after the reply")
    run.continue_run(code_changed=code_changed)
    run.continue_run(code_changed=False)
    assert run.step(0, 2, 0.4).go_on != code_changed


def test_a_new_leader_gets_the_reply_that_called_the_pause_off():
    run = auto(workers=(2, 2))
    assert incomplete_step(run, 0, 1, 0.5, "after the reply").go_on
    reply = run.step(0, 1, 0.5, saved=False, process=1)
    assert (reply.go_on, reply.process_number) == (True, 1)


def test_a_member_of_a_population_is_paused_all_the_same():
    run = Harness(schedulers=(PauseEveryStep(),), population=1)
    reply = run.step(0, 1, 0.5, unsaved=STREAM)
    assert not (reply.go_on or reply.needs_whole_state)
    assert the(run.end(0, "obeyed"), Launch).checkpoint.step == 1
    assert run.trial().inexact is not None


def test_an_interrupted_trial_keeps_what_it_could_save():
    run = auto()
    run.step(0, 1, 0.5, saved=False)
    run.send(Interrupted("by Ctrl-C"))
    assert not the(ask_again(run, 0, 1), StepReply).go_on
    run.end(0, "obeyed")
    assert (run.trial().status, run.trial().inexact) == ("paused", None)
    assert the(run.continue_run(), Launch).checkpoint.step == 1
    assert run.trial().inexact is not None


@pytest.mark.parametrize("insists", [False, True])
def test_a_pause_is_called_off_even_if_its_attempt_is_aborted_before_the_save(insists):
    run = Harness(schedulers=(PauseEveryStep(),), grace=0) if insists else auto(grace=0)
    assert run.step(0, 1, 0.5, saved=False).needs_whole_state
    assert the(run.send(Interrupted("by Ctrl-C")), Abort)
    assert not the(ask_again(run, 0, 1), StepReply).go_on
    run.end(0, "obeyed")
    assert run.trial().decision is None
    if insists:
        assert run.trial().status == "stopped"
    else:
        assert the(run.continue_run(), Launch).trial == 0
        assert run.trial().inexact is not None


class StartsATrialAfterTheFirstStep(PauseEveryStep):
    def on_room(self, run):
        return bw.Decision.wait("it is too early") if run.trials and not run.steps_done else None


def test_an_ordered_run_starts_nothing_while_a_pause_may_yet_be_called_off():
    run = Harness(schedulers=(StartsATrialAfterTheFirstStep(),), trials=2, parallel=2, ordered=True)
    assert not only(run.send(run.step_event(0, 1, 0.5, saved=False)), Launch)
    assert the(ask_again(run, 0, 1), Launch).trial == 1
