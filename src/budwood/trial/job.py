"""What every worker of a run is given, once."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

from budwood.layout import Layout
from budwood.protocol.commands import Command
from budwood.protocol.events import Event
from budwood.protocol.goal import Goal
from budwood.strategies.settings import AllReduce, Strategy

Wrap = Callable[[dict[str, Any]], AbstractContextManager[Any]]


@dataclass(frozen=True)
class Job:
    fn: Callable[..., Any]
    args: dict[str, Any]
    wrap: Wrap | None
    objects: dict[str, Any]
    """The values of the space that are not plain data, by name."""
    goal: Goal
    layout: Layout
    max_steps: int | None
    checkpoint_every: float
    strategy: Strategy = field(default_factory=AllReduce)
    defers_saves: bool = True
    saves_step_before_last: bool = False
    """Whether to save that step too, as the code after the loop may need the last run again."""
    needs_state: bool = False
    """The run passes state from trial to trial."""
    close_worker: Callable[[], object] | None = None
    """Called once in each worker that has run a trial, as it exits."""


class Link(Protocol):
    """A trial's line to the driver."""

    def send(self, event: Event) -> None: ...

    def ask(self, event: Event) -> Command: ...
