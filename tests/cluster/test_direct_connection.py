"""The connection from the driver to a relay that these tests open, on loopback."""

import fcntl
import os
import socket
from contextlib import closing

import pytest

from budwood.backends.cluster import relay
from budwood.backends.cluster.engines.base import AgentGone
from budwood.backends.cluster.engines.direct_connection import dial
from budwood.backends.cluster.engines.rpc_relay import RpcRelay
from budwood.backends.cluster.engines.socket_streams import SocketStreams
from budwood.system import open_files

LOOPBACK = "127.0.0.1"


@pytest.fixture
def agent(monkeypatch):
    """The socket that the agent of the next relay would have."""
    ours, agents = socket.socketpair()
    monkeypatch.setattr(relay.Relay, "__init__", lambda self: setattr(self, "socket", ours))
    with ours, agents:
        agents.settimeout(30)
        yield agents


def assert_is_closed(port):
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection((LOOPBACK, port))


def test_only_the_driver_reaches_the_agent_and_the_port_then_closes(agent):
    agent.sendall(b"greeting")
    port = RpcRelay().listen(LOOPBACK, b"ours")
    with pytest.raises(ConnectionError):
        dial(LOOPBACK, port, b"another run's")
    with dial(LOOPBACK, port, b"ours") as driver:
        assert driver.recv(100) == b"greeting"
        assert_is_closed(port)
        driver.sendall(b"launch")
        assert agent.recv(100) == b"launch"
    assert agent.recv(100) == b""


def test_the_driver_hears_an_agents_last_words_and_then_its_end(agent):
    with dial(LOOPBACK, RpcRelay().listen(LOOPBACK, b"ours"), b"ours") as driver:
        agent.sendall(b"last words")
        agent.close()
        assert driver.recv(100, socket.MSG_WAITALL) == b"last words"


def test_a_driver_that_falls_back_on_calls_closes_the_port_and_misses_no_byte(agent):
    agent.sendall(b"greeting")
    called = RpcRelay()
    port = called.listen(LOOPBACK, b"ours")
    socket.create_connection((LOOPBACK, port)).close()
    assert called.write_and_read(0, b"") == b"greeting"
    assert_is_closed(port)


def test_a_socket_beyond_the_reach_of_select_takes_more_than_it_can_hold():
    if open_files.raise_limit(2048) < 2048:
        pytest.skip("this process may not have a descriptor above 1023")
    ours, agents = socket.socketpair()
    data = os.urandom(3_000_000)
    with ours, agents, closing(SocketStreams()) as streams:
        streams.add("north", socket.socket(fileno=fcntl.fcntl(ours, fcntl.F_DUPFD, 1500)))
        streams.send("north", data)
        assert not streams.can_send("north")
        received = b""
        while len(received) < len(data):
            received += agents.recv(len(data))
            assert streams.wait(0) == []
        assert received == data and streams.can_send("north")
        agents.close()
        assert streams.wait(30) == [AgentGone("north")]
