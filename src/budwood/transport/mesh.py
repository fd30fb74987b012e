"""Connections between all the processes of a group, for one membership.

Each process connects to every other, and sends only on the connections that it made. So it notices
the death of any peer, even of one that never came to connect. Whoever notices closes all of its
own connections, which wakes everybody else.
"""

from __future__ import annotations

import math
import os
import select
import socket
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from time import monotonic
from typing import Any

from budwood import limits

HEADER = 8
_FLAGS = int(socket.MSG_DONTWAIT) | int(getattr(socket, "MSG_NOSIGNAL", 0))
_STAY_AWAKE = 0.002
"""Peers tend to arrive together, and waking a core takes longer than most waits."""


class PeerLost(Exception):
    """A peer has gone, has left for a new membership, or has not come in time."""

    def __init__(self, waited: float = 0) -> None:
        self.waited = waited


def wait(poller: select.poll, seconds: float = math.inf) -> list[tuple[int, int]]:
    awake_until = monotonic() + _STAY_AWAKE
    while not (ready := poller.poll(0)) and monotonic() < awake_until:
        os.sched_yield()
    return ready or poller.poll(None if seconds == math.inf else seconds * 1000)


def header(length: int) -> bytes:
    return length.to_bytes(HEADER)


class Frame:
    """A message on its way in. Nothing beyond it is read, as a descriptor may follow."""

    def __init__(self) -> None:
        self.data, self._has_length = bytearray(HEADER), False
        self._rest = memoryview(self.data)

    def read(self, sock: socket.socket) -> bool:
        while self._rest:
            try:
                if not (count := sock.recv_into(self._rest, 0, socket.MSG_DONTWAIT)):
                    raise PeerLost
            except BlockingIOError:
                return False
            self._rest = self._rest[count:]
            if not (self._rest or self._has_length):
                if (length := int.from_bytes(self.data)) > limits.MESSAGE_BYTES:
                    raise RuntimeError(
                        f"a message of {length:,} bytes is over the limit of "
                        f"{limits.MESSAGE_BYTES:,} for the processes of a group"
                    )
                self.data, self._has_length = bytearray(length), True
                self._rest = memoryview(self.data)
        return True


class Mesh:
    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self.peers = [peer for peer in range(size) if peer != rank]
        self.cache: dict[object, Any] = {}
        """For what lasts as long as this membership."""
        self.on_close: list[Callable[[], object]] = []
        self._out: dict[int, socket.socket] = {}
        self._in: dict[int, socket.socket] = {}

    def connect(
        self,
        listener: socket.socket,
        dial: Callable[[int], socket.socket],
        number: int,
        patience: float,
    ) -> None:
        hello, poller = (number << 32 | self.rank).to_bytes(HEADER), select.poll()
        try:
            for peer in self.peers:
                self._out[peer] = sock = dial(peer)
                sock.send(hello, _FLAGS)
                poller.register(sock, select.POLLIN)
            poller.register(listener, select.POLLIN)
            while len(self._in) < len(self.peers):
                if listener.fileno() not in self._wait(poller, patience):
                    raise PeerLost
                self._accept(listener, number)
        except OSError:
            raise PeerLost from None

    def _accept(self, listener: socket.socket, number: int) -> None:
        sock, _ = listener.accept()
        sock.setblocking(True)
        theirs, peer = divmod(int.from_bytes(sock.recv(HEADER, socket.MSG_WAITALL)), 1 << 32)
        if theirs == number:
            self._in[peer] = sock
        else:  # It is left over from a membership that never came about.
            sock.close()

    def _wait(self, poller: select.poll, patience: float) -> list[int]:
        if not (ready := wait(poller, patience)):
            raise PeerLost(patience)
        return [descriptor for descriptor, _ in ready]

    def exchange(
        self, outgoing: Mapping[int, bytes], senders: Iterable[int], patience: float
    ) -> dict[int, bytearray]:
        """Send to some peers and hear from some, all at once, so that nobody blocks another."""
        unsent = {peer: memoryview(header(len(b)) + b) for peer, b in outgoing.items()}
        return self._transfer(unsent, senders, patience)

    def send_in_pieces(self, peers: list[int], pieces: list[Any], patience: float) -> None:
        """Send one message, given as flat buffers of bytes, without making a copy of it."""
        for piece in (header(sum(map(len, pieces))), *pieces):
            self._transfer(dict.fromkeys(peers, memoryview(piece)), (), patience)

    def _transfer(
        self, unsent: dict[int, memoryview], senders: Iterable[int], patience: float
    ) -> dict[int, bytearray]:
        frames = {peer: Frame() for peer in senders}
        unread = list(frames)
        try:
            while True:
                for peer, rest in list(unsent.items()):
                    with suppress(BlockingIOError):
                        unsent[peer] = rest[self._out[peer].send(rest, _FLAGS) :]
                unsent = {peer: rest for peer, rest in unsent.items() if rest}
                unread = [peer for peer in unread if not frames[peer].read(self._in[peer])]
                if not (unsent or unread):
                    return {peer: frame.data for peer, frame in frames.items()}
                poller = select.poll()
                for peer in unsent:
                    poller.register(self._out[peer], select.POLLOUT)
                for peer in unread:
                    poller.register(self._in[peer], select.POLLIN)
                self._wait(poller, patience)
        except OSError:
            raise PeerLost from None

    def wait_for_sender(self, peers: Iterable[int], patience: float) -> int:
        by_descriptor, poller = {self._in[peer].fileno(): peer for peer in peers}, select.poll()
        for descriptor in by_descriptor:
            poller.register(descriptor, select.POLLIN)
        return by_descriptor[self._wait(poller, patience)[0]]

    def require_peers_alive(self) -> None:
        """Nothing comes back on a connection that this process made, except its end."""
        if select.select(list(self._out.values()), [], [], 0.0001)[0]:
            raise PeerLost

    def share_descriptor(self, descriptor: int | None, patience: float) -> int:
        """Rank 0 gives a file descriptor, and each rank gets one of its own for that file."""
        try:
            if descriptor is not None:
                for sock in self._out.values():
                    socket.send_fds(sock, [b"!"], [descriptor], _FLAGS)
                return os.dup(descriptor)
            received = socket.recv_fds(self._in[self.wait_for_sender([0], patience)], 1, 1)[1]
        except OSError:
            raise PeerLost from None
        if not received:
            raise PeerLost
        return received[0]

    def close(self) -> None:
        for sock in (*self._out.values(), *self._in.values()):
            with suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)  # A forked loader may hold it too.
            sock.close()
        self.cache.clear()
        while self.on_close:
            self.on_close.pop()()
