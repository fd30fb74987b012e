"""Attempts that have several processes: all-reduce groups, and groups with parameter servers."""

import pytest
from msgspec.structs import replace

from budwood.protocol.commands import Abort, Launch, Membership, StepReply, WriteReport
from budwood.protocol.events import MembershipRequest, RankReported, Resized, WorkersChanged
from budwood.protocol.hosts import Host
from budwood.protocol.records import Report, Resources
from tests.core.harness import Harness, launched, only, the, warnings


def ask_for_membership(run, process, operations=0):
    """The process stands between two batches of an elastic loop."""
    fields = {"operations": operations, "elastic": True, "at_gap": True}
    return run.send(run.event(MembershipRequest, process=process, **fields))


def elastic_group(least, most, **settings):
    """Returns a run whose one trial has all its workers in their training loop."""
    run = Harness(workers=(least, most), **settings)
    for process in range(most):
        run.start(process=process)
        ask_for_membership(run, process)
    return run


def processes_of(commands, kind):
    return [command.process_number for command in only(commands, kind)]


def test_each_rank_of_a_fixed_group_sees_all_the_gpus_that_the_group_has_on_its_host():
    run = Harness(workers=(2, 2), hosts=(Host("a", 8, (1, 1, 1)),), resources=Resources(1, 1))
    launches = only(run.first_commands, Launch)
    assert [launch.gpus for launch in launches] == [(0, 1), (0, 1)]
    places = [launch.place for launch in launches]
    assert [(each.rank, each.local_rank, each.device) for each in places] == [(0, 0, 0), (1, 1, 1)]


def test_a_membership_is_formed_once_every_rank_has_asked():
    run = Harness(workers=(2, 2))
    assert only(ask_for_membership(run, 1), Membership) == []
    memberships = only(ask_for_membership(run, 0), Membership)
    assert [(each.process_number, each.members) for each in memberships] == [
        (0, (0, 1)),
        (1, (0, 1)),
    ]


def test_an_attempt_ends_with_the_last_of_its_processes():
    run = elastic_group(2, 2)
    run.step(0, 1, 0.5)
    run.end(0, "returned", process=0, value={"rank": 0})
    assert run.trial().status == "running"
    run.end(0, "returned", process=1, value={"rank": 1})
    assert run.trial().status == "completed"
    assert [rank for rank, _ in run.trial().values] == [0, 1]


def test_an_elastic_group_outlives_a_rank_and_takes_on_a_newcomer():
    run = elastic_group(1, 3)
    commands = run.end(0, "lost", process=1, reason="killed")
    assert warnings(commands) == ["rank 1: killed; the other workers continue"]
    newcomer = the(commands, Launch)
    assert (newcomer.attempt, newcomer.process_number, newcomer.place.joining) == (1, 3, True)

    ask_for_membership(run, 3, operations=None)
    ask_for_membership(run, 0, operations=4)
    membership = only(ask_for_membership(run, 2, operations=5), Membership)[0]
    assert (membership.members, membership.source) == ((0, 2, 3), 2)
    assert (membership.behind, membership.newcomers) == ((0,), (3,))
    assert run.trial().attempts[0].membership == 2


def test_a_group_that_falls_below_its_least_size_starts_again():
    run = elastic_group(2, 2)
    assert processes_of(run.end(0, "lost", process=1, reason="killed"), Abort) == [0]
    commands = run.end(0, "obeyed", process=0)
    assert launched(commands) == [(0, 2), (0, 2)]
    assert warnings(commands) == ["rank 1: killed; it resumes from step 0"]


def test_a_step_that_a_new_leader_reports_again_gets_the_same_reply_and_counts_once():
    run = elastic_group(1, 2)
    first_reply = run.step(0, 1, 0.5, saved=False)
    run.end(0, "lost", process=0)
    ask_for_membership(run, 1)
    commands = run.send(run.step_event(0, 1, 0.5, process=1))
    assert the(commands, StepReply) == replace(first_reply, process_number=1)
    assert run.steps_in_history() == [1]
    assert run.trial().latest.step == 1


