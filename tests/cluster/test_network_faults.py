"""Faults of the network that can be brought about on loopback, and so need no root."""

import os
import socket
import time
from contextlib import suppress
from pathlib import Path

import pytest

import budwood as bw
from budwood import limits
from budwood.api.backend_factory import BackendFactory
from budwood.backends.cluster import relay
from budwood.backends.cluster.driver_side import capacity, host_manager
from budwood.backends.cluster.engines.base import HostSpec
from budwood.backends.cluster.engines.local_engine import LocalEngine
from budwood.backends.cluster.engines.rpc_relay import RpcRelay
from budwood.backends.cluster.host_side import watchdog
from budwood.backends.cluster.host_side.link_health import LinkHealth
from budwood.backends.cluster.messages import AddPeer
from budwood.backends.cluster.timing import Timing
from budwood.protocol.hosts import Host
from tests.cluster.trials import meeting
from tests.helpers import column, first_time, note, notes, wait_for

DEFAULT = Timing(limits.HOST_SILENCE)


@pytest.fixture
def block_tunnels_to(monkeypatch):
    """`block_tunnels_to(host)` gives the other hosts a closed port for its tunnel server."""
    blocked = set()
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))

        def add_peer(host, address, port):
            if host in blocked:
                port = closed.getsockname()[1]
            return AddPeer(host, address, port)

        monkeypatch.setattr(host_manager, "AddPeer", add_peer)
        monkeypatch.setattr(limits, "HOST_SILENCE", 4)
        monkeypatch.setattr(capacity, "_SECONDS_BEFORE_EXPLAINING", 1)
        yield blocked.add


@pytest.fixture
def three_hosts(two_hosts, monkeypatch):
    sites = [HostSpec(Host(name, 1), "127.0.0.1") for name in ("north", "south", "west")]
    monkeypatch.setattr(BackendFactory, "_find_host_specs", lambda self: sites)
    return two_hosts


@pytest.mark.parametrize("first_pause", [0.2, 0.21, 0.235, 0.25, 0.3, 0.5, 1])
def test_the_silence_outlasts_tcps_pauses_after_the_longest_outage(first_pause):
    next_try = 0
    pause = first_pause
    while next_try <= DEFAULT.outage:
        next_try += pause
        pause *= 2
    assert DEFAULT.outage == 30
    assert 2 * DEFAULT.heartbeat + next_try < DEFAULT.silence


@pytest.mark.parametrize(("outage", "is_broken"), [(20, False), (29.9, False), (40, True)])
def test_a_link_is_broken_only_by_an_outage_over_the_limit(outage, is_broken):
    link = LinkHealth(DEFAULT)
    now = 0
    while now + DEFAULT.probe < outage:
        link.begin_probe(now)
        link.end_probe(now + DEFAULT.probe, "no answer")
        now += DEFAULT.probe + DEFAULT.heartbeat
    assert link.is_delayed(now)
    assert (link.error is not None) == is_broken

    link.begin_probe(now)
    link.end_probe(now, None)
    assert link.is_working and link.error is None
    assert link.is_delayed(now + 20), "older connections have not yet recovered"
    assert not link.is_delayed(now + 40)


@pytest.mark.parametrize("answers", [True, False])
def test_a_host_waits_for_a_silent_driver_only_if_its_machine_answers(monkeypatch, answers):
    now = 0

    class Clock:
        monotonic = staticmethod(lambda: now)
        sleep = staticmethod(lambda seconds: None)

    monkeypatch.setattr(watchdog, "time", Clock)
    monkeypatch.setattr(watchdog, "machine_answers", lambda address, seconds: answers)
    dog = watchdog.DriverWatchdog("127.0.0.1", DEFAULT)
    with suppress(watchdog.DriverUnreachable):
        while now < 300:
            now += 1
            dog.check(stalled_seconds=0)
            if dog._probe_thread is not None:
                dog._probe_thread.join()
    assert now == (300 if answers else 66)


def test_a_call_of_a_relay_that_is_made_again_has_its_effect_once(monkeypatch):
    ours, agents = socket.socketpair()
    monkeypatch.setattr(relay.Relay, "__init__", lambda self: setattr(self, "socket", ours))
    called = RpcRelay()
    with ours, agents:
        agents.sendall(b"first")
        assert called.write_and_read(0, b"a") == b"first"
        agents.sendall(b"second")
        called.write(1, b"b")
        assert called.write_and_read(0, b"a") == b"first"
        called.write(1, b"b")
        assert called.write_and_read(2, b"c") == b"second"
        assert agents.recv(10) == b"abc"


