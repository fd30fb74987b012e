"""Turning the `searcher`, `scheduler` and `callbacks` arguments into objects."""

from __future__ import annotations

import inspect
import math
import sys
from collections.abc import Iterable
from typing import Any

from budwood.api.goal import listed
from budwood.core.algorithms import Scheduler, Searcher
from budwood.driver.callbacks import HOOKS, defines_hook
from budwood.errors import did_you_mean
from budwood.protocol.goal import Goal
from budwood.schedule.asha import ASHA
from budwood.schedule.auto import AutoScheduler
from budwood.schedule.median import Median
from budwood.schedule.pbt import PBT
from budwood.schedule.plateau import Plateau
from budwood.schedule.target import Target
from budwood.search.auto import AutoSearcher
from budwood.search.grid import GridSearch
from budwood.search.random import RandomSearch
from budwood.search.tpe import TPE
from budwood.search.warm_start import WarmStart
from budwood.space.tree import Space

_SEARCHERS = {"auto": AutoSearcher, "random": RandomSearch, "grid": GridSearch, "tpe": TPE}
_SCHEDULERS = {
    "auto": AutoScheduler,
    "asha": ASHA,
    "median": Median,
    "pbt": PBT,
    "plateau": Plateau,
}


def _resolve(what: str, given: Any, base: type, by_name: dict[str, Any]) -> Any:
    if isinstance(given, base):
        return given
    names = list(by_name)
    if isinstance(given, str):
        if given not in by_name:
            hint = did_you_mean(given.lower(), names)
            raise ValueError(f"there is no {what} {given!r}; the names are {names}.{hint}")
        return by_name[given]()
    hint = f"; pass an instance, {given.__name__}(...)" if inspect.isclass(given) else ""
    raise TypeError(f"{what} must be one of {names} or a bw.{base.__name__}, not {given!r}{hint}")


def searcher_for(given: Any, space: Space, has_budget: bool) -> Searcher:
    if (optuna := sys.modules.get("optuna.samplers")) and isinstance(given, optuna.BaseSampler):
        from budwood.search.optuna_sampler import OptunaSearcher

        return OptunaSearcher(given)
    if given == "optuna" or type(given).__module__.startswith("optuna."):
        raise TypeError(f"searcher takes Optuna's samplers, such as TPESampler(); not {given!r}")
    if given == "auto":
        only_grids = space.parameters and all(
            getattr(parameter.distribution, "grid", False) for parameter in space.parameters
        )
        if only_grids or (not has_budget and space.size < math.inf):
            return GridSearch(strict=not has_budget)
    searcher: Searcher = _resolve("searcher", given, Searcher, _SEARCHERS)
    return searcher


def schedulers_for(given: Any) -> tuple[Scheduler, ...]:
    return tuple(_resolve("scheduler", one, Scheduler, _SCHEDULERS) for one in listed(given))


def require_fit(goal: Goal, algorithms: Iterable[object]) -> None:
    for algorithm in algorithms if goal.has_front else ():
        if isinstance(algorithm, Median | PBT | Plateau | Target | WarmStart):
            raise ValueError(
                f"bw.{type(algorithm).__name__} judges trials by one number, but there are several "
                f"objectives ({', '.join(map(str, goal.objectives))}): leave it out, or turn all "
                'but one of them into constraints. "auto" and bw.ASHA stop trials by several'
            )


def callbacks_for(given: Any) -> list[Any]:
    if not isinstance(given, Iterable):
        raise TypeError(f"callbacks must be a list, not {type(given).__name__}")
    callbacks = list(given)
    for callback in callbacks:
        if inspect.isclass(callback):
            raise TypeError(f"callbacks takes instances: pass {callback.__name__}()")
        for name in dir(callback):
            if name.startswith("on_") and name not in HOOKS and callable(getattr(callback, name)):
                raise ValueError(
                    f"{type(callback).__name__}.{name} would never be called: the hooks are "
                    f"{', '.join(HOOKS)}.{did_you_mean(name, HOOKS)}"
                )
        if not any(defines_hook(callback, name) for name in HOOKS):
            raise TypeError(f"{callback!r} is no callback: define any of {', '.join(HOOKS)}")
    return callbacks
