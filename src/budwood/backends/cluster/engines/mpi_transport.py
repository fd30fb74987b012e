"""Messages between MPI ranks, with no call that blocks: MPI would spin a core in each."""

from __future__ import annotations

import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress

from mpi4py import MPI

_SHORTEST, _SHARE = 0.00005, 0.1
_NUMBER_BYTES = 8
_TRUST_FOR = 5
"""The seconds after a message from a rank for which its connection is taken to be sound."""
_KNOCK = 32_766
_ANSWER = 32_767
"""The two highest tags that every MPI has. Those who use the post must keep below them."""


class Backoff:
    """MPI offers nothing to sleep on. A pause is a small share of the time since the last news."""

    def __init__(self, longest: float) -> None:
        self._longest, self._since = longest, time.monotonic()

    def reset(self) -> None:
        self._since = time.monotonic()

    @property
    def pause(self) -> float:
        return min(max((time.monotonic() - self._since) * _SHARE, _SHORTEST), self._longest)


class MpiTransport:
    """Sends and receives bytes, and writes nothing to a rank that may be out of reach.

    MPI crashes if it is given a message for a connection that TCP has given up. So a rank that has
    been silent for a while gets a single *knock*, and all else for it waits for the answer.

    Messages are numbered. If MPI has lost one with a connection, that rank is never heard again.
    """

    def __init__(self, ranks: MPI.Comm) -> None:
        self._ranks = ranks
        self._out: defaultdict[int, deque[MPI.Request]] = defaultdict(deque)
        self._in: defaultdict[int, deque[tuple[MPI.Request, int, bytearray]]] = defaultdict(deque)
        self._heard = dict.fromkeys(range(ranks.size), time.monotonic())
        self._knocked: set[int] = set()
        self._written: Counter[int] = Counter()
        self._read: Counter[int] = Counter()
        self._held_back: dict[int, list[tuple[int, bytes]]] = {}

    def send(self, rank: int, tag: int, data: bytes = b"") -> None:
        if self.is_in_doubt(rank):
            self.knock(rank)
            self._held_back.setdefault(rank, []).append((tag, data))
        else:
            self._write(rank, tag, data)

    def is_in_doubt(self, rank: int) -> bool:
        return rank in self._knocked or time.monotonic() > self._heard[rank] + _TRUST_FOR

    def knock(self, rank: int) -> None:
        if rank not in self._knocked:
            self._knocked.add(rank)
            self._write(rank, _KNOCK)

    @property
    def unanswered(self) -> frozenset[int]:
        """The ranks that owe an answer to a knock."""
        return frozenset(self._knocked)

    def _write(self, rank: int, tag: int, data: bytes = b"") -> None:
        numbered = data + self._written[rank].to_bytes(_NUMBER_BYTES)
        self._written[rank] += 1
        with _ignoring_lost_connections():
            self._out[rank].append(self._ranks.Isend(numbered, rank, tag))

    def unsent(self, rank: int) -> int:
        return len(self._out.get(rank, ())) + len(self._held_back.get(rank, ()))

    def push(self) -> bool:
        """Returns whether any message has gone since the last call."""
        has_moved = False
        for rank, requests in list(self._out.items()):
            with _ignoring_lost_connections():
                while requests and requests[0].Test():
                    has_moved = True
                    requests.popleft()
            if not requests:
                del self._out[rank]
        return has_moved

    def receive(self) -> Iterator[tuple[int, int, bytes]]:
        """The rank, tag and bytes of each that has come, in the order in which a rank sent them."""
        for rank, tag, data in self._collect():
            if int.from_bytes(data[-_NUMBER_BYTES:]) != self._read[rank]:
                continue
            self._read[rank] += 1
            self._heard[rank] = time.monotonic()
            self._knocked.discard(rank)
            for message in self._held_back.pop(rank, ()):
                self._write(rank, *message)
            if tag == _KNOCK:
                self._write(rank, _ANSWER)
            elif tag != _ANSWER:
                yield rank, tag, bytes(memoryview(data)[:-_NUMBER_BYTES])

    def _collect(self) -> list[tuple[int, int, bytearray]]:
        status = MPI.Status()
        with _ignoring_lost_connections():
            while message := self._ranks.Improbe(status=status):
                data = bytearray(status.Get_count())
                self._in[status.source].append((message.Irecv(data), status.tag, data))
        complete = []
        for rank, line in list(self._in.items()):
            while line and _has_arrived(line[0][0]):
                _, tag, data = line.popleft()
                complete.append((rank, tag, data))
            if not line:
                del self._in[rank]
        return complete

    @property
    def is_busy(self) -> bool:
        return bool(self._out or self._in or self._held_back)


def _ignoring_lost_connections() -> AbstractContextManager[None]:
    """MPI reports a lost connection in whichever call comes next, and does not say whose it was.

    That rank is silent from then on, which is how its loss is noticed.
    """
    return suppress(MPI.Exception)


def _has_arrived(request: MPI.Request) -> bool:
    """A receive that has failed leaves a null request, whose bytes must never be passed on."""
    with _ignoring_lost_connections():
        return bool(request) and request.Test()
    return False
