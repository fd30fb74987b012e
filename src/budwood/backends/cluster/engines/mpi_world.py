"""Bringing the ranks of an MPI job together, and ending them when the program exits.

Every rank runs the script up to its first run on MPI. From there on only rank 0 runs the script.
The other ranks serve all of its runs, and exit when it does.
"""

from __future__ import annotations

import atexit
import sys
import time
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from budwood.backends import host
from budwood.backends.cluster.engines.base import HostSpec, unique_name
from budwood.backends.cluster.engines.exit_status import ExitStatus
from budwood.backends.cluster.engines.mpi_library import MPI, set_abort_status, start_mpi
from budwood.backends.cluster.engines.mpi_relay import (
    DRIVER_RANK,
    SLEEP_WITHOUT_AGENT,
    MessageKind,
    RelayRank,
    Tag,
)
from budwood.backends.cluster.engines.mpi_transport import Backoff, MpiTransport
from budwood.errors import BudwoodError
from budwood.protocol.hosts import SLACK, Host
from budwood.system import gpus
from budwood.system.cores import allowed_cores, usable_cpus

_SECONDS_BEFORE_EXPLAINING = 10
_SECONDS_TO_QUIT = 5
_ABORT_STATUS_FOR_SUCCESS = 256
"""mpi4py does not abort with the status 0, but a status is taken modulo 256."""


@dataclass
class MpiHost:
    """The ranks of a machine that reach the same GPUs. The first of them runs the host's relay."""

    rank: int
    name: str
    address: str
    cpus: int
    cores: tuple[int, ...]
    gpus: tuple[str, ...]
    agent_number: int = 0
    """The number of the host's latest agent. The count goes on from one run to the next."""


class _Rank(NamedTuple):
    """What a rank may use of its machine."""

    number: int
    cores: set[int]
    gpus: list[str]
    gpu_numbering: tuple[str, ...]


class MpiWorld:
    """Rank 0's view of the MPI job. All the runs of a program share it."""

    def __init__(self, transport: MpiTransport, size: int, hosts: list[MpiHost]) -> None:
        self.transport = transport
        self.exit_status = ExitStatus()
        self.hosts: dict[str, MpiHost] = {}
        for mpi_host in hosts:
            self.hosts[unique_name(mpi_host.name, self.hosts)] = mpi_host
        self._size = size

    def host_specs(self) -> list[HostSpec]:
        machines = {(mpi_host.name, mpi_host.address) for mpi_host in self.hosts.values()}
        specs = []
        for name, mpi_host in self.hosts.items():
            capacity = Host(name, mpi_host.cpus, (1,) * len(mpi_host.gpus))
            address = host.LOOPBACK if len(machines) == 1 else mpi_host.address
            specs.append(HostSpec(capacity, address, mpi_host.gpus, mpi_host.cores))
        return specs

    def end_other_ranks(self) -> None:
        """Tell the other ranks to exit. If one is out of reach, only an abort ends the job."""
        if MPI.Is_finalized():
            return
        transport = self.transport
        for rank in range(1, self._size):
            transport.ping(rank)
            transport.send(rank, Tag(0, MessageKind.QUIT).encode())
        deadline = time.monotonic() + _SECONDS_TO_QUIT
        while transport.is_busy and time.monotonic() < deadline:
            transport.advance_sends()
            transport.receive()
            time.sleep(0.001)
        if transport.unanswering_ranks:
            self._abort_at_exit()

    def _abort_at_exit(self) -> None:
        status = self.exit_status.read()
        ranks = ", ".join(map(str, sorted(self.transport.unanswering_ranks)))
        print(
            f"budwood: MPI cannot finish without the ranks that do not answer ({ranks}), so the "
            f"job is aborted, with the program's own exit status of {status}",
            file=sys.stderr,
        )
        set_abort_status(_ABORT_STATUS_FOR_SUCCESS if status == 0 else status)


@cache
def join() -> MpiWorld:
    """Meet the other ranks. This returns only on rank 0; the others serve it from here on."""
    start_mpi()
    _wait_for_all_ranks()
    communicator = MPI.COMM_WORLD.Dup()
    descriptions = communicator.gather(_describe_machine(communicator))
    transport = MpiTransport(communicator)
    if communicator.rank != DRIVER_RANK:
        RelayRank(transport).serve()
    assert descriptions is not None
    hosts = [found for each in descriptions if isinstance(each, list) for found in each]
    world = MpiWorld(transport, communicator.size, hosts)
    atexit.register(world.end_other_ranks)
    errors = [description for description in descriptions if isinstance(description, BudwoodError)]
    if errors:
        raise errors[0]
    return world


def _wait_for_all_ranks() -> None:
    backoff = Backoff(SLEEP_WITHOUT_AGENT)
    barrier = MPI.COMM_WORLD.Ibarrier()
    explain_at = time.monotonic() + _SECONDS_BEFORE_EXPLAINING
    may_explain = MPI.COMM_WORLD.rank == DRIVER_RANK
    while not barrier.Test():
        if may_explain and time.monotonic() > explain_at:
            may_explain = False
            print('budwood: waiting for all ranks to give backend="mpi"', file=sys.stderr)
        time.sleep(backoff.pause)


def _describe_machine(communicator: MPI.Intracomm) -> list[MpiHost] | BudwoodError | None:
    """On the first rank of each machine, returns its hosts, or an error for rank 0 to raise."""
    on_machine = communicator.Split_type(MPI.COMM_TYPE_SHARED, key=communicator.rank)
    own = _Rank(communicator.rank, allowed_cores(), gpus.visible(), gpus.numbering())
    ranks = on_machine.gather(own)
    if ranks is None:
        return None
    name = MPI.Get_processor_name()
    try:
        address = host.own_address()
    except ValueError as error:
        return BudwoodError(f"on the host {name}, {error}")
    return _hosts_of(ranks, name, address)


def _hosts_of(ranks: list[_Rank], name: str, address: str) -> list[MpiHost]:
    """A launcher may bind each rank to a few cores and GPUs. A host has those of all its ranks.

    But a rank's children cannot reach the GPUs that Slurm has confined to another rank. Such ranks
    are separate hosts, which divide the cores that they have in common.
    """
    groups: defaultdict[tuple[str, ...], list[_Rank]] = defaultdict(list)
    for rank in ranks:
        groups[rank.gpu_numbering].append(rank)
    cores_of_groups = [set().union(*(rank.cores for rank in group)) for group in groups.values()]
    sharers = Counter(core for cores in cores_of_groups for core in cores)
    machine_cpus = usable_cpus(cores=len(sharers))
    hosts = []
    for group, cores in zip(groups.values(), cores_of_groups, strict=True):
        share = sum(1 / sharers[core] for core in cores) / len(sharers)
        cpus = max(int(machine_cpus * share + SLACK), 1)
        names = tuple(dict.fromkeys(gpu for rank in group for gpu in rank.gpus))
        hosts.append(MpiHost(group[0].number, name, address, cpus, tuple(sorted(cores)), names))
    return hosts
