"""Bringing a newly built learning rate (LR) scheduler to a donor's position, by stepping it there.

Stepping gives exactly the rates that the new configuration would have had, whichever of its values
the schedule depends on. Scaling the donor's rates does so only if they are in proportion to `lr`.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from copy import deepcopy
from typing import Any


def _nested_in(scheduler: Any) -> Iterator[Any]:
    """Yield the schedulers inside a `SequentialLR` or a `ChainedScheduler`, at any depth."""
    for inner in getattr(scheduler, "_schedulers", ()):
        yield inner
        yield from _nested_in(inner)


def replayable(schedulers: dict[str, Any]) -> dict[str, Any]:
    """Returns the schedulers whose optimizer's rates follow from the number of steps alone.

    Such a scheduler is nested in no other, has its optimizer to itself, and watches no metric.
    """
    nested_ids = {id(inner) for outer in schedulers.values() for inner in _nested_in(outer)}
    outermost = {name: each for name, each in schedulers.items() if id(each) not in nested_ids}
    optimizer_ids = [id(scheduler.optimizer) for scheduler in outermost.values()]
    return {
        name: scheduler
        for name, scheduler in outermost.items()
        if optimizer_ids.count(id(scheduler.optimizer)) == 1 and not _watches_a_metric(scheduler)
    }


def _watches_a_metric(scheduler: Any) -> bool:
    return any(hasattr(each, "patience") for each in (scheduler, *_nested_in(scheduler)))


def position(scheduler: Any) -> int | None:
    """Returns the scheduler's count of steps, or None if other code has set the rates since."""
    rates = [float(group["lr"]) for group in scheduler.optimizer.param_groups]
    scheduled_rates = [float(rate) for rate in getattr(scheduler, "_last_lr", rates)]
    if rates != scheduled_rates:
        return None
    for each in (scheduler, *_nested_in(scheduler)):
        if hasattr(each, "last_epoch"):
            return int(each.last_epoch)
    return None


def step_to(scheduler: Any, target: int) -> None:
    """Step the scheduler until its position is `target`."""
    with warnings.catch_warnings():
        # torch would warn that the optimizer has not stepped.
        warnings.simplefilter("ignore")
        for _ in range(target - (position(scheduler) or 0)):
            scheduler.step()


class ScheduleSnapshot:
    """A copy of a scheduler's state, and of the settings of its optimizer's parameter groups."""

    def __init__(self, scheduler: Any) -> None:
        self._state = deepcopy(scheduler.state_dict())
        self._group_settings = [
            deepcopy({key: value for key, value in group.items() if key != "params"})
            for group in scheduler.optimizer.param_groups
        ]

    def apply_to(self, scheduler: Any) -> None:
        scheduler.load_state_dict(deepcopy(self._state))
        groups = scheduler.optimizer.param_groups
        # The donor's loop may have added groups, which the schedule knows nothing of.
        for group, settings in zip(groups, self._group_settings, strict=False):
            group.update(deepcopy(settings))
