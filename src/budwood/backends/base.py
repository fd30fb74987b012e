"""What the driver needs of a back end."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from msgspec import Struct

from budwood.protocol.commands import Launch, ToAttempt
from budwood.protocol.events import FROM_OUTSIDE, AttemptEnded, Event, Outcome
from budwood.protocol.hosts import Demand

_A_STALL = 0.5


@dataclass(frozen=True)
class Worker:
    """A process that runs trials, one at a time."""

    id: int
    host: str
    pid: int


class WorkerNews(Struct, tag=True, array_like=True):
    worker: Worker
    started: bool


@dataclass(frozen=True)
class Notice:
    """A warning for the user that is about no trial."""

    text: str


News = Event | WorkerNews | Notice
Deliver = Callable[[Sequence[News]], None]


class Backend(ABC):
    demand: Callable[[], Demand] | None = None
    """Set by the driver, once there is a core to ask."""

    @abstractmethod
    def wait_until_ready(self) -> None:
        """Raises if the function cannot be run here."""

    @abstractmethod
    def send(self, command: ToAttempt) -> None: ...

    @abstractmethod
    def wait(self, timeout: float, deliver: Deliver) -> None:
        """Deliver what has happened, or nothing after `timeout` seconds."""

    @abstractmethod
    def wake(self) -> None:
        """End a `wait` now. Safe in a signal handler."""

    def discard(self, checkpoint_id: str) -> None:  # noqa: B027
        """Remove any copies that are outside the run folder."""

    @abstractmethod
    def close(self) -> list[WorkerNews]:
        """End every process, and say which workers those were."""


def end_of(launch: Launch, outcome: Outcome, reason: str | None) -> AttemptEnded:
    """For a process that cannot say so itself."""
    return AttemptEnded(
        launch.trial, launch.attempt, launch.process_number, FROM_OUTSIDE, outcome, reason
    )


class Rounds:
    """The times for looking at what no socket tells of."""

    interval = 0.2

    def __init__(self) -> None:
        self._next = 0.0
        self.stalled = 0.0
        """The seconds for which this process was held up before the current round."""

    def is_due(self) -> bool:
        if (now := time.monotonic()) < self._next:
            return False
        was_held_up = self._next and now > self._next + _A_STALL
        self.stalled = now - self._next + self.interval if was_held_up else 0
        self._next = now + self.interval
        return True
