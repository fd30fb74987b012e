"""Making remote calls through Ray without blocking, and carrying a relay's bytes with them."""

from __future__ import annotations

import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from typing import Any

from ray.exceptions import ActorUnavailableError

from budwood.backends.cluster.engines.base import AgentData, AgentGone, Arrival

_OUTAGE_SECONDS = 5
"""A connection that breaks after this much silence is taken to have met an outage."""
_MAX_REASON_CHARACTERS = 300


class CompletionQueue:
    """Brings the results of remote calls from other threads into the driver's thread."""

    def __init__(self, wake: Callable[[], None]) -> None:
        """`wake` ends the driver's wait, so that the driver calls `run_callbacks`."""
        self._wake = wake
        self._callbacks: SimpleQueue[Callable[[], None]] = SimpleQueue()

    def when_done(self, future: Future[Any], callback: Callable[[Future[Any]], None]) -> None:
        """Have `run_callbacks` pass the future to `callback`, once the future is done."""

        def enqueue(future: Future[Any]) -> None:
            self._callbacks.put(partial(callback, future))
            self._wake()

        future.add_done_callback(enqueue)

    def run_callbacks(self) -> None:
        for _ in range(self._callbacks.qsize()):
            callback = self._callbacks.get()
            callback()


@dataclass(frozen=True)
class _Call:
    """A call of a relay, which is kept so that it can be made again."""

    sequence: int
    data: bytes
    also_reads: bool


class RelayClient:
    """The driver's end of the `RpcRelay` actor on one host.

    At most two calls are under way: one that waits for the agent's next bytes, and one that only
    writes. The waiting call also carries bytes to the agent, which saves a round trip.
    """

    def __init__(
        self,
        host: str,
        actor: Any,
        completions: CompletionQueue,
        on_arrival: Callable[[Arrival], None],
    ) -> None:
        self.host = host
        self._actor = actor
        self._completions = completions
        self._on_arrival = on_arrival
        self._next_sequence = 0
        self._is_reading = False
        self._is_writing = False
        self._last_return_at = time.monotonic()
        self._has_met_outage = False
        """After an outage, a broken connection is no sign that the node has died. Only Ray's own
        word is."""

    @property
    def is_stopped(self) -> bool:
        return self._actor is None

    @property
    def can_send(self) -> bool:
        return not (self._is_reading and self._is_writing)

    def send(self, data: bytes) -> None:
        call = _Call(self._next_sequence, data, also_reads=not self._is_reading)
        self._next_sequence += 1
        if call.also_reads:
            self._is_reading = True
        else:
            self._is_writing = True
        self._make(call)

    def keep_reading(self) -> None:
        """Make sure that a call is waiting for the agent's next bytes."""
        if not self._is_reading:
            self.send(b"")

    def stop(self) -> Any:
        """Stop the relay. Returns the object reference of that last call."""
        stopping = self._actor.stop.remote()
        self._actor = None  # Ray ends the actor after the call, as nothing refers to it any more.
        return stopping

    def _make(self, call: _Call) -> None:
        method = self._actor.write_and_read if call.also_reads else self._actor.write
        object_ref = method.remote(call.sequence, call.data)
        self._completions.when_done(object_ref.future(), partial(self._on_return, call))

    def _on_return(self, call: _Call, future: Future[Any]) -> None:
        if self.is_stopped:
            return
        if (error := future.exception()) is not None:
            self._on_error(call, error)
            return
        self._last_return_at = time.monotonic()
        if call.also_reads:
            self._is_reading = False
            data = future.result()
            self._on_arrival(AgentData(self.host, data) if data else AgentGone(self.host))
        else:
            self._is_writing = False

    def _on_error(self, call: _Call, error: BaseException) -> None:
        was_silent = time.monotonic() > self._last_return_at + _OUTAGE_SECONDS
        if isinstance(error, ActorUnavailableError) and (was_silent or self._has_met_outage):
            # Ray drops a connection after an outage of 20 s, though the actor lives on.
            self._has_met_outage = True
            self._make(call)
        else:
            self._on_arrival(AgentGone(self.host, _describe(error)))


def _describe(error: BaseException) -> str:
    line = _most_telling_line(error)
    if "No module named 'budwood" in line:
        return f"{line}: install the driver's version of Budwood there"
    return line


def _most_telling_line(error: BaseException) -> str:
    """Pick one line out of an error of Ray's, which runs to many lines."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    telling = [line for line in lines if "Error: " in line or "node" in line.lower()]
    candidates = telling or lines or [repr(error)]
    return candidates[-1][:_MAX_REASON_CHARACTERS]
