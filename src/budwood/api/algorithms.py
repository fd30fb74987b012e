"""Turning the options `searcher`, `scheduler` and `callbacks` into checked objects."""

from __future__ import annotations

import inspect
import math
import sys
from collections.abc import Iterable, Mapping
from importlib import import_module
from typing import Any, TypeVar

from msgspec import Struct

from budwood.api.options import Options, as_list
from budwood.core.algorithms import Scheduler, Searcher
from budwood.driver.callbacks import HOOKS, Callback, defines_hook
from budwood.errors import about_argument, did_you_mean
from budwood.protocol.goal import Goal
from budwood.search.grid import GridSearch
from budwood.space.tree import Space

_Algorithm = TypeVar("_Algorithm")

# Each built-in algorithm is given by its path, so that only a run that uses it has to import it.
_SEARCHERS = {
    "auto": "budwood.search.auto.AutoSearcher",
    "random": "budwood.search.random.RandomSearch",
    "grid": "budwood.search.grid.GridSearch",
    "tpe": "budwood.search.tpe.TPE",
}
_SCHEDULERS = {
    "auto": "budwood.schedule.auto.AutoScheduler",
    "asha": "budwood.schedule.asha.ASHA",
    "median": "budwood.schedule.median.Median",
    "paired": "budwood.schedule.paired.PairedScheduler",
    "pbt": "budwood.schedule.pbt.PBT",
    "plateau": "budwood.schedule.plateau.Plateau",
}


class Algorithms(Struct, frozen=True):
    """The searcher and the schedulers of a run."""

    searcher: Searcher
    schedulers: tuple[Scheduler, ...]
    has_budget: bool
    """True if the run ends even in an endless space."""
    needs_length: bool
    """True if a scheduler does nothing unless the length of a trial is known."""

    def check(self, space: Space) -> None:
        """Raise if an algorithm cannot work in this space, or if the run would never end."""
        try:
            self.searcher.check(space)
        except ValueError as error:
            about_argument("searcher", error)
            raise
        for scheduler in self.schedulers:
            scheduler.check(space)
        if space.size == math.inf and not self.has_budget:
            endless = next(
                parameter
                for parameter in space.parameters
                if parameter.distribution.size == math.inf
            )
            raise ValueError(
                f"{endless.name}={endless.distribution!r} has infinitely many values, so the run "
                "needs a budget: give trials=, total_steps= or seconds="
            )


def choose_algorithms(options: Options, space: Space, goal: Goal) -> Algorithms:
    """Returns the algorithms that the options name, once they are known to suit the goal."""
    schedulers = [
        _resolve("scheduler", scheduler, Scheduler, _SCHEDULERS)
        for scheduler in as_list(options.scheduler)
    ]
    # A population is a budget too: the run ends when its members have finished.
    has_budget = options.has_budget or any(scheduler.population for scheduler in schedulers)
    searcher = _choose_searcher(options.searcher, space, has_budget)
    if isinstance(searcher, GridSearch):
        from budwood.schedule.auto import AutoScheduler

        # A user who lists every point wants to compare them all, so the default stops no trial.
        schedulers = [each for each in schedulers if not isinstance(each, AutoScheduler)]
    needs_length = goal.score != "mean" and any(_is_built_in(each, "auto") for each in schedulers)
    schedulers = [_suited_to_scores(scheduler, options, goal) for scheduler in schedulers]

    needs_score = any(scheduler.needs_score for scheduler in schedulers)
    if needs_score and not goal.objectives and options.scheduler != "auto":
        raise ValueError("a scheduler needs an objective: give minimize= or maximize=")
    if goal.has_front:
        for algorithm in (*schedulers, options.warm_start):
            _require_several_objectives_supported(algorithm, goal)
    return Algorithms(searcher, tuple(schedulers), has_budget, needs_length)


def _suited_to_scores(scheduler: Scheduler, options: Options, goal: Goal) -> Scheduler:
    """Returns the variant of "auto" or "paired" that suits the run. Others are left unchanged."""
    is_mean = goal.score == "mean"
    if _is_built_in(scheduler, "plateau") and is_mean:
        raise ValueError(
            'bw.Plateau waits for a curve to level off, but with score="mean" the steps are '
            'separate measurements: use scheduler="auto"'
        )
    if _is_built_in(scheduler, "paired") and not is_mean:
        raise ValueError('scheduler="paired" compares the steps of a mean: give score="mean" too')
    if _is_built_in(scheduler, "auto") and is_mean:
        scheduler = _resolve("scheduler", "paired", Scheduler, _SCHEDULERS)
    if _is_built_in(scheduler, "auto") and options.repeats != 1:
        from budwood.schedule.halving.by_repeats import HalvingByRepeats

        return HalvingByRepeats()
    if _is_built_in(scheduler, "paired") and options.repeats != 1:
        from budwood.schedule.repeats import RepeatsTogether

        return RepeatsTogether(scheduler)
    return scheduler


