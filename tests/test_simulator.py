import pytest

from budwood.core.retention.policy import Retention
from budwood.core.scheduler_chain import SchedulerChain
from budwood.core.state.histories import Histories
from budwood.core.trials.attempts import LiveAttempt
from budwood.core.trials.permits import Permits
from simulator.scenario import invent
from simulator.world import check

SEEDS = 500


@pytest.mark.slow_except("0")
@pytest.mark.parametrize("first", range(0, SEEDS, 100))
def test_the_invariants_hold(first):
    worlds = [check(invent(seed)) for seed in range(first, first + 100)]
    assert sum(world.drivers - 1 for world in worlds) > 50


def test_a_virtual_process_that_waits_in_a_trace_function_leaves_the_others_traced():
    world = check(invent(6780))
    assert world.drivers > 1


@pytest.mark.slow_except("LiveAttempt-accepts-<lambda>", "Histories-roll_back-<lambda>")
@pytest.mark.parametrize(
    ("owner", "name", "broken"),
    [
        (LiveAttempt, "accepts", lambda self, event: True),
        (LiveAttempt, "is_redoing_steps", False),
        (Histories, "roll_back", lambda *arguments, **keywords: None),
        (Retention, "is_in_contention", lambda self, trial: False),
        (Permits, "recall_outdated", lambda self: None),
        (SchedulerChain, "next_look", lambda self, trial, reach: 100),
    ],
)
def test_the_simulator_notices_a_broken_core(monkeypatch, owner, name, broken):
    monkeypatch.setattr(owner, name, broken)
    with pytest.raises((AssertionError, StopIteration)):
        for seed in range(SEEDS):
            check(invent(seed))
