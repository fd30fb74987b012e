"""MPI as the engine. Rank 0 drives, and the first rank of each host is that host's relay.

Every rank runs the script up to its first run on MPI. From there on only rank 0 does: the others
serve all its runs, and exit when it does.
"""

from __future__ import annotations

import atexit
import math
import os
import signal
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import NoReturn

from budwood.backends import host
from budwood.backends.cluster.engines.base import AGENT_DIED, Arrival, HostSpec, unique_name
from budwood.backends.cluster.engines.exit_status import ExitStatus
from budwood.backends.cluster.engines.local_engine import LocalEngine
from budwood.errors import BudwoodError
from budwood.protocol.hosts import Host

# UCX would give an idle connection up after an outage of some 15 s, and crash at its next use.
os.environ.setdefault("UCX_TCP_KEEPIDLE", "inf")

try:
    from mpi4py import MPI
    from mpi4py.run import set_abort_status

    from budwood.backends.cluster.engines.mpi_transport import Backoff, MpiTransport
except RuntimeError as error:  # That is how mpi4py says that it found no library.
    raise BudwoodError(
        f'backend="mpi" needs an MPI library; for one, pip install mpich. mpi4py says: {error}'
    ) from None

_START, _DATA, _STOP, _QUIT = range(_KINDS := 4)
"""The rest of a tag numbers the agents of a host, so that an old one's bytes are told apart."""
_NUMBERS = 8000
_LONGEST_PAUSE, _PAUSE_WITH_NO_AGENT = 0.01, 0.05
_SECONDS_TO_QUIT, _SPEAK_UP_AFTER = 5, 10
_SUCCESS = 256
"""mpi4py does not abort with the status 0, but a status is taken modulo 256."""


@dataclass
class _Machine:
    rank: int
    name: str
    address: str
    cpus: int
    cores: tuple[int, ...]
    gpus: tuple[str, ...]
    agents: int = 0


class World:
    def __init__(self, post: MpiTransport, machines: list[_Machine]) -> None:
        self.post = post
        self.exit_status = ExitStatus()
        self.machines: dict[str, _Machine] = {}
        for machine in machines:
            self.machines[unique_name(machine.name, self.machines)] = machine

    def host_specs(self) -> list[HostSpec]:
        is_one = len({(own.name, own.address) for own in self.machines.values()}) == 1
        return [
            HostSpec(
                Host(name, own.cpus, (1,) * len(own.gpus)),
                host.LOOPBACK if is_one else own.address,
                own.gpus,
                own.cores,
            )
            for name, own in self.machines.items()
        ]


@cache
def join() -> World:
    """Returns only on rank 0."""
    everyone, backoff = MPI.COMM_WORLD, Backoff(_PAUSE_WITH_NO_AGENT)
    arrived = everyone.Ibarrier()
    speak_up_at = time.monotonic() + _SPEAK_UP_AFTER
    while not arrived.Test():
        if everyone.rank == 0 and time.monotonic() > speak_up_at:
            speak_up_at = math.inf
            print('budwood: waiting for all ranks to give backend="mpi"', file=sys.stderr)
        time.sleep(backoff.pause)
    ranks = everyone.Dup()
    machines = [own for own in ranks.gather(_describe(ranks)) or () if own is not None]
    post = MpiTransport(ranks)
    if ranks.rank:
        _serve(post)
    world = World(post, [own for own in machines if isinstance(own, _Machine)])
    atexit.register(_dismiss, world, ranks.size)
    if problem := next((own for own in machines if isinstance(own, str)), None):
        raise BudwoodError(problem)
    return world


def _describe(ranks: MPI.Intracomm) -> _Machine | str | None:
    """A launcher may bind each rank to a few cores and GPUs. The host has those of all."""
    near = ranks.Split_type(MPI.COMM_TYPE_SHARED, key=ranks.rank)
    if (shares := near.gather((host.allowed_cores(), host.visible_gpus()))) is None:
        return None
    cores = tuple(sorted({core for own, _ in shares for core in own}))
    gpus = tuple(dict.fromkeys(gpu for _, own in shares for gpu in own))
    name = MPI.Get_processor_name()
    try:
        address = host.own_address()
    except ValueError as error:
        return f"on the host {name}, {error}"
    return _Machine(ranks.rank, name, address, host.usable_cpus(cores=len(cores)), cores, gpus)


