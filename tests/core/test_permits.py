"""Steps and heartbeats that need no reply, and the recalls that make a worker ask again."""

import math
from random import Random

import pytest
from msgspec.structs import replace

import budwood as bw
from budwood.cli.files.sweep_file import HyperbandBracket
from budwood.core.retention.policy import Retention
from budwood.core.view import ViewProvider
from budwood.protocol.commands import (
    NO_PERMIT,
    HeartbeatReply,
    Permit,
    Recall,
    StepReply,
    WriteReport,
    WriteTrial,
)
from budwood.protocol.events import CapacityChanged, Heartbeat, Interrupted
from budwood.protocol.hosts import Host
from budwood.protocol.records import Report
from budwood.schedule.auto import AutoScheduler
from simulator.permits import PermitCheck
from tests.core.harness import Harness, only, the
from tests.core.test_groups import ask_for_membership, elastic_group, processes_of


class Watcher(bw.Scheduler):
    """Stops a trial at step 3."""

    def after_step(self, run, trial):
        return bw.Decision.stop("three") if trial.step == 3 else None


def report(run, trial_id, step, loss, **fields):
    """Report a step of a trial that has no state. Returns the core's commands."""
    return run.send(replace(run.step_event(trial_id, step, loss, resumable=False), **fields))


def permit_after(run, trial_id, step, loss, **fields):
    return the(report(run, trial_id, step, loss, **fields), StepReply).permit


def recalled(commands):
    return [recall.trial for recall in only(commands, Recall)]


def heartbeat(run, seconds=0):
    event = run.event(Heartbeat, elastic=True, samples=100 * seconds, seconds=seconds)
    return the(run.send(event), HeartbeatReply)


def test_a_permitted_step_is_only_recorded(monkeypatch):
    run = Harness(schedulers=(bw.ASHA(),))
    assert permit_after(run, 0, 1, 0.5) == Permit(until=3, unscored_until=math.inf)
    monkeypatch.delattr(ViewProvider, "for_question")
    monkeypatch.delattr(Retention, "save_threshold")
    commands = report(run, 0, 2, 0.4, waits=False)
    assert [type(command) for command in commands] == [WriteReport, WriteTrial]
    assert run.trial().scores == (0.4,)


@pytest.mark.parametrize(
    ("settings", "permit"),
    [
        ({}, Permit(math.inf, math.inf)),
        ({"max_steps": 5}, Permit(5, 5)),
        ({"total_steps": 21}, Permit(11, 11)),
        ({"schedulers": (Watcher(),)}, Permit(0, math.inf)),
        ({"schedulers": (bw.Target(0),)}, Permit(0, math.inf)),
        ({"schedulers": (bw.Plateau(4), bw.ASHA(min_steps=9))}, Permit(5, math.inf)),
        ({"ordered": True}, NO_PERMIT),
        ({"workers": (2, 2)}, Permit(math.inf, math.inf)),
        ({"workers": (1, 2)}, NO_PERMIT),
    ],
)
def test_a_permit_ends_at_the_first_step_that_may_need_a_decision(settings, permit):
    assert permit_after(Harness(**settings), 0, 1, 0.5) == permit


def test_a_rung_that_had_no_score_is_still_to_be_looked_at():
    run = Harness(schedulers=(HyperbandBracket(rungs=(2, 8)),))
    permit_after(run, 0, 1, 0.5)
    assert permit_after(run, 0, 2, None).until == 2


def test_the_end_of_the_run_recalls_each_attempt_once():
    run = Harness(trials=2, parallel=2)
    permit_after(run, 0, 1, 0.5)
    assert recalled(run.send(Interrupted("Ctrl-C"))) == [0, 1]
    assert recalled(report(run, 0, 2, 0.4, waits=False)) == []
    assert not the(report(run, 0, 3, 0.3), StepReply).go_on
    assert run.steps_in_history() == [1, 2, 3]


def test_a_longer_trial_moves_the_rungs_and_so_recalls_the_others():
    run = Harness(trials=2, parallel=2, schedulers=(AutoScheduler(),))
    assert permit_after(run, 0, 4, 0.5, max_steps=10).until == 10
    assert recalled(report(run, 1, 1, 0.4, max_steps=20)) == [0]
    assert permit_after(run, 0, 5, 0.5, max_steps=10).until == 8


def test_every_step_asks_once_the_rest_of_the_budget_may_be_for_the_leader():
    run = Harness(total_steps=37, schedulers=(AutoScheduler(),))
    assert permit_after(run, 0, 1, 0.5, max_steps=10).unscored_until == 4
    assert recalled(report(run, 0, 3, 0.5, waits=False)) == []
    assert permit_after(run, 0, 4, 0.5) == NO_PERMIT


