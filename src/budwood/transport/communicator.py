"""One process's view of its group: collective operations that are finished whoever dies.

An operation is a function. If the group changes while it runs, it is run again with the new
ranks, unless a peer had completed it: then that peer's result is taken. So an operation must be
safe to run twice, and must return the same result on every rank.
"""

from __future__ import annotations

import math
import pickle
import socket
import sys
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from budwood.protocol.commands import Launch, Membership
from budwood.transport.mesh import Mesh, PeerLost
from budwood.transport.sockets import Sockets, socket_name

T = TypeVar("T")
PackState = Callable[[], list[Any]]
"""Returns the state for a new worker, as the pieces of one message."""
_MAKE_THE_SAME_CALLS = (
    "Every rank must make the same calls of batches, backward, evaluate, barrier and broadcast"
)


def has_own_process_group() -> bool:
    """Whether the function has set up `torch.distributed` by itself, as it would for torchrun."""
    distributed = sys.modules.get("torch.distributed")
    return distributed is not None and distributed.is_available() and distributed.is_initialized()


class RequestMembership(Protocol):
    """Asks the driver for the group's next membership, and waits for the answer."""

    def __call__(
        self, *, operations: int | None, is_elastic: bool, is_between_batches: bool, waited: float
    ) -> Membership: ...


class Communicator:
    """The collective operations of a group. This base class is a group of one."""

    rank = 0
    size = 1
    local_rank = 0
    operations = 0
    """The number of operations that are complete."""
    is_elastic = False
    """Whether the group can go on with other processes."""
    on_one_host = True
    has_given_a_slice = False
    """In the current step, the function has taken a slice of a batch that other ranks share."""
    latest_slice: Any = None
    """The data of the latest such slice that the function has loaded."""

    def run(self, operation: Callable[[], T]) -> T:
        """Run one operation. Every rank must run the same operations, in the same order."""
        return operation()

    def gather(self, purpose: object, value: T) -> list[T]:
        """Inside an operation, returns every rank's value. All must give the same `purpose`."""
        return [value]

    def broadcast(self, purpose: object, value: T) -> T:
        """Returns rank 0's value. This is an operation of its own."""

        def operation() -> Any:
            return self.gather(purpose, value if self.rank == 0 else None)[0]

        result: T = self.run(operation)
        return result


class MeshConnector:
    """Connects one process to its peers, anew for each membership. The simulator has its own."""

    def __init__(self, launch: Launch, sockets: Sockets) -> None:
        self.host = sockets.host
        self._launch = launch
        self._sockets = sockets
        self._listener: socket.socket | None = None

    def listen(self) -> None:
        """Peers may dial as soon as the driver has formed a membership with this process."""
        if self._listener is None:
            self._listener = self._sockets.listen(self._name_of(self._launch.process_number))

    def connect(self, membership: Membership, rank: int, timeout: float) -> Mesh:
        """Raises `PeerLost` if a peer is gone, or does not come in time."""

        def dial(peer: int) -> socket.socket:
            name = self._name_of(membership.members[peer])
            return self._sockets.dial(membership.hosts[peer], name)

        assert self._listener is not None
        mesh = Mesh(rank, len(membership.members))
        try:
            mesh.connect(self._listener, dial, membership.number, timeout)
        except BaseException:
            mesh.close()
            raise
        return mesh

    def close(self) -> None:
        if self._listener is not None:
            self._listener.close()
            self._sockets.remove(self._name_of(self._launch.process_number))

    def _name_of(self, process_number: int) -> str:
        return socket_name(self._launch.trial, self._launch.attempt, process_number)


