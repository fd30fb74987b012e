"""What keeps a driver of many hosts quick. These tests count, and time nothing."""

import select
import socket
from collections import Counter
from itertools import pairwise

import pytest

from benchmarks.many_workers.costs import Costs
from benchmarks.many_workers.engine import VirtualEngine
from benchmarks.many_workers.simulation import Search, simulate
from benchmarks.many_workers.tally import Tally
from budwood.backends.cluster import timing
from budwood.backends.cluster.driver_side import network_monitor
from budwood.backends.cluster.driver_side.host_handle import HostHandle
from budwood.backends.cluster.driver_side.network_monitor import NetworkMonitor
from budwood.backends.cluster.engines.ray_nodes import RayNodes
from budwood.backends.cluster.host_side.uplink import Uplink
from budwood.backends.cluster.messages import FROM_HOST, TO_HOST, LogChunk
from budwood.protocol.commands import Launch
from budwood.protocol.events import StepReported
from budwood.protocol.records import Report
from budwood.transport.framing import FrameDecoder


def results_of(monkeypatch, cls, name):
    """Returns a list that gets the arguments and the result of each call of the method."""
    calls = []
    method = getattr(cls, name)

    def noting(self, *arguments):
        calls.append((*arguments, method(self, *arguments)))
        return calls[-1][-1]

    monkeypatch.setattr(cls, name, noting)
    return calls


def simulated(search, seconds, step_seconds=1, **costs):
    """The driver's own work takes no time here, so a slow machine gives the same counts."""
    tally = Tally([(seconds, step_seconds)])
    simulate(search, Costs(wait=0.001, **costs), tally, timer=lambda: 0)
    return tally.periods[0]


def test_a_host_holds_what_nobody_waits_for_until_a_process_waits():
    def step(number, waits):
        return StepReported(0, 1, 0, number, Report(number, {}, 0, 0, 0), waits=waits)

    hosts, drivers = socket.socketpair()
    with hosts, drivers:
        poller = select.poll()
        poller.register(drivers, select.POLLIN)
        uplink = Uplink(hosts)
        uplink.hold_seconds = uplink.keep_alive_interval = 1000
        sent = [step(1, waits=False), LogChunk(0, 0, b"text"), step(2, waits=True)]
        for message in sent:
            assert not poller.poll(20)
            uplink.send(message)
        assert FrameDecoder(FROM_HOST.decode).feed(drivers.recv(1000)) == sent
        uplink.close(30)


def test_a_host_gets_the_launches_of_a_round_in_one_write(monkeypatch):
    writes = results_of(monkeypatch, VirtualEngine, "send")
    simulated(Search(16, "none", least_of_a_group=4, backend="mpi"), seconds=1)
    launches = Counter()
    for number, (_, data, _) in enumerate(writes):
        messages = FrameDecoder(TO_HOST.decode).feed(data)
        launches[number] = sum(isinstance(message, Launch) for message in messages)
    assert list((+launches).values()) == [8, 8]


def test_the_longest_hold_spares_most_reads_and_makes_no_host_look_late(monkeypatch):
    monkeypatch.setattr(timing, "_HOLD_PER_HOST", 1)
    waits = results_of(monkeypatch, VirtualEngine, "wait")
    delays = results_of(monkeypatch, NetworkMonitor, "delays")
    period = simulated(Search(8, "none", backend="mpi"), seconds=12, step_seconds=0.5)
    reads = sum(len(arrivals) for _, arrivals in waits)
    assert period.steps > 150 and reads < period.steps / 2 + 2 * period.checkpoints
    assert delays and not any(events for _, events in delays)


def test_a_large_run_gets_its_logs_in_fewer_pieces(monkeypatch):
    monkeypatch.setattr(network_monitor, "LOG_SECONDS_PER_PROCESS", 1000)
    pieces = results_of(monkeypatch, HostHandle, "_append_to_log")
    simulated(Search(8, "none", backend="mpi"), seconds=11, step_seconds=0.2)
    lines = Counter()
    for piece, _ in pieces:
        lines[piece.trial] += piece.text.count(b"\n")
    assert [lines[trial] for trial in range(8)] == [27] * 8 and len(pieces) <= 2 * 8


def test_the_turns_of_reservations_that_were_granted_together_end_apart(monkeypatch):
    accepted = results_of(monkeypatch, RayNodes, "_accept")
    simulated(Search(8, "none"), seconds=1)
    reservations = [grant.reservation for grant, _, _ in accepted]
    begins = [each.granted_at + each.extra_turn_seconds for each in reservations]
    assert [later - earlier for earlier, later in pairwise(begins)] == pytest.approx([0.1] * 7)


@pytest.mark.parametrize("has_url", [True, False])
def test_a_simulation_counts_the_start_of_a_trial_as_idle(has_url):
    search = Search(8, "none", has_url=has_url)
    period = simulated(search, seconds=6, start=3)
    assert period.launches == 8 and period.checkpoints > 0
    assert 0.3 < period.training_seconds / (8 * 6) < 0.5
