"""The cores and GPUs of a run's hosts, and which trial holds which."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from budwood.protocol.hosts import SLACK, Host
from budwood.protocol.records import Resources


class Share(NamedTuple):
    """Where one process runs."""

    host: str
    gpus: tuple[int, ...] = ()


@dataclass
class Holding:
    need: Resources
    """Of each worker. A server takes as many cores, and no GPU."""
    workers: list[Share] = field(default_factory=list)
    servers: list[Share] = field(default_factory=list)


def why_it_cannot_fit(
    need: Resources, hosts: Sequence[Host], workers: int = 1, servers: int = 0
) -> str | None:
    """Why a request can never be met, if it cannot. With no hosts, any may yet come."""
    if not hosts or (workers + servers == 1 and hosts[0].room_for(need)):
        return None
    cpus, gpus = max(host.cpus for host in hosts), max(len(host.gpus) for host in hosts)
    who = "this process" if len(hosts) == 1 else "the largest host"
    if need.cpus > cpus + SLACK:
        return f"cpus={need.cpus:g} cannot fit: {who} may use {cpus:g}"
    if need.gpus > gpus:
        return f"gpus={need.gpus:g} cannot fit: {who} can see {gpus}"
    if (room := Pool(hosts, servers).most_workers(need)) < workers:
        return (
            f"workers={workers} cannot fit{f' beside servers={servers}' if servers else ''}: with "
            f"cpus={need.cpus:g} and gpus={need.gpus:g} for each, there is room for {room}"
        )
    return None


class Pool:
    def __init__(self, hosts: Iterable[Host], servers: int = 0) -> None:
        """Each trial has `servers` processes beside its workers."""
        self._servers = servers
        self.hosts: dict[str, Host] = {}
        self.free: dict[str, Host] = {}
        """Below zero where a host has shrunk under its trials."""
        self._open: dict[str, Host] = {}
        """Those of `free` that have any core left, which in a busy run are few."""
        self._held: dict[int, Holding] = {}
        for host in hosts:
            self.resize(host)

    def resize(self, host: Host) -> None:
        """A host's list of GPUs only ever gets longer."""
        old = self.hosts.get(host.name) or Host(host.name, 0)
        free = self.free.setdefault(host.name, Host(host.name, 0))
        used = [had - left for had, left in zip(old.gpus, free.gpus, strict=True)]
        used += [0] * (len(host.gpus) - len(used))
        free.gpus = tuple(has - taken for has, taken in zip(host.gpus, used, strict=True))
        self.hosts[host.name] = host
        self._add_cpus(free, host.cpus - old.cpus)

    def lose(self, name: str) -> list[int]:
        """Returns the trials that held a part of it."""
        for hosts in (self.hosts, self.free, self._open):
            hosts.pop(name, None)
        losers = []
        for trial, holding in self._held.items():
            for shares in (holding.workers, holding.servers):
                if any(share.host == name for share in shares):
                    shares[:] = [share for share in shares if share.host != name]
                    losers.append(trial)
        return losers

    def room_for(self, need: Resources) -> int:
        """How many such processes would fit now."""
        return sum([host.room_for(need) for host in self._open.values()])

    def most_workers(self, need: Resources) -> int:
        """Of one more trial."""
        beside_servers = self.room_for(Resources(need.cpus)) - self._servers
        return max(min(self.room_for(need), beside_servers), 0)

    def seats_for(self, need: Resources, workers: int, on_loan: int = 0) -> int:
        """How many more trials would fit, if `on_loan` shares came back."""
        seats = (self.room_for(need) + on_loan) // workers
        if not self._servers:
            return seats
        by_cores = (self.room_for(Resources(need.cpus)) + on_loan) // (workers + self._servers)
        return min(seats, by_cores)

    def take(self, trial: int, need: Resources, workers: int, near: str | None = None) -> bool:
        """Take all the shares of a trial, or none. It goes to the host `near`, if it fits there."""
        if not self.seats_for(need, workers):
            return False
        holding, first = self._held.setdefault(trial, Holding(need)), self._open.get(near or "")
        near = near if first and first.room_for(need) >= workers else None
        for shares, own, count in (
            (holding.workers, need, workers),
            (holding.servers, Resources(need.cpus), self._servers),
        ):
            for _ in range(count):
                shares.append(self._take_one(own, [near]))
                near = shares[-1].host
        return True

    def grow(self, trial: int) -> bool:
        """Take the share of one more worker."""
        holding = self._held[trial]
        if not self.room_for(holding.need):
            return False
        near = [share.host for share in (*holding.workers, *holding.servers)]
        holding.workers.append(self._take_one(holding.need, near))
        return True

    def _take_one(self, need: Resources, near: Sequence[str | None]) -> Share:
        known = (self._open.get(name or "") for name in near)
        host = next((host for host in known if host and host.room_for(need)), None)
        host = host or max(self._open.values(), key=lambda host: host.room_for(need))
        # The fullest GPU that fits goes first, which leaves whole ones for whole requests.
        least = min(need.gpus, 1) - SLACK
        fitting = sorted([(free, gpu) for gpu, free in enumerate(host.gpus) if free >= least])
        share = Share(host.name, tuple([gpu for _, gpu in fitting[: math.ceil(need.gpus)]]))
        self._adjust(need, share, -1)
        return share

    def held(self, trial: int) -> Holding:
        return self._held[trial]

    def has_all(self, trial: int, workers: int) -> bool:
        holding = self._held.get(trial)
        if holding is None:
            return False
        return len(holding.workers) >= workers and len(holding.servers) == self._servers

    def give_back(self, trial: int, share: Share) -> None:
        holding = self._held[trial]
        holding.workers.remove(share)
        self._adjust(holding.need, share, +1)

    def release(self, trial: int) -> None:
        if holding := self._held.pop(trial, None):
            for share in (*holding.workers, *holding.servers):
                self._adjust(holding.need, share, +1)

    def _adjust(self, need: Resources, share: Share, sign: int) -> None:
        free = self.free[share.host]
        self._add_cpus(free, sign * need.cpus)
        if share.gpus:
            change = sign * min(need.gpus, 1)
            free.gpus = tuple(left + change * (n in share.gpus) for n, left in enumerate(free.gpus))

    def _add_cpus(self, free: Host, cpus: float) -> None:
        free.cpus += cpus
        if free.cpus > SLACK:
            self._open[free.name] = free
        else:
            self._open.pop(free.name, None)