def test_a_rank_that_keeps_the_others_waiting_is_aborted():
    run = elastic_group(1, 2, patience=30)
    ask_for_membership(run, 0)
    assert run.core.deadline == 30
    assert processes_of(run.wait(30), Abort) == [1]
    commands = run.end(0, "obeyed", process=1)
    assert "kept the others waiting for 30 s" in warnings(commands)[0]
    assert the(commands, Membership).members == (0,)


def test_a_newcomer_that_waits_for_a_long_step_to_end_makes_no_rank_count_as_hung():
    run = elastic_group(1, 3, patience=30)
    run.end(0, "lost", process=1, reason="killed")
    ask_for_membership(run, 3, operations=None)
    assert only(run.wait(100), Abort) == []

    ask_for_membership(run, 0)
    assert processes_of(run.wait(30), Abort) == [2]


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_a_failure_is_blamed_on_its_cause_and_not_on_the_broken_connections(order):
    reasons = ["RuntimeError: Connection closed by peer", "ValueError: bad batch"]
    run = Harness(workers=(2, 2))
    for process in order:
        run.end(0, "error", process=process, reason=reasons[process])
    assert run.trial().reason == "rank 1: ValueError: bad batch"


def test_a_smaller_size_dismisses_the_last_ranks_with_no_warning():
    run = elastic_group(1, 3)
    assert processes_of(run.send(Resized(2)), Abort) == [2]
    commands = run.end(0, "obeyed", process=2)
    assert (warnings(commands), launched(commands)) == ([], [])


def test_retraining_a_group_adds_nothing_to_its_results():
    run = Harness(workers=(2, 2))
    run.send(replace(run.step_event(0, 1, 0.1, saved=False), is_left_unsaved=True))
    run.step(0, 2, 0.5)
    run.end(0, "returned", process=0, value={"first": 1})
    assert all(each.is_retraining for each in only(run.end(0, "returned", process=1), Launch))
    values = run.trial().values

    report = Report(1, {"loss": 0.1}, 1, 1, 0)
    assert (
        only(run.send(run.event(RankReported, process=1, rank=1, report=report)), WriteReport) == []
    )
    run.step(0, 1, 0.1)
    run.end(0, "returned", process=0, value={"second": 2})
    run.end(0, "returned", process=1)
    assert len(values) == 1
    assert run.trial().values == values
    assert run.trial().at_score is not None


def group_with_servers():
    """Processes 0 and 1 are the servers, and processes 2 and 3 are workers that have joined."""
    run = Harness(workers=(2, 2), servers=2)
    run.send(run.event(WorkersChanged, members=(2, 3)))
    return run


def test_only_the_coordinator_starts_from_the_checkpoint():
    run = group_with_servers()
    run.step(0, 1, 0.5)
    launches = only(run.continue_run(), Launch)
    assert [launch.place.is_server for launch in launches] == [True, True, False, False]
    assert [launch.checkpoint is not None for launch in launches] == [True, False, False, False]


def test_a_lost_worker_of_a_parameter_server_is_replaced_within_the_attempt():
    run = group_with_servers()
    commands = run.end(0, "lost", process=3, reason="killed")
    assert warnings(commands) == ["process 3: killed; its work goes to others"]
    assert launched(commands) == [(0, 1)]


def test_a_lost_server_ends_the_attempt():
    run = group_with_servers()
    assert processes_of(run.end(0, "lost", process=1, reason="killed"), Abort) == [0, 2, 3]
    for process in (0, 2, 3):
        commands = run.end(0, "obeyed", process=process)
    assert warnings(commands) == ["server 1: killed; it resumes from step 0"]
    assert launched(commands) == [(0, 2)] * 4
