"""How the core takes events in: those that it has no handler for, stale ones, and its queries."""

import pytest

from budwood.core.ending import EndCause, EndKind
from budwood.protocol import events
from budwood.protocol.commands import StepReply
from budwood.protocol.events import (
    AttemptEvent,
    CapacityChanged,
    Event,
    HostLost,
    Interrupted,
    WarningIssued,
)
from budwood.protocol.hosts import Host
from budwood.protocol.records import Resources
from tests.core.harness import Harness, launched, only, the, warnings


class NewRunEvent(Event):
    pass


class NewAttemptEvent(AttemptEvent):
    pass


@pytest.mark.parametrize("workers", [None, (2, 2)])
@pytest.mark.parametrize("event", [NewRunEvent(), NewAttemptEvent(0, 1, 0, 0)])
def test_an_event_with_no_handler_is_an_error(event, workers):
    run = Harness(workers=workers)
    with pytest.raises(TypeError, match=f"no handler for {type(event).__name__}"):
        run.send(event)


def test_an_event_that_only_a_group_sends_is_an_error_from_a_lone_process():
    run = Harness()
    with pytest.raises(TypeError, match="no handler for MembershipRequest"):
        run.send(run.event(events.MembershipRequest, operations=0))


def test_an_event_that_arrives_twice_counts_once():
    run = Harness()
    event = run.step_event(0, 1, 0.5)
    assert the(run.send(event), StepReply).go_on
    assert run.send(event) == []
    assert run.steps_in_history() == [1]


def test_an_event_of_an_earlier_attempt_is_dropped():
    run = Harness()
    late = run.step_event(0, 1, 0.5)
    assert launched(run.end(0, "lost")) == [(0, 2)]
    assert run.send(late) == []
    assert run.trial().step == 0


def test_an_event_of_a_trial_that_has_ended_is_dropped():
    run = Harness(trials=2)
    run.complete(0, 0.5)
    assert run.end(0, "lost") == []
    assert run.trial(0).status == "completed"


def test_a_warning_is_shown_once():
    run = Harness(trials=2, parallel=2)
    assert warnings(run.send(run.event(WarningIssued, 0, text="careful"))) == ["careful"]
    assert warnings(run.send(run.event(WarningIssued, 1, text="careful"))) == []


@pytest.mark.parametrize(
    ("event", "kind", "cause"),
    [
        (Interrupted("any words"), EndKind.INTERRUPTED, EndCause.OTHER),
        (Interrupted("any words", by_request=True), EndKind.INTERRUPTED, EndCause.ASKED_TO_STOP),
        (Interrupted("any words", by_storage=True), EndKind.STORAGE, EndCause.OTHER),
    ],
)
def test_an_interruption_has_a_typed_cause_whatever_its_text(event, kind, cause):
    run = Harness()
    run.send(event)
    assert run.core.ending is None
    run.end(0, "obeyed")
    assert (run.core.ending.kind, run.core.ending.cause) == (kind, cause)


def test_a_run_with_no_hosts_asks_for_room_and_starts_when_it_has_some():
    run = Harness(hosts=(), trials=5, parallel=3)
    assert launched(run.first_commands) == []
    assert run.core.ending is None
    assert run.core.demand().wanted == [Resources()] * 3
    assert launched(run.send(CapacityChanged((Host("a", 2),)))) == [(0, 1), (1, 1)]
    assert run.core.demand().wanted == [Resources()]


def test_asking_for_the_demand_changes_nothing():
    def demand_after_a_loss_of_spare_room(asks_in_between):
        run = Harness(hosts=(), trials=5, parallel=3, total_steps=1)
        run.send(CapacityChanged((Host("a", 1), Host("b", 1))))
        if asks_in_between:
            run.core.demand()
        run.send(HostLost("b"))
        return run.core.demand()

    assert demand_after_a_loss_of_spare_room(True) == demand_after_a_loss_of_spare_room(False)


def test_an_ordered_run_replies_in_turn_however_the_steps_arrive():
    run = Harness(trials=2, parallel=2, ordered=True)
    assert only(run.send(run.step_event(1, 1, 0.5)), StepReply) == []
    replies = only(run.send(run.step_event(0, 1, 0.5)), StepReply)
    assert [reply.trial for reply in replies] == [0, 1]


def test_an_ordered_run_redoes_lost_steps_out_of_turn():
    run = Harness(trials=2, parallel=2, ordered=True)
    run.step(0, 1, 0.5, saved=False)
    run.end(0, "lost")
    # It is the turn of trial 1, whose step waits until trial 0 is back where it was.
    assert only(run.send(run.step_event(1, 1, 0.5)), StepReply) == []
    replies = only(run.send(run.step_event(0, 1, 0.5)), StepReply)
    assert [reply.trial for reply in replies] == [0, 1]
    assert run.core.state.steps_done == 2
