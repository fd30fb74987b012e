"""Bringing a newly built torch scheduler to another's position, by stepping it there.

That gives exactly the rates that the new configuration would have had, whichever of its values
the schedule depends on. Scaling the donor's rates does so only if they are in proportion to `lr`.
"""

from __future__ import annotations

import warnings
from copy import deepcopy
from typing import Any


def _parts(scheduler: Any) -> list[Any]:
    return [scheduler, *(p for part in getattr(scheduler, "_schedulers", ()) for p in _parts(part))]


def in_charge(schedulers: dict[str, Any]) -> dict[str, Any]:
    """Those that have an optimizer to themselves, and go by the count of their steps alone."""
    inner = {id(part) for each in schedulers.values() for part in _parts(each)[1:]}
    outer = {path: each for path, each in schedulers.items() if id(each) not in inner}
    return {
        path: scheduler
        for path, scheduler in outer.items()
        if sum(other.optimizer is scheduler.optimizer for other in outer.values()) == 1
        and not any(hasattr(part, "patience") for part in _parts(scheduler))
    }


def position(scheduler: Any) -> int | None:
    """None if something else has set the rates since its last step."""
    rates = [float(group["lr"]) for group in scheduler.optimizer.param_groups]
    if rates != [float(rate) for rate in getattr(scheduler, "_last_lr", rates)]:
        return None
    return next((int(p.last_epoch) for p in _parts(scheduler) if hasattr(p, "last_epoch")), None)


class Advanced:
    """A scheduler and its optimizer's settings, as they are at a position."""

    def __init__(self, scheduler: Any, target: int) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # That the optimizer has not stepped.
            for _ in range(target - (position(scheduler) or 0)):
                scheduler.step()
        self._state = deepcopy(scheduler.state_dict())
        groups = scheduler.optimizer.param_groups
        self._groups = [deepcopy({k: v for k, v in g.items() if k != "params"}) for g in groups]

    def put_into(self, scheduler: Any) -> None:
        scheduler.load_state_dict(deepcopy(self._state))
        for group, values in zip(scheduler.optimizer.param_groups, self._groups, strict=True):
            group.update(deepcopy(values))