def test_a_fixed_group_starts_again_on_the_hosts_that_reach_each_other(
    train, three_hosts, block_tunnels_to, capsys
):
    block_tunnels_to("south")
    job = train(meeting, workers=2, restarts=0, step_timeout=3, **three_hosts)
    first, second = job._record.attempts
    assert job.status == "completed"
    assert {member.host for member in first.members} == {"north", "south"}
    assert {member.host for member in second.members} == {"north", "west"}
    assert "the host north cannot reach the host south at 127.0.0.1" in capsys.readouterr().err


def test_a_run_that_needs_both_sides_of_a_firewall_ends_and_names_them(
    train, two_hosts, block_tunnels_to
):
    block_tunnels_to("south")
    message = "the host north cannot reach the host south at 127.0.0.1.*any TCP port"
    with pytest.raises(bw.BudwoodError, match=message):
        train(meeting, workers=4, restarts=0, path="job", **two_hosts)
    assert bw.load("job").trials[0].status == "pending"


def test_time_limits_hold_while_a_host_is_set_aside(train, three_hosts, block_tunnels_to):
    def fn(config):
        bw.barrier()
        time.sleep(1000)

    block_tunnels_to("south")
    with pytest.raises(bw.RunFailed, match="step_timeout"):
        train(fn, workers=2, step_timeout=3, **three_hosts)


@pytest.mark.slow
def test_parameter_servers_go_on_without_a_host_that_they_cannot_reach(
    train, two_hosts, block_tunnels_to, capsys
):
    from tests.servers.test_faults import assert_each_once, counting

    class Hearing(bw.Callback):
        def on_worker_stop(self, worker):
            note("stopped", worker.host)

    block_tunnels_to("south")
    options = {"workers": (1, 3), "strategy": bw.ParameterServer(), "callbacks": [Hearing()]}
    options["args"] = {"each": lambda batch: wait_for(lambda: notes("stopped"))}
    job = train(counting, {"steps": 1}, restarts=0, **options, **two_hosts)
    assert_each_once(job, epochs=1)
    assert len(job._record.attempts) == 1
    assert "the host south was lost: the host north cannot reach" in capsys.readouterr().err


def test_an_outage_counts_against_no_time_limit(train, two_hosts, monkeypatch):
    def wait(self, seconds, wait=LocalEngine.wait):
        if os.path.exists("cut") and time.time() < os.path.getmtime("cut") + 4:
            time.sleep(seconds)
            return []
        return wait(self, seconds)

    def fn(config):
        for step in bw.steps(3, state={}):
            if step == 1:
                first_time("cut")
            bw.report(step_number=step)

    monkeypatch.setattr(LocalEngine, "wait", wait)
    monkeypatch.setattr(limits, "HOST_SILENCE", 16)
    job = train(fn, step_timeout=2.5, **two_hosts)
    assert column(job, "step_number") == [0, 1, 2]
    assert len(job._record.attempts) == 1


def test_a_run_begins_without_a_host_that_does_not_answer(train, two_hosts, monkeypatch, capsys):
    def connect(self, host, connect=LocalEngine.connect):
        if host == "south":
            connect(self, host)

    def can_send(self, host, can_send=LocalEngine.can_send):
        return host != "south" or can_send(self, host)

    monkeypatch.setattr(LocalEngine, "connect", connect)
    monkeypatch.setattr(LocalEngine, "can_send", can_send)
    monkeypatch.setattr(host_manager, "_SECONDS_TO_GREET", 0)
    monkeypatch.setattr(limits, "HOST_SILENCE", 3)
    job = train(lambda config: 1, restarts=0, **two_hosts)
    assert column(job, "host") == ["south"]
    assert "the host north does not answer" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("pass", 0),
        ("sys.exit()", 0),
        ("raise SystemExit(143)", 143),
        ("sys.exit('a message')", 1),
        ("raise ValueError", 1),
        ("try: sys.exit(3)\nexcept SystemExit: pass", 0),
        ("try: sys.exit(3)\nfinally: print()", 3),
    ],
)
def test_an_abort_gets_the_programs_own_exit_status(scripts, ending, status):
    source = """
import atexit
from budwood.backends.cluster.engines.exit_status import ExitStatus

def run():
    status = ExitStatus()
    atexit.register(lambda: Path("status").write_text(str(status.read())))
    status.watch()

run()
"""
    scripts.run(source + ending, code=status)
    assert Path("status").read_text() == str(status)