def _dismiss(world: World, size: int) -> None:
    """Ends the other ranks. If some rank is out of reach, only an abort can end the job."""
    if MPI.Is_finalized():
        return
    post = world.post
    for rank in range(1, size):
        post.knock(rank)
        post.send(rank, _QUIT)
    deadline = time.monotonic() + _SECONDS_TO_QUIT
    while post.is_busy and time.monotonic() < deadline:
        post.push()
        list(post.receive())
        time.sleep(0.001)
    if post.unanswered:
        status = world.exit_status.read()
        ranks = ", ".join(map(str, sorted(post.unanswered)))
        print(
            f"budwood: MPI cannot finish without the ranks that do not answer ({ranks}), so the "
            f"job is aborted, with the program's own exit status of {status}",
            file=sys.stderr,
        )
        set_abort_status(status or _SUCCESS)


def _serve(post: MpiTransport) -> NoReturn:
    """A signal for the whole job leaves this rank there for the last saves."""
    for own in (signal.SIGTERM, signal.SIGINT):
        signal.signal(own, lambda *_: None)
    relays, backoff, agent = LocalEngine(), Backoff(_LONGEST_PAUSE), None
    while True:
        for _, tag, data in post.receive():
            backoff.reset()
            number, kind = divmod(tag, _KINDS)
            if kind == _DATA:
                relays.send("", data)
                continue
            relays.disconnect("")
            agent = number if kind == _START else None
            if kind == _START:
                try:
                    relays.connect("")
                except OSError as error:
                    post.send(0, number * _KINDS + _STOP, str(error).encode())
            elif kind == _QUIT:
                raise SystemExit(0)
        if post.push():
            backoff.reset()
        if agent is None or post.unsent(0):
            time.sleep(_PAUSE_WITH_NO_AGENT if agent is None else backoff.pause)
            continue
        for _, arrival in relays.wait(backoff.pause):
            backoff.reset()
            if isinstance(arrival, bytes):
                post.send(0, agent * _KINDS + _DATA, arrival)
            else:
                post.send(0, agent * _KINDS + _STOP)
                relays.disconnect("")


class MpiEngine(LocalEngine):
    """Rank 0's own host needs no MPI."""

    def __init__(self, sites: Sequence[HostSpec]) -> None:
        super().__init__(sites)
        self._post, self._backoff = join().post, Backoff(_LONGEST_PAUSE)
        self._far = {name: own for name, own in join().machines.items() if own.rank}
        self._connected: dict[int, str] = {}
        self.driver_address = sites[0].address
        join().exit_status.stop_watching()

    def close(self) -> None:
        super().close()
        if any(self._post.is_in_doubt(machine.rank) for machine in self._far.values()):
            join().exit_status.watch()

    def _tell(self, host: str, kind: int, data: bytes = b"") -> None:
        machine = self._far[host]
        self._post.send(machine.rank, machine.agents * _KINDS + kind, data)
        self._backoff.reset()

    def connect(self, host: str) -> None:
        if (machine := self._far.get(host)) is None:
            super().connect(host)
            return
        machine.agents, self._connected[machine.rank] = (machine.agents + 1) % _NUMBERS, host
        self._tell(host, _START)

    def disconnect(self, host: str) -> None:
        if host in self._far:
            del self._connected[self._far[host].rank]
            self._tell(host, _STOP)
        else:
            super().disconnect(host)

    def can_send(self, host: str) -> bool:
        if host not in self._far:
            return super().can_send(host)
        self._post.push()
        return not self._post.unsent(self._far[host].rank)

    def send(self, host: str, data: bytes) -> None:
        self._tell(host, _DATA, data) if host in self._far else super().send(host, data)

    def wait(self, seconds: float) -> list[Arrival]:
        """It returns after each pause, so that a signal is acted on."""
        if not self._far:
            return super().wait(seconds)
        arrivals: list[Arrival] = []
        for rank, tag, data in self._post.receive():
            number, kind = divmod(tag, _KINDS)
            if (host := self._connected.get(rank)) and number == self._far[host].agents:
                arrivals.append((host, data if kind == _DATA else data.decode() or AGENT_DIED))
        if has_moved := self._post.push() or bool(arrivals):
            self._backoff.reset()
        return arrivals + super().wait(0 if has_moved else min(seconds, self._backoff.pause))
