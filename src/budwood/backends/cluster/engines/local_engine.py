"""The engine for agents on this very machine."""

from __future__ import annotations

import select
import socket
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

from budwood.backends.cluster.engines.base import AGENT_DIED, Arrival, Engine, HostSpec
from budwood.backends.cluster.relay import Relay


class LocalEngine(Engine):
    def __init__(self, sites: Sequence[HostSpec] = ()) -> None:
        self.fixed = sites
        self._relays: dict[str, Relay] = {}
        self._unsent: dict[str, deque[memoryview]] = {}
        self._woken, self._waker = socket.socketpair()
        self._waker.setblocking(False)

    def connect(self, host: str) -> None:
        self._relays[host], self._unsent[host] = Relay(), deque()
        self._relays[host].socket.setblocking(False)

    def disconnect(self, host: str) -> None:
        if relay := self._relays.pop(host, None):
            del self._unsent[host]
            relay.stop()

    def can_send(self, host: str) -> bool:
        return not self._unsent[host]

    def send(self, host: str, data: bytes) -> None:
        if host in self._relays:
            self._unsent[host].append(memoryview(data))
            self._flush(host)

    def _flush(self, host: str) -> None:
        unsent = self._unsent[host]
        try:
            while unsent:
                if rest := unsent[0][self._relays[host].socket.send(unsent[0]) :]:
                    unsent[0] = rest
                else:
                    unsent.popleft()
        except BlockingIOError:
            pass
        except OSError:
            unsent.clear()  # The next read tells that it has gone.

    def wait(self, seconds: float) -> list[Arrival]:
        poller, hosts = select.poll(), {r.socket.fileno(): host for host, r in self._relays.items()}
        poller.register(self._woken, select.POLLIN)
        for descriptor, host in hosts.items():
            poller.register(descriptor, select.POLLIN | select.POLLOUT * bool(self._unsent[host]))
        arrivals: list[Arrival] = []
        for descriptor, _ in poller.poll(seconds * 1000):
            if descriptor not in hosts:
                self._woken.recv(4096)
                continue
            self._flush(host := hosts[descriptor])
            with suppress(BlockingIOError):
                arrivals.append((host, self._relays[host].read() or AGENT_DIED))
        return arrivals

    def wake(self) -> None:
        with suppress(OSError):
            self._waker.send(b"!")

    def close(self) -> None:
        for host in list(self._relays):
            self.disconnect(host)
        self._woken.close()
        self._waker.close()
