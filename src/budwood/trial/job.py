"""What every worker of a run is given, once."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from budwood.layout import Layout
from budwood.protocol.goal import Goal
from budwood.trial.strategy import StrategySettings

Wrap = Callable[[dict[str, Any]], AbstractContextManager[Any]]


@dataclass(frozen=True, eq=False, repr=False)
class Job:
    """The user's function, and the settings of the run that a worker needs to call it."""

    fn: Callable[..., Any]
    args: dict[str, Any]
    wrap: Wrap | None
    objects: dict[str, Any]
    """The values of the space that are not plain data, by name."""
    goal: Goal
    layout: Layout
    max_steps: int | None
    checkpoint_every: float
    strategy: StrategySettings
    defers_saves: bool = True
    """Whether a large checkpoint may be written in the background."""
    saves_step_before_last: bool = False
    """The code after the loop may need the last step run again, from the checkpoint before it."""
    needs_state: bool = False
    """The run passes state from trial to trial."""
    finds_state: bool = True
    """Whether the state that the function did not name is found and saved too."""
    close_worker: Callable[[], object] | None = None
    """Each worker that has run a trial calls this once, as it exits."""
