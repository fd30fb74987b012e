"""Runs with parameter servers in the simulator. `python -m simulator --servers` runs more seeds."""

from dataclasses import replace

import pytest

from budwood.core.trials.starting_points import StartingPoints
from budwood.strategies.parameter_server.coordinator.remote_parameters import RemoteParameters
from budwood.strategies.parameter_server.coordinator.task_queue import TaskQueue
from budwood.strategies.parameter_server.coordinator.training_work import TrainingWork
from budwood.strategies.parameter_server.coordinator.worker_losses import WorkerLosses
from budwood.strategies.parameter_server.shard.held_version import HeldRows
from budwood.strategies.parameter_server.shard.row_changes import RowChanges
from budwood.tables.table import Table
from simulator.servers.scenario import ServerFaults, invent
from simulator.servers.world import check

SEEDS = 14
_evict = Table._evict
_give_back = TaskQueue.give_back


def test_the_invariants_hold():
    worlds = [check(invent(seed)) for seed in range(SEEDS)]
    assert sum(world.drivers - 1 for world in worlds) > 3


def _do_nothing(*arguments):
    pass


def _give_back_twice(tasks, lease):
    _give_back(tasks, lease)
    _give_back(tasks, lease)


def _evict_unannounced(table, before_change):
    _evict(table, _do_nothing)


@pytest.mark.parametrize(
    ("owner", "name", "broken", "complaint", "first_seed"),
    [
        (RowChanges, "note", _do_nothing, "a row of version", 4),
        (Table, "_evict", _evict_unannounced, "unbroken run", 9),
        (RemoteParameters, "scatter", _do_nothing, "unbroken run", 0),
        (HeldRows, "roll_back", _do_nothing, "unbroken run", 0),
        (TrainingWork, "accepts", lambda *arguments: True, "versions behind", 28),
        (TaskQueue, "give_back", _do_nothing, "left out|were scored", 0),
        (TaskQueue, "give_back", _give_back_twice, "twice|records|unbroken run", 0),
        (StartingPoints, "next_for", _do_nothing, "was saved", 0),
    ],
)
def test_the_simulator_notices_a_broken_server(
    monkeypatch, owner, name, broken, complaint, first_seed
):
    """The search begins at a seed that is known to show the fault, which only saves time."""
    monkeypatch.setattr(owner, name, broken)
    with pytest.raises(AssertionError, match=complaint):
        for seed in range(first_seed, first_seed + 100):
            check(invent(seed))


def test_the_simulator_notices_a_trial_that_is_stuck(monkeypatch):
    monkeypatch.setattr(WorkerLosses, "give_up_hung_workers", _do_nothing)
    scenario = replace(invent(0), faults=ServerFaults(stall=1))
    scenario.options["step_timeout"] = 60
    with pytest.raises(AssertionError, match="has failed: no step ended"):
        check(scenario)
