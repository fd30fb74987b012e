"""Which checkpoints the core keeps, and which it has removed. `test_retention` uses real runs."""

import math

from msgspec.structs import replace

from budwood.core.retention.repair import Findings
from budwood.protocol.commands import Launch
from budwood.protocol.events import CheckpointSaved
from tests.core.harness import Harness, discarded, launched, the


def test_a_running_trial_keeps_its_best_its_latest_and_one_to_fall_back_on():
    run = Harness()
    for step, loss in enumerate([0.5, 0.1, 0.6, 0.7, 0.8], start=1):
        run.step(0, step, loss)
    assert run.kept == {"0-1-2", "0-1-4", "0-1-5"}
    run.end(0, "returned")
    assert run.kept == {"0-1-2", "0-1-5"}


def test_only_the_best_finished_trials_keep_their_checkpoints():
    run = Harness(trials=4, keep_checkpoints=2)
    for trial_id, loss in enumerate([0.3, 0.2, 0.9, 0.1]):
        run.complete(trial_id, loss)
    assert run.kept == {"1-1-1", "3-1-1"}


def test_a_trial_need_save_only_the_steps_that_could_be_among_the_best():
    run = Harness(trials=2, keep_checkpoints=1)
    assert the(run.first_commands, Launch).save_threshold == math.inf
    assert the(run.complete(0, 0.3), Launch).save_threshold == math.nextafter(0.3, math.inf)
    assert run.step(1, 1, 0.2).save_threshold == 0.2


def test_a_failed_trial_keeps_its_work():
    run = Harness(trials=2, keep_checkpoints=1)
    run.complete(0, 0.1)
    run.step(1, 1, 0.9)
    run.end(1, "error")
    assert run.kept == {"0-1-1", "1-1-1"}


def report_with_pending_checkpoint(run, step, loss):
    pending = run.checkpoint(0, step, committed=False)
    run.send(replace(run.step_event(0, step, loss, saved=False), checkpoint=pending))


def test_nothing_is_removed_until_a_pending_checkpoint_is_written():
    run = Harness()
    run.step(0, 1, 0.5)
    run.step(0, 2, 0.4)
    report_with_pending_checkpoint(run, 3, 0.3)
    assert run.kept == {"0-1-1", "0-1-2", "0-1-3"}
    run.send(run.event(CheckpointSaved, checkpoint=run.checkpoint(0, 3)))
    assert run.kept == {"0-1-2", "0-1-3"}


def test_a_pending_checkpoint_is_given_up_with_its_worker():
    run = Harness()
    run.step(0, 1, 0.5)
    report_with_pending_checkpoint(run, 2, 0.4)
    assert the(run.end(0, "lost"), Launch).checkpoint.step == 1
    assert run.kept == {"0-1-1"}


def test_a_winner_whose_best_step_was_not_saved_is_trained_up_to_that_step_again():
    run = Harness()
    run.step(0, 1, 0.5)
    run.send(replace(run.step_event(0, 2, 0.1, saved=False), is_left_unsaved=True))
    run.step(0, 3, 0.4)
    launch = the(run.end(0, "returned"), Launch)
    assert (launch.is_retraining, launch.checkpoint.step) == (True, 1)
    assert run.core.ending is None

    assert not run.step(0, 2, 0.1).go_on
    assert launched(run.end(0, "obeyed")) == []
    trial = run.trial()
    assert (trial.status, trial.at_score.id, trial.at_score.caveat) == ("completed", "0-2-2", None)
    assert run.steps_in_history() == [1, 2, 3]
    assert run.core.ending is not None


def test_a_skipped_checkpoint_outlives_a_successor_that_a_power_cut_has_damaged():
    run = Harness()
    run.start()
    run.step(0, 1, loss=2)
    run.step(0, 2, loss=1)
    unreadable = run.trial().latest
    for _ in range(3):  # The trial goes back to an earlier checkpoint only after several tries.
        commands = run.end(0, "unreadable checkpoint", reason="I/O error", resumable=True)
        run.start()
    assert the(commands, Launch).checkpoint.step == 1
    run.step(0, 2, loss=1)
    successor = run.trial().latest
    assert unreadable.id not in run.kept

    findings = Findings(
        damaged=frozenset([successor.id]), whole=(unreadable,), released=frozenset([unreadable.id])
    )
    assert discarded(run.continue_run(findings)) == [successor.id]
    run.start()
    assert unreadable.id in discarded(run.send(run.step_event(0, 2, loss=1)))


def test_a_winner_keeps_the_checkpoint_that_retraining_has_made():
    """One lucky repeat leads all through the run, but the final ranking is cautious about it."""
    run = Harness(trials=6, repeats=2, keep_checkpoints=1)
    for trial_id, loss in enumerate([1, 9, 2, 3, 2.4]):
        run.complete(trial_id, loss)
    assert launched(run.end(5, "error")) == [(2, 2)]
    run.complete(2, 2)
    assert run.core.ending is not None
    assert run.trial(2).at_score.id in run.kept

    assert launched(run.continue_run()) == []
    assert run.trial(2).at_score.id in run.kept

    run.continue_run(trials=8)
    run.complete(6, 0)
    run.complete(7, 0)
    assert run.trial(2).checkpoints == ()