def _is_built_in(scheduler: Scheduler, name: str) -> bool:
    """Returns True if this is the named built-in scheduler, without importing that scheduler."""
    cls = type(scheduler)
    return f"{cls.__module__}.{cls.__name__}" == _SCHEDULERS[name]


def _choose_searcher(searcher: object, space: Space, has_budget: bool) -> Searcher:
    # A user who passes a sampler has imported Optuna. Other runs must not pay for that import.
    optuna_samplers = sys.modules.get("optuna.samplers")
    if optuna_samplers is not None and isinstance(searcher, optuna_samplers.BaseSampler):
        from budwood.search.optuna_sampler import OptunaSearcher

        return OptunaSearcher(searcher)
    if searcher == "optuna" or type(searcher).__module__.startswith("optuna."):
        raise TypeError(f"searcher takes Optuna's samplers, such as TPESampler(); not {searcher!r}")
    if searcher == "auto" and _asks_for_every_point(space, has_budget):
        return GridSearch(strict=not has_budget)
    return _resolve("searcher", searcher, Searcher, _SEARCHERS)


def _asks_for_every_point(space: Space, has_budget: bool) -> bool:
    """Returns True if all parameters are grids, or if only a finite space can end the run."""
    are_grids = [getattr(parameter.distribution, "grid", False) for parameter in space.parameters]
    if are_grids and all(are_grids):
        return True
    return not has_budget and space.size < math.inf


def _resolve(
    option: str,
    value: object,
    base: type[_Algorithm],
    paths_by_name: Mapping[str, str],
) -> _Algorithm:
    """Returns the algorithm for an option that takes an instance of `base`, or a built-in name."""
    if isinstance(value, base):
        return value
    names = list(paths_by_name)
    if not isinstance(value, str):
        hint = f"; pass an instance, {value.__name__}(...)" if inspect.isclass(value) else ""
        raise TypeError(
            f"{option} must be one of {names} or a bw.{base.__name__}, not {value!r}{hint}"
        )
    if value not in paths_by_name:
        hint = did_you_mean(value.lower(), names)
        raise ValueError(f"there is no {option} {value!r}; the names are {names}.{hint}")
    module_name, _, class_name = paths_by_name[value].rpartition(".")
    algorithm: _Algorithm = getattr(import_module(module_name), class_name)()
    return algorithm


def _require_several_objectives_supported(algorithm: object, goal: Goal) -> None:
    from budwood.schedule.median import Median
    from budwood.schedule.pbt import PBT
    from budwood.schedule.plateau import Plateau
    from budwood.schedule.target import Target
    from budwood.search.warm_start import WarmStart

    if isinstance(algorithm, Median | PBT | Plateau | Target | WarmStart):
        raise ValueError(
            f"bw.{type(algorithm).__name__} judges trials by one number, but there are several "
            f"objectives ({', '.join(map(str, goal.objectives))}): leave it out, or turn all but "
            'one of them into constraints. "auto" and bw.ASHA can stop trials by several objectives'
        )


def check_callbacks(callbacks: Iterable[Callback]) -> list[Callback]:
    """Returns the callbacks as a list. A callback need not derive from `bw.Callback`."""
    if not isinstance(callbacks, Iterable):
        raise TypeError(f"callbacks must be a list, not {type(callbacks).__name__}")
    callbacks = list(callbacks)
    for callback in callbacks:
        _check_callback(callback)
    return callbacks


def _check_callback(callback: Any) -> None:
    if inspect.isclass(callback):
        raise TypeError(f"callbacks takes instances: pass {callback.__name__}()")
    for name in dir(callback):
        if name.startswith("on_") and name not in HOOKS and callable(getattr(callback, name)):
            raise ValueError(
                f"{type(callback).__name__}.{name} would never be called: the hooks are "
                f"{', '.join(HOOKS)}.{did_you_mean(name, HOOKS)}"
            )
    if not any(defines_hook(callback, name) for name in HOOKS):
        raise TypeError(
            f"{callback!r} is not a callback: define at least one of {', '.join(HOOKS)}"
        )
