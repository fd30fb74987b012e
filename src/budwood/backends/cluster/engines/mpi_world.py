"""Bringing the ranks of an MPI job together, and ending them when the program exits.

Every rank runs the script up to its first run on MPI. From there on only rank 0 runs the script.
The other ranks serve all of its runs, and exit when it does.
"""

from __future__ import annotations

import atexit
import sys
import time
from dataclasses import dataclass
from functools import cache

from budwood.backends import host
from budwood.backends.cluster.engines.base import HostSpec, unique_name
from budwood.backends.cluster.engines.exit_status import ExitStatus
from budwood.backends.cluster.engines.mpi_library import MPI, set_abort_status
from budwood.backends.cluster.engines.mpi_relay import (
    DRIVER_RANK,
    SLEEP_WITHOUT_AGENT,
    MessageKind,
    RelayRank,
    Tag,
)
from budwood.backends.cluster.engines.mpi_transport import Backoff, MpiTransport
from budwood.errors import BudwoodError
from budwood.protocol.hosts import Host

_SECONDS_BEFORE_EXPLAINING = 10
_SECONDS_TO_QUIT = 5
_ABORT_STATUS_FOR_SUCCESS = 256
"""mpi4py does not abort with the status 0, but a status is taken modulo 256."""


@dataclass
class MpiHost:
    """A host of the MPI job. The first of the ranks on that host runs its relay."""

    rank: int
    name: str
    address: str
    cpus: int
    cores: tuple[int, ...]
    gpus: tuple[str, ...]
    agent_number: int = 0
    """The number of the host's latest agent. The count goes on from one run to the next."""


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
    _wait_for_all_ranks()
    communicator = MPI.COMM_WORLD.Dup()
    descriptions = communicator.gather(_describe_host(communicator))
    transport = MpiTransport(communicator)
    if communicator.rank != DRIVER_RANK:
        RelayRank(transport).serve()
    assert descriptions is not None
    hosts = [description for description in descriptions if isinstance(description, MpiHost)]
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


def _describe_host(communicator: MPI.Intracomm) -> MpiHost | BudwoodError | None:
    """On the first rank of each host, returns that host, or an error for rank 0 to raise.

    A launcher may bind each rank to a few cores and GPUs. The host has those of all its ranks.
    """
    ranks_on_host = communicator.Split_type(MPI.COMM_TYPE_SHARED, key=communicator.rank)
    cores_by_rank = ranks_on_host.gather(host.allowed_cores())
    gpus_by_rank = ranks_on_host.gather(host.visible_gpus())
    if cores_by_rank is None or gpus_by_rank is None:
        return None
    cores = tuple(sorted({core for cores in cores_by_rank for core in cores}))
    gpus = tuple(dict.fromkeys(gpu for gpus in gpus_by_rank for gpu in gpus))
    name = MPI.Get_processor_name()
    try:
        address = host.own_address()
    except ValueError as error:
        return BudwoodError(f"on the host {name}, {error}")
    cpus = host.usable_cpus(cores=len(cores))
    return MpiHost(communicator.rank, name, address, cpus, cores, gpus)
