"""What the driver needs of a back end."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from budwood.core.commands import ToAttempt
from budwood.core.events import Event


@dataclass(frozen=True)
class Worker:
    """A process that runs trials, one at a time."""

    id: int
    host: str
    pid: int


@dataclass(frozen=True)
class WorkerNews:
    worker: Worker
    started: bool


Deliver = Callable[[Sequence[Event | WorkerNews]], None]


class Backend(Protocol):
    def wait_until_ready(self) -> None:
        """Raises if the function cannot be run here."""

    def send(self, command: ToAttempt) -> None: ...

    def wait(self, timeout: float, deliver: Deliver) -> None:
        """Deliver what has happened, or nothing after `timeout` seconds."""

    def wake(self) -> None:
        """End a `wait` now. Safe in a signal handler."""

    def close(self) -> list[WorkerNews]:
        """End every process, and say which workers those were."""
