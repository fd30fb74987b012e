"""Messages between a client and a server, on one host and on two."""

import gc
import os
import random
import socket
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from budwood.transport import shared_area
from budwood.transport.connections import Server, ServerConnection
from budwood.transport.shared_area import SharedArea
from budwood.transport.sockets import Sockets


def areas(is_on_this_host):
    near, far = socket.socketpair()
    with near, far:
        return SharedArea.offer(near, is_on_this_host=is_on_this_host), SharedArea.accept(far)


def body_of(area, message):
    return bytearray(b"".join(area.encode(message)))


@pytest.mark.parametrize("is_on_this_host", [True, False])
def test_only_one_host_keeps_large_arrays_off_the_socket(is_on_this_host):
    client, server = areas(is_on_this_host)
    array = np.arange(10**5)
    for _ in range(100):  # Together, these are larger than the memory.
        body = body_of(client, array)
        assert (len(body) < 100) == is_on_this_host
        assert np.array_equal(server.decode(body), array)
        client.decode(body_of(server, "read"))


def test_no_message_is_overwritten_however_far_the_receiver_lags(monkeypatch):
    monkeypatch.setattr(shared_area, "_BYTES_EACH_WAY", 200_000)
    ends, in_flight, received = areas(True), ([], []), []
    rng = random.Random(0)
    for number in range(2000):
        side = rng.randrange(2)
        if rng.random() < 0.5 and in_flight[side]:
            sent, body = in_flight[side].pop(0)
            received.append((sent, ends[1 - side].decode(body)))
        elif len(in_flight[side]) < 4:
            array = np.full(rng.choice([1, 3000, 9000, 26_000]), number)
            in_flight[side].append((number, body_of(ends[side], array)))
    assert all((array == sent).all() for sent, array in received)


@pytest.mark.linux
def test_the_memory_has_no_name_and_goes_with_its_connection(tmp_path, monkeypatch):
    def mappings():
        # The Pythons of conda-forge have no memfd, and use a temporary file.
        name = "/memfd:budwood" if hasattr(os, "memfd_create") else ""
        return Path("/proc/self/maps").read_text().count(f"{name} (deleted)")

    monkeypatch.chdir(tmp_path)
    sockets = Sockets("here", ".")
    gc.collect()
    before = mappings()
    with closing(Server(sockets, "server")) as server:
        with closing(ServerConnection(sockets, "here", "server")) as client:
            client.send(np.ones(10**5))
            [(_, array)] = server.wait(5) + server.wait(5)
            assert mappings() == before + 2
        [(_, message)] = server.wait(5)
        assert message is None and mappings() == before and array.sum() == 10**5
