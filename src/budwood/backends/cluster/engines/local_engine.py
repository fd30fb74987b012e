"""The engine for agents on this very machine."""

from __future__ import annotations

from collections.abc import Sequence

from budwood.backends.cluster.engines.base import Arrival, Engine, HostSpec
from budwood.backends.cluster.engines.socket_streams import SocketStreams
from budwood.backends.cluster.relay import Relay


class LocalEngine(Engine):
    """Runs relays in this process.

    A local run with a checkpoint URL uses this engine, and so does each MPI rank for its own host.
    """

    def __init__(self, hosts: Sequence[HostSpec] = ()) -> None:
        self.fixed_hosts = hosts
        self._relays: dict[str, Relay] = {}
        self._streams = SocketStreams()

    def connect(self, host: str) -> None:
        relay = Relay()
        self._relays[host] = relay
        self._streams.add(host, relay.socket)

    def disconnect(self, host: str) -> None:
        if (relay := self._relays.pop(host, None)) is not None:
            self._streams.remove(host)
            relay.stop()

    def can_send(self, host: str) -> bool:
        return self._streams.can_send(host)

    def send(self, host: str, data: bytes) -> None:
        if host in self._streams:
            self._streams.send(host, data)

    def wait(self, seconds: float) -> list[Arrival]:
        return self._streams.wait(seconds)

    def wake(self) -> None:
        self._streams.wake()

    def close(self) -> None:
        for host in list(self._relays):
            self.disconnect(host)
        self._streams.close()
