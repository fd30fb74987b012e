"""One process's view of its group: collective operations that are finished whoever dies.

An operation is a function. If the group changes while it runs, it is run again with the new
ranks, unless a peer had completed it: then that peer's result is taken.
"""

from __future__ import annotations

import math
import pickle
import socket
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from budwood.protocol.commands import Launch, Membership
from budwood.transport.mesh import Mesh, PeerLost
from budwood.transport.sockets import Sockets, socket_name

T = TypeVar("T")
Ask = Callable[[int | None, bool, float], Membership]
"""Takes the operations done, whether this is between two batches, and the time waited."""
Snapshot = Callable[[], list[Any]]
"""Gives a newcomer's state, as the pieces of one message."""


class Communicator:
    """By itself, a team of one."""

    rank, size, operations = 0, 1, 0
    elastic = False
    on_one_host = True

    def run(self, operation: Callable[[], T]) -> T:
        return operation()

    def gather(self, tag: object, value: T) -> list[T]:
        """Inside an operation: every rank's value. `tag` says what for, and must be the same."""
        return [value]


class GroupCommunicator(Communicator):
    def __init__(self, launch: Launch, sockets: Sockets, ask: Ask, patience: float) -> None:
        place = launch.place
        assert place is not None
        self._member, self.rank, self.size = launch.process_number, place.rank, place.size
        self.local_rank = place.local_rank
        self._sockets, self._name = sockets, partial(socket_name, launch.trial, launch.attempt)
        self._ask, self._patience = ask, patience
        self._listener: socket.socket | None = None
        self._mesh: Mesh | None = Mesh(0, 1) if self.size == 1 else None
        self._last: Any = None
        self._waited = 0.0
        self.failed_connects = 0
        """For how many memberships in a row the transport for gradients has failed to connect."""

    @property
    def mesh(self) -> Mesh:
        assert self._mesh is not None
        return self._mesh

    @property
    def patience(self) -> float:
        """Outside the loop a rank may be busy for any length of time, and none could replace it."""
        return self._patience if self.elastic else math.inf

    def run(self, operation: Callable[[], T]) -> T:
        done = self.operations
        while self.operations == done:
            try:
                if self._mesh is None:
                    self._regroup(self.operations)
                else:
                    self._last = operation()
                    self.operations += 1
            except PeerLost as broken:
                self._leave(broken.waited)
        result: T = self._last
        return result

    def gather(self, tag: object, value: T) -> list[T]:
        mesh = self.mesh
        if not mesh.peers:
            return [value]
        message = pickle.dumps((tag, value), pickle.HIGHEST_PROTOCOL)
        heard = mesh.exchange(dict.fromkeys(mesh.peers, message), mesh.peers, self.patience)
        values = [value] * self.size
        for peer, data in heard.items():
            theirs, values[peer] = pickle.loads(data)
            if theirs != tag:
                raise RuntimeError(
                    f"rank {self.rank} is at {tag}, but rank {peer} at {theirs}. Every rank must "
                    "make the same calls of batches, backward, evaluate, barrier and broadcast"
                )
        return values

    def become_elastic(self) -> None:
        """The next operation begins by telling the driver so."""
        self.elastic = True
        self._leave(0)

    def welcome(self, snapshot: Snapshot) -> None:
        """Between two batches: take in whoever is waiting to join."""
        self._leave(0)
        try:
            self._regroup(self.operations, snapshot)
        except PeerLost as broken:
            self._leave(broken.waited)

    def join(self) -> bytearray:
        """Wait to be taken in. Returns a peer's snapshot."""
        while True:
            try:
                return self._regroup(None)
            except PeerLost as broken:
                self._leave(broken.waited)

    def _regroup(self, operations: int | None, snapshot: Snapshot | None = None) -> bytearray:
        if self._listener is None:
            self._listener = self._sockets.listen(self._name(self._member))
        group = self._ask(operations, snapshot is not None, self._waited)
        members, self._waited = group.members, 0
        self.rank, self.size = members.index(self._member), len(members)
        self.on_one_host = len(set(group.hosts)) == 1
        self.local_rank = group.hosts[: self.rank].count(self._sockets.host)
        self._mesh = mesh = Mesh(self.rank, self.size)

        def dial(rank: int) -> socket.socket:
            return self._sockets.dial(group.hosts[rank], self._name(members[rank]))

        mesh.connect(self._listener, dial, group.number, self.patience)
        if self._member == group.source:
            last = pickle.dumps(self._last, pickle.HIGHEST_PROTOCOL) if group.behind else b""
            gifts = {members.index(member): last for member in group.behind}
            mesh.exchange(gifts, (), self.patience)
            if newcomers := [members.index(member) for member in group.newcomers]:
                mesh.send_in_pieces(newcomers, snapshot() if snapshot else [], self.patience)
        elif operations != group.operations:
            source = members.index(group.source)
            gift = mesh.exchange({}, [source], self.patience)[source]
            self._last = None if operations is None else pickle.loads(gift)
            self.operations = group.operations
            return gift
        return bytearray()

    def _leave(self, waited: float) -> None:
        mesh, self._mesh, self._waited = self._mesh, None, waited
        if mesh is not None:
            mesh.close()

    def close(self) -> None:
        self._leave(0)
        self._last = None
        if self._listener is not None:
            self._listener.close()
            self._sockets.remove(self._name(self._member))
