"""The tunnel servers that these tests open, on loopback."""

import os
import socket
import threading
from types import SimpleNamespace

import pytest

from budwood.backends.cluster.host_side import tunnel
from budwood.backends.cluster.messages import AddPeer, ProbePeers, RemovePeer
from budwood.backends.cluster.timing import Timing
from budwood.transport.sockets import Sockets
from tests.helpers import wait_for


@pytest.fixture
def hosts():
    made = {}
    for name, secret in (("a", b"ours"), ("b", b"ours"), ("stranger", b"theirs")):
        os.mkdir(name)
        sockets = Sockets(name, name, f"{name}/tunnel")
        made[name] = SimpleNamespace(
            sockets=sockets, server=tunnel.TunnelServer(sockets, "127.0.0.1", secret, Timing(1))
        )
    for host in made.values():
        for name, other in made.items():
            host.server.handle(AddPeer(name, "127.0.0.1", other.server.port))
    with made["b"].sockets.listen("0-1-0") as listener:
        yield SimpleNamespace(**made, listener=listener)
    for host in made.values():
        host.server.close()


def nobody_came(listener):
    listener.setblocking(False)
    with pytest.raises(BlockingIOError):
        listener.accept()
    return True


def test_all_that_is_sent_arrives_before_the_end(hosts):
    data = os.urandom(5_000_000)

    def send():
        with hosts.a.sockets.dial("b", "0-1-0") as sock:
            sock.sendall(data)

    (sender := threading.Thread(target=send)).start()
    with hosts.listener.accept()[0] as sock, sock.makefile("rb") as file:
        assert file.read() == data
    sender.join()


def test_another_secret_gets_nowhere(hosts):
    with pytest.raises(ConnectionError):
        hosts.stranger.sockets.dial("b", "0-1-0")
    assert nobody_came(hosts.listener)


@pytest.mark.parametrize("said", [b"", b"GET / HTTP/1.1\r\n\r\n", b"0-1-0 1 a".ljust(576)])
def test_a_caller_with_no_proof_hears_only_a_challenge(hosts, monkeypatch, said):
    monkeypatch.setattr(tunnel, "_SECONDS_TO_CONNECT", 0.1)
    with socket.create_connection(("127.0.0.1", hosts.b.server.port)) as sock:
        assert len(sock.recv(1000)) == 32
        sock.sendall(said)
        with pytest.raises((ConnectionResetError, IndexError)):
            sock.recv(1)[0]
    assert nobody_came(hosts.listener)


def test_it_leads_only_to_the_sockets_of_a_group(hosts):
    with hosts.b.sockets.listen("other") as other:
        for name in ("other", "../b/0-1-0", "0-1-1"):
            with pytest.raises(ConnectionError):
                hosts.a.sockets.dial("b", name)
        assert nobody_came(other) and nobody_came(hosts.listener)


def test_a_host_that_was_given_up_is_cut_off(hosts):
    with hosts.a.sockets.dial("b", "0-1-0"), hosts.listener.accept()[0] as sock:
        hosts.b.server.handle(RemovePeer("a"))
        assert sock.recv(1) == b""
    with pytest.raises(ConnectionError):
        hosts.a.sockets.dial("b", "0-1-0")


def test_a_host_that_cannot_be_reached_is_named(hosts):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        hosts.a.server.handle(AddPeer("far", *closed.getsockname()))
        with pytest.raises(ConnectionError):
            hosts.a.sockets.dial("far", "0-1-0")
        hosts.a.server.handle(ProbePeers(("b", "far")))
        wait_for(
            lambda: hosts.a.server.link_report().broken and hosts.a.server.link_report().working
        )
        links = hosts.a.server.link_report()
        assert links.working == ("b",)
        assert links.broken == {
            "far": f"127.0.0.1, port {closed.getsockname()[1]}: Connection refused"
        }
    assert nobody_came(hosts.listener)