@pytest.mark.parametrize("outcome", ["returned", "error"])
def test_a_recall_that_comes_too_late_neither_overdraws_the_budget_nor_leaves_a_gap(outcome):
    run = Harness(trials=2, parallel=2, total_steps=21)
    assert permit_after(run, 0, 1, 0.5).until == 6
    recalls = [recalled(report(run, 1, step, 0.5)) for step in range(1, 20)]
    assert recalls.count([0]) == 1
    for step in (2, 3, 4):
        report(run, 0, step, 0.5, waits=False)
    run.end(0, outcome, report=Report(5, {"loss": 0.1}, 1, 5, 0), returned_score=True)
    assert run.steps_in_history() == [1, 2]
    assert (run.trial().status, run.trial().scores) == ("stopped", (0.5,))


def test_a_trial_whose_steps_came_after_its_abort_is_not_completed():
    run = Harness(timeout=10)
    run.start()
    permit_after(run, 0, 1, 0.5)
    run.wait(10)
    report(run, 0, 2, 0.5, waits=False)
    run.end(0, "returned")
    assert (run.trial().status, run.steps_in_history()) == ("failed", [1])


def test_a_scheduler_that_decides_before_its_own_next_look_is_still_obeyed():
    class Hasty(Watcher):
        def next_look(self, run, trial):
            return 100

    run = Harness(schedulers=(Hasty(),))
    assert permit_after(run, 0, 2, 0.5).until == 100
    assert recalled(report(run, 0, 3, 0.5, waits=False)) == [0]
    assert not the(report(run, 0, 4, 0.5), StepReply).go_on


def test_a_new_rival_recalls_the_permits_of_the_median_rule():
    run = Harness(trials=2, parallel=2, schedulers=(bw.Median(),))
    assert permit_after(run, 0, 1, 0.5).until == math.inf
    assert recalled(run.start(1)) == [0]


@pytest.mark.parametrize(
    "scheduler",
    [bw.Median(min_trials=3), bw.Median(min_steps=4), bw.Plateau(3), bw.Plateau(3, min_delta=0.1)],
    ids=repr,
)
def test_no_permitted_step_would_have_been_stopped_whatever_the_order_of_the_reports(scheduler):
    rng = Random(0)
    run = Harness(trials=40, parallel=3, schedulers=(scheduler,))
    check = PermitCheck(run.core)
    permitted_until = {}
    levels = [rng.random() for _ in range(40)]
    unanswered = 0

    def send(event):
        commands = run.send(event)
        check.after_event(event, commands)
        permitted_until.update(dict.fromkeys(recalled(commands), 0))
        return commands

    while run.core.live:
        trial_id = rng.choice(list(run.core.live))
        if trial_id not in permitted_until:
            permitted_until.update(dict.fromkeys([trial_id, *recalled(run.start(trial_id))], 0))
        step = run.trial(trial_id).step + 1
        event = run.step_event(trial_id, step, levels[trial_id] + rng.random(), resumable=False)
        event.waits = step >= permitted_until[trial_id]
        unanswered += not event.waits
        replies = only(send(event), StepReply)
        for reply in replies:
            permitted_until[trial_id] = reply.permit.until
        if step == 10 or not all(reply.go_on for reply in replies):
            run.end(trial_id, "obeyed" if run.trial(trial_id).decision else "returned")
    assert unanswered > 40
    assert run.core.state.counts["stopped"] > 5


def test_a_heartbeat_needs_no_successor_until_the_run_ends():
    run = Harness()
    assert heartbeat(run) == HeartbeatReply(0, 1, halt=False, again=False)
    assert recalled(run.send(Interrupted("Ctrl-C"))) == [0]
    assert heartbeat(run).halt


def test_a_waiting_newcomer_has_the_present_leader_recalled():
    run = elastic_group(1, 2)
    assert not heartbeat(run).again
    run.end(0, "lost", process=0)
    ask_for_membership(run, 1)
    run.start(process=2)
    assert processes_of(ask_for_membership(run, 2, operations=None), Recall) == [1]


@pytest.mark.parametrize(
    ("settings", "slots_wanted"),
    [({"trials": 9, "parallel": 1}, 0), ({"trials": 1, "parallel": 3}, 0), ({"trials": 9}, 2)],
)
def test_a_group_asks_an_engine_for_a_worker_once_no_trial_can_start(settings, slots_wanted):
    run = Harness(hosts=(), workers=(2, 4), measures_growth=True, **{"parallel": 3} | settings)
    run.send(CapacityChanged((Host("a", 2),)))
    for process in range(2):
        run.start(process=process)
        ask_for_membership(run, process)
    assert len(run.core.demand().wanted) == 2 * slots_wanted
    heartbeat(run, seconds=0)
    heartbeat(run, seconds=1)
    assert len(run.core.demand().wanted) == (2 * slots_wanted or 1)


def test_a_group_sends_heartbeats_until_its_speed_is_measured():
    run = Harness(workers=(1, 2), measures_growth=True)
    run.start()
    ask_for_membership(run, 0)
    assert [heartbeat(run, seconds).again for seconds in (0, 0.2, 0.6)] == [True, True, False]
    assert run.core.processes == 2
