"""The interface between the driver and a backend."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from msgspec import Struct

from budwood.protocol.commands import Launch, ToAttempt
from budwood.protocol.events import FROM_OUTSIDE, AttemptEnded, Event, Outcome
from budwood.protocol.hosts import Demand

ProcessKey = tuple[int, int]
"""A trial and a process number, which together name a running process.

This is a plain tuple because one is built for every command, only to look the process up.
"""


class Worker(Struct, frozen=True):
    """A process that runs trials, one at a time."""

    id: int
    host: str
    pid: int


class WorkerNews(Struct, tag=True, array_like=True):
    """A worker has started or stopped. This is for the user's callbacks, and not for the core."""

    worker: Worker
    started: bool


class Notice(Struct, frozen=True):
    """A warning for the user that is not about any one trial."""

    text: str


News = Event | WorkerNews | Notice
"""Anything that a backend tells the driver."""
Deliver = Callable[[Sequence[News]], None]
"""The driver's function for taking news."""


class Backend(ABC):
    """Carries the core's commands to workers, and the workers' events back to the driver."""

    demand: Callable[[], Demand] | None = None
    """Asks the core how much room it wants. The driver sets this once the core exists."""

    @abstractmethod
    def wait_until_ready(self) -> None:
        """Wait until attempts can be launched. Raises if the function cannot be run here."""

    @abstractmethod
    def send(self, command: ToAttempt) -> None:
        """Carry out a command for one process of an attempt, at the latest when `wait` returns."""

    def flush(self) -> None:  # noqa: B027
        """Carry out now any commands that `send` has only collected."""

    @abstractmethod
    def wait(self, timeout: float, deliver: Deliver) -> None:
        """Wait at most `timeout` seconds for news, and pass whatever has come to `deliver`."""

    @abstractmethod
    def wake(self) -> None:
        """Make `wait` return at once. This is safe to call in a signal handler."""

    def discard(self, checkpoint_id: str) -> None:  # noqa: B027
        """Remove any copies of the checkpoint that are outside the run folder."""

    @abstractmethod
    def close(self) -> list[WorkerNews]:
        """End every process. Returns the news of the workers that have stopped."""


def process_key(command: ToAttempt) -> ProcessKey:
    """Returns the key of the process that the command is for."""
    return command.trial, command.process_number


def end_of(launch: Launch, outcome: Outcome, reason: str | None) -> AttemptEnded:
    """Returns the last event of a launched process that cannot send the event itself."""
    return AttemptEnded(
        launch.trial, launch.attempt, launch.process_number, FROM_OUTSIDE, outcome, reason
    )
