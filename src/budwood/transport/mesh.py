"""Connections between all the ranks of a group, for one membership.

Each rank connects to every other, and sends only on the connections that it made. So a rank
notices the death of any peer, even of a peer that never came to connect. The rank that notices
closes all of its own connections, which wakes every other rank.
"""

from __future__ import annotations

import os
import select
import socket
import struct
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

from budwood.system.sockets import NO_SIGPIPE, receive_descriptors, send_descriptors
from budwood.transport.framing import (
    ConnectionClosed,
    IncomingFrame,
    encode_header,
    frame,
    frame_pieces,
    receive_frame,
)
from budwood.transport.polling import spin_then_poll
from budwood.transport.send_queue import SendQueue

_GREETING = struct.Struct("!II")
"""The first message on a connection: the generation of the membership, and the sender's rank."""
_LIVENESS_CHECK_SECONDS = 0.0001


class PeerLost(Exception):
    """A peer has died, has left for a new membership, or has not come in time."""

    def __init__(self, waited: float = 0) -> None:
        self.waited = waited
        """The timeout that ran out, in seconds, or 0 if a connection broke."""


def _wait_for_ready(poller: select.poll, timeout: float) -> list[int]:
    """Returns the descriptors that are ready. Raises PeerLost if none is ready in time."""
    ready = spin_then_poll(poller, timeout)
    if not ready:
        raise PeerLost(timeout)
    return [descriptor for descriptor, _ in ready]


class Mesh:
    """One rank's connections to all of its peers.

    A method that takes a `timeout` raises PeerLost if a connection breaks, or if nothing at all
    happens for that many seconds.
    """

    def __init__(self, rank: int, size: int) -> None:
        self.rank = rank
        self.size = size
        self.peers = [peer for peer in range(size) if peer != rank]
        self.cache: dict[object, Any] = {}
        """A place for objects that are valid only as long as this membership lasts."""
        self.on_close: list[Callable[[], object]] = []
        """The functions that `close` calls, last first."""
        self._outgoing: dict[int, socket.socket] = {}
        self._incoming: dict[int, socket.socket] = {}
        self._send_queues: dict[int, SendQueue] = {}

    def connect(
        self,
        listener: socket.socket,
        dial: Callable[[int], socket.socket],
        generation: int,
        timeout: float,
    ) -> None:
        """Connect to each peer with `dial(rank)`, and wait for each peer to come to `listener`."""
        greeting = frame(_GREETING.pack(generation, self.rank))
        poller = select.poll()
        try:
            for peer in self.peers:
                sock = dial(peer)
                self._outgoing[peer] = sock
                self._send_queues[peer] = SendQueue(sock)
                sock.send(greeting, NO_SIGPIPE)
                poller.register(sock, select.POLLIN)
            poller.register(listener, select.POLLIN)
            while len(self._incoming) < len(self.peers):
                # An outgoing connection becomes readable only when its peer closes it.
                if listener.fileno() not in _wait_for_ready(poller, timeout):
                    raise PeerLost
                self._accept(listener, generation)
        except OSError:
            raise PeerLost from None

    def _accept(self, listener: socket.socket, generation: int) -> None:
        """Accept one connection, unless it is left over from a membership that never formed."""
        sock, _ = listener.accept()
        sock.setblocking(True)
        try:
            greeting = receive_frame(sock, _GREETING.size)
        except ConnectionClosed:
            sock.close()
            return
        peer_generation, peer = _GREETING.unpack(greeting)
        if peer_generation == generation:
            self._incoming[peer] = sock
        else:
            sock.close()

    def exchange(
        self, outgoing: Mapping[int, bytes], senders: Iterable[int], timeout: float
    ) -> dict[int, bytearray]:
        """Send a message to each rank in `outgoing`, and return a message from each of `senders`.

        All of the messages move at the same time, so that no two ranks can block each other.
        """
        for peer, message in outgoing.items():
            self._send_queues[peer].add((encode_header(len(message)), message))
        return self._transfer(list(outgoing), senders, timeout)

    def send_in_pieces(self, peers: list[int], pieces: list[Any], timeout: float) -> None:
        """Send the peers one message, given as flat buffers of bytes, without copying it."""
        for peer in peers:
            self._send_queues[peer].add(frame_pieces(pieces))
        self._transfer(peers, (), timeout)

    def _transfer(
        self, receivers: list[int], senders: Iterable[int], timeout: float
    ) -> dict[int, bytearray]:
        """Empty the send queues of `receivers`, and return a message from each of `senders`."""
        queues = self._send_queues
        frames = {peer: IncomingFrame() for peer in senders}
        unsent = receivers
        unread = list(frames)
        try:
            while True:
                unsent = [peer for peer in unsent if not queues[peer].flush()]
                unread = [peer for peer in unread if not frames[peer].read(self._incoming[peer])]
                if not unsent and not unread:
                    return {peer: incoming.body for peer, incoming in frames.items()}
                poller = select.poll()
                for peer in unsent:
                    poller.register(self._outgoing[peer], select.POLLOUT)
                for peer in unread:
                    poller.register(self._incoming[peer], select.POLLIN)
                _wait_for_ready(poller, timeout)
        except OSError:
            raise PeerLost from None

    def wait_for_sender(self, peers: Iterable[int], timeout: float) -> int:
        """Wait until one of the peers has sent something, and return its rank. Nothing is read."""
        peers_by_descriptor = {self._incoming[peer].fileno(): peer for peer in peers}
        poller = select.poll()
        for descriptor in peers_by_descriptor:
            poller.register(descriptor, select.POLLIN)
        ready = _wait_for_ready(poller, timeout)
        return peers_by_descriptor[ready[0]]

    def require_peers_alive(self) -> None:
        """Raise PeerLost if any peer has died or has left this membership. Otherwise, pause."""
        poller = select.poll()
        for sock in self._outgoing.values():
            # An outgoing connection becomes readable only when its peer closes it.
            poller.register(sock, select.POLLIN)
        if poller.poll(0):
            raise PeerLost
        time.sleep(_LIVENESS_CHECK_SECONDS)  # A poll cannot wait for less than a millisecond.

    def share_descriptor(self, descriptor: int | None, timeout: float) -> int:
        """Returns a descriptor of this rank's own for a file that the leader has open.

        The leader passes the file's descriptor, and the other ranks pass None.
        """
        try:
            if descriptor is None:
                return self._receive_descriptor(timeout)
            for sock in self._outgoing.values():
                # A descriptor can only travel together with at least one byte.
                send_descriptors(sock, b"!", [descriptor], timeout)
            return os.dup(descriptor)
        except OSError:
            raise PeerLost from None

    def _receive_descriptor(self, timeout: float) -> int:
        leader = self.wait_for_sender([0], timeout)
        _, descriptors = receive_descriptors(self._incoming[leader], size=1, count=1)
        if not descriptors:
            raise PeerLost
        return descriptors[0]

    def close(self) -> None:
        for sock in (*self._outgoing.values(), *self._incoming.values()):
            # Closing alone would not end the connection if a forked data loader holds it too.
            with suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)
            sock.close()
        self.cache.clear()
        while self.on_close:
            callback = self.on_close.pop()
            callback()
