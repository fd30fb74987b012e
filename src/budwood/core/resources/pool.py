"""The cores and GPUs of a run's hosts, and which trial holds which of them."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec import Struct, field

from budwood.core.sorted_index import SortedIndex
from budwood.protocol.hosts import SLACK, Host
from budwood.protocol.records import Resources

_MOST_NEEDS_FOLLOWED = 16
"""The pool keeps count of the room for so many different needs, and counts anew for any more."""


class Placement(NamedTuple):
    """Where one process runs."""

    host: str
    gpus: tuple[int, ...] = ()


class Allocation(Struct):
    """All that one trial holds: a placement for each of its processes."""

    need: Resources
    """What each worker needs. A server takes as many cores as a worker, and no GPU."""
    workers: list[Placement] = field(default_factory=list)
    servers: list[Placement] = field(default_factory=list)


def why_it_cannot_fit(
    need: Resources, hosts: Sequence[Host], workers: int = 1, servers: int = 0
) -> str | None:
    """Returns why a trial can never get these resources, or None if it can.

    If no hosts are known, an engine may yet grant anything.
    """
    if not hosts:
        return None
    if workers + servers == 1 and hosts[0].room_for(need):
        return None
    largest = "this process" if len(hosts) == 1 else "the largest host"
    most_cpus = max(host.cpus for host in hosts)
    if need.cpus > most_cpus + SLACK:
        return f"cpus={need.cpus:g} cannot fit: {largest} may use {most_cpus:g}"
    most_gpus = max(len(host.gpus) for host in hosts)
    if need.gpus > most_gpus:
        return f"gpus={need.gpus:g} cannot fit: {largest} can see {most_gpus} GPUs"
    room = Pool(hosts, servers).most_workers(need)
    if room < workers:
        beside_servers = f" beside servers={servers}" if servers else ""
        return (
            f"workers={workers} cannot fit{beside_servers}: with cpus={need.cpus:g} and "
            f"gpus={need.gpus:g} for each, there is room for {room}"
        )
    return None


def _server_need(worker_need: Resources) -> Resources:
    return Resources(worker_need.cpus)


class _Room:
    """How many processes of one need fit on each host that has free cores, and on all of them.

    A host is known by its number.
    """

    def __init__(self, need: Resources, hosts: dict[int, Host]) -> None:
        self._need = need
        self._counts = {number: host.room_for(need) for number, host in hosts.items()}
        self.total = sum(self._counts.values())
        self._most_first = SortedIndex()
        """The hosts by their counts, which are negated."""
        self._unsorted = set(hosts)
        """The hosts whose counts have changed since `_most_first` was brought up to date."""

    def update(self, number: int, free: Host) -> None:
        count = free.room_for(self._need)
        self.total += count - self._counts.get(number, 0)
        self._counts[number] = count
        self._unsorted.add(number)

    def remove(self, number: int) -> None:
        """The host has no free core any more."""
        self.total -= self._counts.pop(number)
        self._unsorted.discard(number)
        if number in self._most_first.keys:
            self._most_first.set(number, None)

    def host_with_most_room(self) -> int:
        if len(self._counts) == 1:  # This is the usual case in a busy run.
            return next(iter(self._counts))
        for number in self._unsorted:
            self._most_first.set(number, -self._counts[number])
        self._unsorted.clear()
        _, number = self._most_first[0]
        return number


class Pool:
    """Keeps count of what is free on each host, and places processes there."""

    def __init__(self, hosts: Iterable[Host], servers: int = 0) -> None:
        """Each trial has `servers` processes beside its workers."""
        self._servers = servers
        self.hosts: dict[str, Host] = {}
        """All that the run may use of each host."""
        self.free: dict[str, Host] = {}
        """What no trial holds. An amount is below zero if a host has shrunk under its trials."""
        self._with_free_cores: dict[int, Host] = {}
        """The hosts of `free` that have any core left, numbered as they came to have one."""
        self._numbers: dict[str, int] = {}
        """The number of each of those hosts, by its name."""
        self._new_numbers = itertools.count()
        self._rooms: dict[tuple[float, float], _Room] = {}
        """The room for each need that was asked about, by the need's cores and GPUs."""
        self._allocations: dict[int, Allocation] = {}
        self._tenants: dict[str, Counter[int]] = {}
        """For each host, the number of placements that each trial has there."""
        for host in hosts:
            self.resize(host)

    # Hosts come and go.

    def resize(self, host: Host) -> None:
        """Add a host, or change its amount. A host's list of GPUs only ever gets longer."""
        old = self.hosts.get(host.name) or Host(host.name, 0)
        free = self.free.setdefault(host.name, Host(host.name, 0))
        in_use = [whole - left for whole, left in zip(old.gpus, free.gpus, strict=True)]
        in_use += [0] * (len(host.gpus) - len(in_use))
        free.gpus = tuple(whole - used for whole, used in zip(host.gpus, in_use, strict=True))
        self.hosts[host.name] = host
        self._tenants.setdefault(host.name, Counter())
        self._add_cpus(free, host.cpus - old.cpus)

    def remove_host(self, name: str) -> list[int]:
        """Returns the ids of the trials that held a part of the host."""
        self.hosts.pop(name, None)
        self.free.pop(name, None)
        self._note_no_free_core(name)
        affected = list(self._tenants.pop(name, ()))
        for trial_id in affected:
            allocation = self._allocations[trial_id]
            allocation.workers = [each for each in allocation.workers if each.host != name]
            allocation.servers = [each for each in allocation.servers if each.host != name]
        return affected

    # How much would fit.

    def room_for(self, need: Resources) -> int:
        """Returns how many such processes would fit now."""
        return self._room(need).total

    def _room(self, need: Resources) -> _Room:
        key = need.cpus, need.gpus
        if key not in self._rooms:
            if len(self._rooms) == _MOST_NEEDS_FOLLOWED:
                del self._rooms[next(iter(self._rooms))]
            self._rooms[key] = _Room(need, self._with_free_cores)
        return self._rooms[key]

    def most_workers(self, need: Resources) -> int:
        """Returns how many workers one more trial could have, beside its servers."""
        beside_servers = self.room_for(_server_need(need)) - self._servers
        return max(min(self.room_for(need), beside_servers), 0)

    def slots_for(self, need: Resources, workers: int, on_loan: int = 0) -> int:
        """Returns how many more trials would fit, if `on_loan` workers gave their room back."""
        slots = (self.room_for(need) + on_loan) // workers
        if not self._servers:
            return slots
        by_cores = (self.room_for(_server_need(need)) + on_loan) // (workers + self._servers)
        return min(slots, by_cores)

    def needs_of_one_trial(self, need: Resources, workers: int) -> list[Resources]:
        """Returns the need of each of a trial's processes, with its servers last."""
        return [need] * workers + [_server_need(need)] * self._servers

    # What trials hold.

    def allocation_of(self, trial_id: int) -> Allocation:
        return self._allocations[trial_id]

    def has_all(self, trial_id: int, workers: int) -> bool:
        """Returns True if the trial holds room for all its servers and for so many workers."""
        allocation = self._allocations.get(trial_id)
        if allocation is None:
            return False
        return len(allocation.workers) >= workers and len(allocation.servers) == self._servers

    def take(self, trial_id: int, need: Resources, workers: int, near: str | None = None) -> bool:
        """Place all the processes of a trial, or none. Returns True if they are placed.

        The trial goes to the host `near` if all its workers fit there. Each further process goes
        to the host of the process before it, if it can.
        """
        if not self.slots_for(need, workers):
            return False
        allocation = self._allocations.setdefault(trial_id, Allocation(need))
        preferred = []
        if near in self._numbers and self.free[near].room_for(need) >= workers:
            preferred = [near]
        for _ in range(workers):
            allocation.workers.append(self._place(trial_id, need, preferred))
            preferred = [allocation.workers[-1].host]
        for _ in range(self._servers):
            allocation.servers.append(self._place(trial_id, _server_need(need), preferred))
            preferred = [allocation.servers[-1].host]
        return True

    def grow(self, trial_id: int) -> bool:
        """Place one more worker of the trial. Returns True if there was room."""
        allocation = self._allocations[trial_id]
        if not self.room_for(allocation.need):
            return False
        preferred = [placement.host for placement in allocation.workers + allocation.servers]
        allocation.workers.append(self._place(trial_id, allocation.need, preferred))
        return True

    def give_back(self, trial_id: int, worker: Placement) -> None:
        """Free the room of one of the trial's workers."""
        allocation = self._allocations[trial_id]
        allocation.workers.remove(worker)
        self._vacate(trial_id, allocation.need, worker)

    def release(self, trial_id: int) -> None:
        """Free all that the trial holds, if it holds anything."""
        if (allocation := self._allocations.pop(trial_id, None)) is not None:
            for placement in allocation.workers + allocation.servers:
                self._vacate(trial_id, allocation.need, placement)

    def _place(self, trial_id: int, need: Resources, preferred_hosts: Sequence[str]) -> Placement:
        host = self._choose_host(need, preferred_hosts)
        placement = Placement(host.name, _choose_gpus(host, need))
        self._change_free(need, placement, sign=-1)
        self._tenants[host.name][trial_id] += 1
        return placement

    def _vacate(self, trial_id: int, need: Resources, placement: Placement) -> None:
        self._change_free(need, placement, sign=+1)
        tenants = self._tenants[placement.host]
        tenants[trial_id] -= 1
        if not tenants[trial_id]:
            tenants.pop(trial_id)

    def _choose_host(self, need: Resources, preferred_hosts: Sequence[str]) -> Host:
        """Returns the first preferred host that has room, or else the host with the most room."""
        for name in preferred_hosts:
            if name in self._numbers and self.free[name].room_for(need):
                return self.free[name]
        return self._with_free_cores[self._room(need).host_with_most_room()]

    def _change_free(self, need: Resources, placement: Placement, sign: int) -> None:
        free = self.free[placement.host]
        if placement.gpus:
            shares = list(free.gpus)
            for gpu in placement.gpus:
                shares[gpu] += sign * min(need.gpus, 1)
            free.gpus = tuple(shares)
        self._add_cpus(free, sign * need.cpus)

    def _add_cpus(self, free: Host, cpus: float) -> None:
        """Call this after any change of the host's GPUs, since it also counts the room anew."""
        free.cpus += cpus
        if free.cpus <= SLACK:
            self._note_no_free_core(free.name)
            return
        if free.name not in self._numbers:
            self._numbers[free.name] = next(self._new_numbers)
        number = self._numbers[free.name]
        self._with_free_cores[number] = free
        for room in self._rooms.values():
            room.update(number, free)

    def _note_no_free_core(self, name: str) -> None:
        if (number := self._numbers.pop(name, None)) is not None:
            del self._with_free_cores[number]
            for room in self._rooms.values():
                room.remove(number)


def _choose_gpus(free: Host, need: Resources) -> tuple[int, ...]:
    """The fullest GPU that fits goes first, which leaves whole GPUs for whole requests."""
    if not need.gpus:
        return ()
    least_share = min(need.gpus, 1) - SLACK
    fitting = [gpu for gpu, share in enumerate(free.gpus) if share >= least_share]
    fitting.sort(key=lambda gpu: free.gpus[gpu])
    return tuple(fitting[: math.ceil(need.gpus)])
