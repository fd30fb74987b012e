"""MPI as the engine. Rank 0 is the driver, and the first rank of each host is that host's relay."""

from __future__ import annotations

from collections.abc import Sequence

from budwood.backends.cluster.engines import mpi_world
from budwood.backends.cluster.engines.base import AgentData, AgentGone, Arrival, HostSpec
from budwood.backends.cluster.engines.local_engine import LocalEngine
from budwood.backends.cluster.engines.mpi_relay import (
    AGENT_NUMBERS,
    DRIVER_RANK,
    SLEEP_WITH_AGENT,
    MessageKind,
    Tag,
)
from budwood.backends.cluster.engines.mpi_transport import Backoff


class MpiEngine(LocalEngine):
    """Reaches other hosts through MPI, and the driver's own host as `LocalEngine` does."""

    def __init__(self, hosts: Sequence[HostSpec]) -> None:
        super().__init__(hosts)
        self.driver_address = hosts[0].address
        self._world = mpi_world.join()
        self._transport = self._world.transport
        self._backoff = Backoff(SLEEP_WITH_AGENT)
        self._other_hosts = {
            name: host for name, host in self._world.hosts.items() if host.rank != DRIVER_RANK
        }
        self._connected_hosts_by_rank: dict[int, str] = {}
        self._world.exit_status.stop_watching()

    def _send_to_rank(self, host: str, kind: MessageKind, data: bytes = b"") -> None:
        other = self._other_hosts[host]
        self._transport.send(other.rank, Tag(other.agent_number, kind).encode(), data)
        self._backoff.reset()

    def connect(self, host: str) -> None:
        if host not in self._other_hosts:
            super().connect(host)
            return
        other = self._other_hosts[host]
        other.agent_number = (other.agent_number + 1) % AGENT_NUMBERS
        self._connected_hosts_by_rank[other.rank] = host
        self._send_to_rank(host, MessageKind.START)

    def disconnect(self, host: str) -> None:
        if host not in self._other_hosts:
            super().disconnect(host)
            return
        del self._connected_hosts_by_rank[self._other_hosts[host].rank]
        self._send_to_rank(host, MessageKind.STOP)

    def can_send(self, host: str) -> bool:
        if host not in self._other_hosts:
            return super().can_send(host)
        rank = self._other_hosts[host].rank
        self._transport.advance_sends_to(rank)
        return not self._transport.has_unsent(rank)

    def send(self, host: str, data: bytes) -> None:
        if host not in self._other_hosts:
            super().send(host, data)
            return
        self._send_to_rank(host, MessageKind.DATA, data)

    def wait(self, seconds: float) -> list[Arrival]:
        """Poll MPI once and pause once, rather than loop, so that the driver acts on signals."""
        if not self._other_hosts:
            return super().wait(seconds)
        arrivals = self._receive_from_ranks()
        has_sent = self._transport.advance_sends()
        if arrivals or has_sent:
            self._backoff.reset()
            return arrivals + super().wait(0)
        return super().wait(min(seconds, self._backoff.pause))

    def _receive_from_ranks(self) -> list[Arrival]:
        arrivals: list[Arrival] = []
        for message in self._transport.receive():
            tag = Tag.decode(message.tag)
            host = self._connected_hosts_by_rank.get(message.rank)
            if host is None or tag.agent_number != self._other_hosts[host].agent_number:
                continue  # The message is from an agent that has been given up.
            if tag.kind is MessageKind.DATA:
                arrivals.append(AgentData(host, message.data))
            else:
                arrivals.append(AgentGone(host, message.data.decode()))
        return arrivals

    def close(self) -> None:
        super().close()
        ranks = [other.rank for other in self._other_hosts.values()]
        if any(self._transport.may_be_unreachable(rank) for rank in ranks):
            # The job may have to be aborted at exit, and the abort needs the program's status.
            self._world.exit_status.watch()