class GroupCommunicator(Communicator):
    """One rank of a group. When a peer is lost, it asks the driver for a new membership."""

    def __init__(
        self,
        launch: Launch,
        connector: MeshConnector,
        request_membership: RequestMembership,
        *,
        hang_timeout: float,
        transport: str = "auto",
    ) -> None:
        place = launch.place
        assert place is not None
        self.rank = place.rank
        self.size = place.size
        self.local_rank = place.local_rank
        self.transport = transport
        """How gradients are to travel; see `AllReduce`."""
        self.has_whole_gpus = launch.resources.gpus >= 1
        self.failed_connects = 0
        """For how many memberships in a row the transport for gradients has failed to connect."""
        self.cure_for_mismatch = _MAKE_THE_SAME_CALLS
        self._process_number = launch.process_number
        self._connector = connector
        self._request_membership = request_membership
        self._hang_timeout = hang_timeout
        self._mesh: Mesh | None = Mesh(0, 1) if self.size == 1 else None
        self._last_result: Any = None
        self._seconds_waited = 0.0
        """How long this rank had waited for a peer when it gave up its last mesh."""

    @property
    def mesh(self) -> Mesh:
        """The connections of the current membership. They exist inside an operation."""
        assert self._mesh is not None
        return self._mesh

    @property
    def patience(self) -> float:
        """The seconds to wait for a peer. Only an elastic group could replace a slow one."""
        return self._hang_timeout if self.is_elastic else math.inf

    def run(self, operation: Callable[[], T]) -> T:
        operations_before = self.operations
        while self.operations == operations_before:
            try:
                if self._mesh is None:
                    self._reconnect(pack_state=None)
                else:
                    self._last_result = operation()
                    self.operations += 1
            except PeerLost as loss:
                self._disconnect(loss.waited)
        result: T = self._last_result
        return result

    def gather(self, purpose: object, value: T) -> list[T]:
        mesh = self.mesh
        if not mesh.peers:
            return [value]
        message = pickle.dumps((purpose, value), pickle.HIGHEST_PROTOCOL)
        received = mesh.exchange(dict.fromkeys(mesh.peers, message), mesh.peers, self.patience)
        values = [value] * self.size
        for peer, peers_message in received.items():
            peers_purpose, values[peer] = pickle.loads(peers_message)
            if peers_purpose != purpose:
                raise RuntimeError(
                    f"rank {self.rank} is at {purpose}, but rank {peer} at {peers_purpose}. "
                    + self.cure_for_mismatch
                )
        return values

    def become_elastic(self) -> None:
        """The next operation begins with a new membership, which tells the driver so."""
        self.is_elastic = True
        self._disconnect(0)

    def admit_new_workers(self, pack_state: PackState) -> None:
        """Between two batches or steps, take in the workers that wait to join."""
        self._disconnect(0)
        try:
            self._reconnect(pack_state)
        except PeerLost as loss:
            self._disconnect(loss.waited)

    def join(self) -> bytearray:
        """Wait until the group takes this new worker in. Returns the state that a peer sends."""
        self.is_elastic = True
        while True:
            try:
                membership = self._connect(operations=None, is_between_batches=False)
                return self._catch_up_with(membership)
            except PeerLost as loss:
                self._disconnect(loss.waited)

    def close(self) -> None:
        self._disconnect(0)
        self._last_result = None
        self._connector.close()

    def _connect(self, operations: int | None, is_between_batches: bool) -> Membership:
        self._connector.listen()
        membership = self._request_membership(
            operations=operations,
            is_elastic=self.is_elastic,
            is_between_batches=is_between_batches,
            waited=self._seconds_waited,
        )
        self._seconds_waited = 0
        self.rank = membership.members.index(self._process_number)
        self.size = len(membership.members)
        self.on_one_host = len(set(membership.hosts)) == 1
        self.local_rank = membership.hosts[: self.rank].count(self._connector.host)
        self._mesh = self._connector.connect(membership, self.rank, self.patience)
        return membership

    def _reconnect(self, pack_state: PackState | None) -> None:
        """Connect to the next membership, and bring all of its ranks to the same operation."""
        membership = self._connect(self.operations, is_between_batches=pack_state is not None)
        if self._process_number == membership.source:
            self._help_others_catch_up(membership, pack_state)
        elif self.operations != membership.operations:
            self._last_result = pickle.loads(self._catch_up_with(membership))

    def _help_others_catch_up(self, membership: Membership, pack_state: PackState | None) -> None:
        rank_of = membership.members.index
        if membership.behind:
            result = pickle.dumps(self._last_result, pickle.HIGHEST_PROTOCOL)
            ranks_behind = map(rank_of, membership.behind)
            self.mesh.exchange(dict.fromkeys(ranks_behind, result), (), self.patience)
        if membership.newcomers:
            pieces = pack_state() if pack_state else []
            self.mesh.send_in_pieces([*map(rank_of, membership.newcomers)], pieces, self.patience)

    def _catch_up_with(self, membership: Membership) -> bytearray:
        """Returns the source's message: its last result, or for a new worker its state."""
        source = membership.members.index(membership.source)
        message = self.mesh.exchange({}, [source], self.patience)[source]
        self.operations = membership.operations
        return message

    def _disconnect(self, seconds_waited: float) -> None:
        """Closing the mesh wakes every peer that waits for this rank."""
        mesh = self._mesh
        self._mesh = None
        self._seconds_waited = seconds_waited
        if mesh is not None:
            mesh.close()
