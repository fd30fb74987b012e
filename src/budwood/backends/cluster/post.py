"""Messages between MPI ranks, with no call that blocks: MPI would spin a core in each."""

from __future__ import annotations

import time
from collections import defaultdict, deque
from collections.abc import Iterator

from mpi4py import MPI

_SHORTEST, _SHARE = 0.00005, 0.1


class Backoff:
    """MPI offers nothing to sleep on. A pause is a small share of the time since the last news."""

    def __init__(self, longest: float) -> None:
        self._longest, self._since = longest, time.monotonic()

    def reset(self) -> None:
        self._since = time.monotonic()

    @property
    def pause(self) -> float:
        return min(max((time.monotonic() - self._since) * _SHARE, _SHORTEST), self._longest)


class Post:
    def __init__(self, ranks: MPI.Comm) -> None:
        self._ranks = ranks
        self._out: defaultdict[int, deque[MPI.Request]] = defaultdict(deque)
        self._in: defaultdict[int, deque[tuple[MPI.Request, int, bytearray]]] = defaultdict(deque)

    def send(self, rank: int, tag: int, data: bytes = b"") -> None:
        self._out[rank].append(self._ranks.Isend(data, rank, tag))

    def unsent(self, rank: int) -> int:
        return len(self._out.get(rank, ()))

    def push(self) -> bool:
        """Returns whether any message has gone since the last call."""
        has_moved = False
        for rank, requests in list(self._out.items()):
            while requests and requests[0].Test():
                has_moved = True
                requests.popleft()
            if not requests:
                del self._out[rank]
        return has_moved

    def receive(self) -> Iterator[tuple[int, int, bytes]]:
        """The rank, tag and bytes of each that has come, in the order in which a rank sent them."""
        status = MPI.Status()
        while message := self._ranks.Improbe(status=status):
            data = bytearray(status.Get_count())
            self._in[status.source].append((message.Irecv(data), status.tag, data))
        for rank, line in list(self._in.items()):
            while line and line[0][0].Test():
                _, tag, data = line.popleft()
                yield rank, tag, bytes(data)
            if not line:
                del self._in[rank]

    @property
    def is_busy(self) -> bool:
        return bool(self._out or self._in)
