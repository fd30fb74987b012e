"""What the core does when an attempt is lost, raises, or takes too long."""

import pytest

from budwood.core.ending import EndKind
from budwood.core.trials.attempts import KILL_AFTER
from budwood.protocol.commands import Abort, Launch
from budwood.protocol.events import DriverStalled, HostLost, Interrupted
from budwood.protocol.hosts import Host
from tests.core.harness import Harness, discarded, launched, only, the, warnings


def test_a_lost_trial_restarts_from_its_checkpoint_and_forgets_the_later_steps():
    run = Harness()
    run.step(0, 1, 0.5)
    run.step(0, 2, 0.4, saved=False)
    commands = run.end(0, "lost", reason="killed")
    assert the(commands, Launch).checkpoint.step == 1
    assert warnings(commands) == ["killed; it resumes from step 1"]
    assert run.steps_in_history() == [1]
    assert run.trial().scores == (0.5,)


def test_a_trial_fails_when_its_restarts_are_used_up():
    run = Harness(restarts=1)
    assert launched(run.end(0, "lost", reason="killed")) == [(0, 2)]
    assert launched(run.end(0, "lost", reason="killed")) == []
    assert run.trial().status == "failed"
    assert run.trial().reason == "killed (2 times, with no checkpoint in between)"


def test_a_checkpoint_gives_a_trial_all_its_restarts_back():
    run = Harness(restarts=1)
    run.end(0, "lost")
    run.step(0, 1, 0.5)
    assert launched(run.end(0, "lost")) == [(0, 3)]


def test_a_fault_of_the_network_uses_up_no_restart():
    run = Harness(restarts=0)
    assert launched(run.end(0, "lost", by_network=True)) == [(0, 2)]
    assert run.trial().restarts == 0


@pytest.mark.parametrize("retries", [0, 2])
def test_an_error_is_retried_only_as_often_as_is_asked_for(retries):
    run = Harness(retries=retries)
    for _ in range(retries + 1):
        assert run.trial().status == "running"
        run.end(0, "error", reason="ValueError", error="Traceback")
    assert (run.trial().status, run.trial().error) == ("failed", "ValueError\n\nTraceback")
    assert (run.core.ending.kind, run.core.ending.culprit.id) == (EndKind.BROKEN, 0)


def test_a_run_ends_when_its_first_trials_all_fail():
    run = Harness(trials=50, first_failures=3)
    for trial_id in range(3):
        run.end(trial_id, "error")
    assert run.core.ending.reason == "the first 3 trials all failed"


def test_a_run_in_which_a_trial_has_worked_outlives_its_failures():
    run = Harness(trials=50, first_failures=3)
    run.complete(0, 0.5)
    for trial_id in range(1, 6):
        assert launched(run.end(trial_id, "error")) == [(trial_id + 1, 1)]


def test_a_failed_trial_is_run_again_only_on_request():
    run = Harness()
    run.end(0, "error")
    assert launched(run.continue_run()) == []
    assert launched(run.continue_run(retry_failed=True)) == [(0, 2)]
    assert run.trial().error is None


def trial_that_restarts_from_its_second_step():
    run = Harness()
    run.step(0, 1, 0.5)
    run.step(0, 2, 0.4)
    assert the(run.end(0, "lost"), Launch).checkpoint.step == 2
    return run


def test_a_damaged_checkpoint_is_removed_and_the_one_before_is_used():
    run = trial_that_restarts_from_its_second_step()
    commands = run.end(0, "damaged checkpoint")
    assert discarded(commands) == ["0-1-2"]
    assert the(commands, Launch).checkpoint.step == 1


def test_an_unreadable_checkpoint_is_tried_three_times_and_kept():
    run = trial_that_restarts_from_its_second_step()
    launches = [the(run.end(0, "unreadable checkpoint"), Launch) for _ in range(3)]
    assert [launch.checkpoint.step for launch in launches] == [2, 2, 1]
    assert "0-1-2" in run.kept


def test_a_trial_gives_up_its_later_steps_only_once_an_earlier_start_makes_progress():
    run = trial_that_restarts_from_its_second_step()
    assert the(run.end(0, "unusable checkpoint"), Launch).checkpoint.step == 1
    assert run.trial().scores == (0.4,)
    run.step(0, 2, 0.45)
    assert run.trial().scores == (0.45,)
    assert run.steps_in_history() == [1, 2]


def test_a_storage_error_ends_the_run_and_fails_no_trial():
    run = Harness(trials=2)
    assert launched(run.end(0, "storage", reason="the disk is full")) == []
    assert (run.core.ending.kind, run.core.ending.reason) == (EndKind.STORAGE, "the disk is full")
    assert run.trial().status == "pending"


def test_a_trial_on_a_lost_host_goes_on_elsewhere():
    run = Harness(hosts=(Host("a", 1), Host("b", 1)))
    assert the(run.first_commands, Launch).host == "a"
    run.send(HostLost("a"))
    assert the(run.end(0, "lost"), Launch).host == "b"


def test_a_step_that_takes_too_long_is_aborted_and_then_killed():
    run = Harness(step_timeout=10)
    run.start()
    assert run.core.deadline == 10
    assert only(run.wait(9), Abort) == []
    assert not the(run.wait(1), Abort).kill
    assert the(run.wait(KILL_AFTER), Abort).kill
    run.end(0, "lost")
    assert run.trial().status == "failed"
    assert run.trial().reason == "no step ended for 10 s (step_timeout)"


def test_a_stall_of_the_driver_counts_against_no_limit():
    run = Harness(step_timeout=10)
    run.start()
    run.now += 60
    assert only(run.send(DriverStalled(55)), Abort) == []
    assert run.core.deadline == 65


def test_an_attempt_that_outlasts_the_grace_of_an_ending_run_is_aborted_but_does_not_fail():
    run = Harness(grace=5)
    run.start()
    run.send(Interrupted("interrupted by SIGTERM"))
    assert not the(run.wait(5), Abort).kill
    run.end(0, "lost")
    assert (run.trial().status, run.trial().restarts) == ("pending", 0)
