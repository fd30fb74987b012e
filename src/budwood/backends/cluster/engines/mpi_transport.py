"""Messages between MPI ranks, with no call that blocks, as MPI would spin a core in such a call."""

from __future__ import annotations

import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from typing import NamedTuple

from budwood.backends.cluster.engines.mpi_library import MPI

_SHORTEST_PAUSE = 0.00005
_PAUSE_PER_IDLE_SECOND = 0.1
_SEQUENCE_BYTES = 8
_SECONDS_OF_TRUST = 5
"""For this long after a message from a rank, the connection to that rank is taken to be sound."""
_PING_TAG = 32_766
_PONG_TAG = 32_767
"""These are the two highest tags that every MPI has. The transport's users must keep below them."""


class Backoff:
    """Says how long to pause between two polls, as MPI offers nothing to sleep on.

    A pause is a small share of the time since the last activity.
    """

    def __init__(self, longest_pause: float) -> None:
        self._longest_pause = longest_pause
        self._last_activity_at = time.monotonic()

    def reset(self) -> None:
        """Note that something has just happened."""
        self._last_activity_at = time.monotonic()

    @property
    def pause(self) -> float:
        idle_seconds = time.monotonic() - self._last_activity_at
        pause = max(idle_seconds * _PAUSE_PER_IDLE_SECOND, _SHORTEST_PAUSE)
        return min(pause, self._longest_pause)


class MpiMessage(NamedTuple):
    """A message from or to `rank`."""

    rank: int
    tag: int
    data: bytes


class _Receive(NamedTuple):
    """A message from `rank` that MPI is writing into `buffer`."""

    request: MPI.Request
    rank: int
    tag: int
    buffer: bytearray


class MpiTransport:
    """Sends and receives bytes, and writes nothing to a rank that may be out of reach.

    MPI crashes if it is given a message for a connection that TCP has given up. So a rank that has
    been silent for a while gets a single ping, and all else for that rank waits for its answer.

    Each message ends with a sequence number. If MPI has lost a message with a connection, then the
    rank that sent it is never heard again.
    """

    def __init__(self, communicator: MPI.Comm) -> None:
        self._communicator = communicator
        # Each of these tables is by rank.
        self._sends: defaultdict[int, deque[MPI.Request]] = defaultdict(deque)
        self._receives: defaultdict[int, deque[_Receive]] = defaultdict(deque)
        self._held_back: dict[int, list[MpiMessage]] = {}
        self._sent_counts: Counter[int] = Counter()
        self._received_counts: Counter[int] = Counter()
        self._last_heard_at = dict.fromkeys(range(communicator.size), time.monotonic())
        self._pinged: set[int] = set()

    @property
    def is_busy(self) -> bool:
        """True while any message is on its way in or out."""
        return bool(self._sends or self._receives or self._held_back)

    @property
    def unanswering_ranks(self) -> frozenset[int]:
        """The ranks that owe an answer to a ping."""
        return frozenset(self._pinged)

    def may_be_unreachable(self, rank: int) -> bool:
        is_silent = time.monotonic() > self._last_heard_at[rank] + _SECONDS_OF_TRUST
        return is_silent or rank in self._pinged

    def has_unsent(self, rank: int) -> bool:
        return bool(self._sends.get(rank) or self._held_back.get(rank))

    def ping(self, rank: int) -> None:
        """Ask the rank for a sign of life, and hold back all else for it until that has come."""
        if rank not in self._pinged:
            self._pinged.add(rank)
            self._start_send(rank, _PING_TAG)

    def send(self, rank: int, tag: int, data: bytes = b"") -> None:
        if self.may_be_unreachable(rank):
            self.ping(rank)
            self._held_back.setdefault(rank, []).append(MpiMessage(rank, tag, data))
        else:
            self._start_send(rank, tag, data)

    def _start_send(self, rank: int, tag: int, data: bytes = b"") -> None:
        numbered = data + self._sent_counts[rank].to_bytes(_SEQUENCE_BYTES)
        self._sent_counts[rank] += 1
        with _ignoring_lost_connections():
            self._sends[rank].append(self._communicator.Isend(numbered, rank, tag))

    def advance_sends(self) -> bool:
        """Let MPI work on the sends. Returns whether any has been completed since the last call."""
        completions = [self.advance_sends_to(rank) for rank in list(self._sends)]
        return any(completions)

    def advance_sends_to(self, rank: int) -> bool:
        """Like `advance_sends`, for the sends to one rank."""
        requests = self._sends[rank]
        has_completed_any = False
        with _ignoring_lost_connections():
            while requests and requests[0].Test():
                has_completed_any = True
                requests.popleft()
        if not requests:
            del self._sends[rank]
        return has_completed_any

    def receive(self) -> list[MpiMessage]:
        """Returns the messages that have come. Those of each rank are in the order of sending."""
        self._start_receives()
        messages = []
        for receive in list(self._completed_receives()):
            rank = receive.rank
            sequence = int.from_bytes(receive.buffer[-_SEQUENCE_BYTES:])
            if sequence != self._received_counts[rank]:
                continue
            self._received_counts[rank] += 1
            self._note_sign_of_life(rank)
            if receive.tag == _PING_TAG:
                self._start_send(rank, _PONG_TAG)
            elif receive.tag != _PONG_TAG:
                data = bytes(memoryview(receive.buffer)[:-_SEQUENCE_BYTES])
                messages.append(MpiMessage(rank, receive.tag, data))
        return messages

    def _note_sign_of_life(self, rank: int) -> None:
        self._last_heard_at[rank] = time.monotonic()
        self._pinged.discard(rank)
        for message in self._held_back.pop(rank, ()):
            self._start_send(rank, message.tag, message.data)

    def _start_receives(self) -> None:
        status = MPI.Status()
        with _ignoring_lost_connections():
            while message := self._communicator.Improbe(status=status):
                buffer = bytearray(status.Get_count())
                receive = _Receive(message.Irecv(buffer), status.source, status.tag, buffer)
                self._receives[receive.rank].append(receive)

    def _completed_receives(self) -> Iterator[_Receive]:
        for rank, receives in list(self._receives.items()):
            while receives and _has_arrived(receives[0].request):
                yield receives.popleft()
            if not receives:
                del self._receives[rank]


def _ignoring_lost_connections() -> AbstractContextManager[None]:
    """Returns a context manager that hides MPI's reports of lost connections.

    MPI reports a lost connection in whichever call comes next, and does not say whose it was.
    That rank is silent from then on, which is how its loss is noticed.
    """
    return suppress(MPI.Exception)


def _has_arrived(request: MPI.Request) -> bool:
    with _ignoring_lost_connections():
        # A receive that has failed leaves a null request, whose bytes must never be passed on.
        return bool(request) and request.Test()
    return False
