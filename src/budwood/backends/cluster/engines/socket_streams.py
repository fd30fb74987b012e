"""Exchanging bytes with many agents, over one socket for each."""

from __future__ import annotations

import selectors
import socket
from contextlib import suppress

from budwood.backends.cluster.engines.base import AgentData, AgentGone, Arrival
from budwood.backends.waker import Waker
from budwood.transport.send_queue import SendQueue

_READ_BYTES = 1 << 19
"""One `wait` reads at most this much from each host, as all of it is then in memory at once."""


class SocketStreams:
    """Never blocks on a socket. A wait costs nothing for the hosts that have nothing to say."""

    def __init__(self) -> None:
        self._sockets: dict[str, socket.socket] = {}
        self._send_queues: dict[str, SendQueue] = {}
        self._read_buffer = memoryview(bytearray(_READ_BYTES))
        self._waker = Waker()
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._waker.socket, selectors.EVENT_READ)

    def __contains__(self, host: str) -> bool:
        return host in self._sockets

    def add(self, host: str, sock: socket.socket) -> None:
        sock.setblocking(False)
        self._sockets[host] = sock
        self._send_queues[host] = SendQueue(sock)
        self._selector.register(sock, selectors.EVENT_READ, host)

    def remove(self, host: str) -> None:
        """Close the host's socket, and drop what is still unsent."""
        sock = self._sockets.pop(host)
        del self._send_queues[host]
        self._selector.unregister(sock)
        sock.close()

    def can_send(self, host: str) -> bool:
        return self._send_queues[host].is_empty

    def send(self, host: str, data: bytes) -> None:
        self._send_queues[host].add([data])
        if not self._flush(host):
            events = selectors.EVENT_READ | selectors.EVENT_WRITE
            self._selector.modify(self._sockets[host], events, host)

    def _flush(self, host: str) -> bool:
        """Returns whether nothing is left to send."""
        try:
            return self._send_queues[host].flush()
        except OSError:  # The next read finds that the agent is gone.
            return True

    def wait(self, seconds: float) -> list[Arrival]:
        arrivals: list[Arrival] = []
        for key, events in self._selector.select(seconds):
            host = key.data
            if host is None:
                self._waker.reset()
                continue
            if events & selectors.EVENT_WRITE and self._flush(host):
                self._selector.modify(key.fileobj, selectors.EVENT_READ, host)
            if events & selectors.EVENT_READ:
                with suppress(BlockingIOError):
                    data = self._read(host)
                    arrivals.append(AgentData(host, data) if data else AgentGone(host))
        return arrivals

    def _read(self, host: str) -> bytes:
        """Returns the next bytes from the agent, or no bytes once the agent is gone."""
        try:
            count = self._sockets[host].recv_into(self._read_buffer)
        except BlockingIOError:
            raise
        except OSError:
            return b""
        return bytes(self._read_buffer[:count])

    def wake(self) -> None:
        """Make `wait` return at once. This is safe in a signal handler, and in any thread."""
        self._waker.wake()

    def close(self) -> None:
        for host in list(self._sockets):
            self.remove(host)
        self._selector.close()
        self._waker.close()
