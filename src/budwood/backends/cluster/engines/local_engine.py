"""The engine for agents on this very machine."""

from __future__ import annotations

import select
from collections.abc import Sequence
from contextlib import suppress

from budwood.backends.cluster.engines.base import AgentData, AgentGone, Arrival, Engine, HostSpec
from budwood.backends.cluster.relay import Relay
from budwood.backends.waker import Waker
from budwood.transport.send_queue import SendQueue


class LocalEngine(Engine):
    """Runs relays in this process.

    A local run with a checkpoint URL uses this engine, and so does each MPI rank for its own host.
    """

    def __init__(self, hosts: Sequence[HostSpec] = ()) -> None:
        self.fixed_hosts = hosts
        self._relays: dict[str, Relay] = {}
        self._send_queues: dict[str, SendQueue] = {}
        self._waker = Waker()

    def connect(self, host: str) -> None:
        relay = Relay()
        relay.socket.setblocking(False)
        self._relays[host] = relay
        self._send_queues[host] = SendQueue(relay.socket)

    def disconnect(self, host: str) -> None:
        if (relay := self._relays.pop(host, None)) is not None:
            del self._send_queues[host]
            relay.stop()

    def can_send(self, host: str) -> bool:
        return self._send_queues[host].is_empty

    def send(self, host: str, data: bytes) -> None:
        if host in self._relays:
            self._send_queues[host].add([data])
            self._flush(host)

    def _flush(self, host: str) -> None:
        with suppress(OSError):  # The next read finds that the agent is gone.
            self._send_queues[host].flush()

    def wait(self, seconds: float) -> list[Arrival]:
        poller = select.poll()
        poller.register(self._waker.socket, select.POLLIN)
        hosts_by_descriptor = {relay.socket.fileno(): host for host, relay in self._relays.items()}
        for descriptor, host in hosts_by_descriptor.items():
            poller.register(descriptor, self._send_queues[host].poll_events)
        arrivals: list[Arrival] = []
        for descriptor, _ in poller.poll(seconds * 1000):
            if descriptor not in hosts_by_descriptor:
                self._waker.reset()
                continue
            host = hosts_by_descriptor[descriptor]
            self._flush(host)
            with suppress(BlockingIOError):  # The socket was ready only for sending.
                data = self._relays[host].read()
                arrivals.append(AgentData(host, data) if data else AgentGone(host))
        return arrivals

    def wake(self) -> None:
        self._waker.wake()

    def close(self) -> None:
        for host in list(self._relays):
            self.disconnect(host)
        self._waker.close()
