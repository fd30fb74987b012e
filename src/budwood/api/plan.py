"""Checking the options that the core acts on, and collecting them in a `Plan`."""

from __future__ import annotations

import math
from collections.abc import Iterable
from numbers import Real
from typing import Any

from budwood.api.algorithms import choose_algorithms
from budwood.api.call import Call
from budwood.api.function import returns_a_value
from budwood.api.goal import make_goal
from budwood.api.inheritance import with_inheritance
from budwood.api.options import Options, as_list
from budwood.api.placement import RunPlacement
from budwood.api.strategy import kept_versions
from budwood.core.plan import Plan
from budwood.protocol.goal import Goal
from budwood.search.grid import GridSearch
from budwood.space.reading import as_config, is_config
from budwood.space.tree import ObjectNames, Space
from budwood.validate import require_bool, require_float, require_int


def make_plan(call: Call, placement: RunPlacement, names: ObjectNames | None = None) -> Plan:
    """Returns the settings of the run as the core needs them."""
    options = call.options
    first = _list_first(options.first)
    space = _make_space(call, first, names)
    goal = make_goal(options, call.needs_objective)
    if call.kind == "train" and space.parameters:
        raise TypeError(
            f"bw.train takes one configuration, but {space.parameters[0].name} is a distribution; "
            "use bw.tune to search"
        )
    algorithms = choose_algorithms(options, space, goal)

    if options.max_failures == "auto":
        first_failures = Plan.first_failures
        failures_in_a_row = Plan.failures_in_a_row
    else:
        first_failures = _count_limit("max_failures", options.max_failures)
        failures_in_a_row = first_failures

    max_steps = None
    if options.max_steps is not None:
        max_steps = require_int("max_steps", options.max_steps, least=1)

    plan = Plan(
        space=space,
        goal=goal,
        searcher=algorithms.searcher,
        schedulers=algorithms.schedulers,
        needs_length=algorithms.needs_length,
        may_return=max_steps is not None and returns_a_value(call.fn),
        ordered=require_bool("ordered", options.ordered),
        computes_in_background=not placement.is_inline,
        first=_check_first(first, space),
        repeats=require_int("repeats", options.repeats, least=1),
        confirm=_check_confirm(options, goal),
        trials=_count_limit("trials", options.trials),
        total_steps=_count_limit("total_steps", options.total_steps),
        seconds=_time_limit("seconds", options.seconds),
        max_steps=max_steps,
        parallel=placement.parallel,
        workers=placement.workers if placement.has_groups else None,
        measures_growth=call.kind == "tune",
        patience=placement.strategy.hang_timeout or Plan.patience,
        servers=placement.servers,
        keep_versions=kept_versions(placement.strategy),
        hosts=placement.hosts,
        resources=placement.resources,
        keep_checkpoints=require_int("keep_checkpoints", options.keep_checkpoints, least=1),
        max_paused=require_int("max_paused", options.max_paused, least=0),
        timeout=_time_limit("timeout", options.timeout),
        step_timeout=_time_limit("step_timeout", options.step_timeout),
        grace=require_float("grace", options.grace, least=0),
        restarts=require_int("restarts", options.restarts, least=0),
        retries=require_int("retries", options.retries, least=0),
        retry_failed=require_bool("retry_failed", options.retry_failed),
        rerun_outdated=require_bool("rerun_outdated", options.rerun_outdated),
        first_failures=first_failures,
        failures_in_a_row=failures_in_a_row,
    )
    if len(plan.first) > plan.trials:
        raise ValueError(f"first has {len(plan.first)} configurations, but trials={plan.trials}")
    algorithms.check(space)
    plan = with_inheritance(plan, call)
    if plan.confirm:
        _require_room_to_confirm(plan)
    return plan


def _make_space(call: Call, first: list[Any], names: ObjectNames | None) -> Space:
    other_values = _values_beside_the_space(call, first)
    conditions = as_list(call.options.conditions)
    if not conditions:
        return Space(call.space, names, other_values, is_job=call.kind == "train")
    from budwood.space.conditioned import ConditionedSpace  # Other runs skip this import.

    return ConditionedSpace(call.space, conditions, names, other_values)


def _require_room_to_confirm(plan: Plan) -> None:
    """Raise if `confirm` would get nothing to do, or would take trials that a grid needs."""
    from budwood.schedule.target import Target

    option = f"confirm={plan.confirm:g}"
    if any(isinstance(each, Target) and each.end_run for each in plan.schedulers):
        raise ValueError(
            f"{option} cannot be combined with bw.Target, which would end the run on one lucky "
            "trial before any is run again: give repeats= instead, whose mean must reach the target"
        )
    share = plan.total_steps - plan.search_steps
    if plan.max_steps and plan.total_steps < math.inf and share < plan.max_steps:
        raise ValueError(
            f"{option} of total_steps={plan.total_steps} is {share} steps, too few for one repeat "
            f"of max_steps={plan.max_steps}: raise confirm or total_steps"
        )
    grid_trials = plan.space.size * plan.repeats
    if isinstance(plan.searcher, GridSearch) and plan.search_trials < grid_trials <= plan.trials:
        enough = math.ceil(grid_trials / (1 - plan.confirm))
        raise ValueError(
            f"{option} leaves {plan.search_trials} of trials={plan.trials} to the search, but the "
            f"grid needs {grid_trials}: give trials={enough}"
        )


def _check_confirm(options: Options, goal: Goal) -> float:
    share = options.confirm
    if isinstance(share, bool) or not isinstance(share, Real) or not 0 <= float(share) < 1:
        error = ValueError if isinstance(share, Real) else TypeError
        raise error(f"confirm must be a share of the budget below 1, such as 0.1, not {share!r}")
    if not share:
        return 0
    if not options.has_budget:
        raise ValueError(
            f"confirm={share!r} is a share of the budget: give trials=, total_steps= or seconds="
        )
    if goal.has_front:
        raise ValueError(
            f"confirm={share!r} settles which one configuration is best, but there are several "
            "objectives: give repeats= instead, or turn all but one of them into constraints"
        )
    if options.warm_start is not None:
        raise ValueError(
            f"confirm={share!r} cannot be combined with warm_start: a trial that starts from other "
            "weights is not a repeat"
        )
    return float(share)


def _count_limit(name: str, value: int | None) -> float:
    """Returns a limit on a count, which is infinite if the option is None."""
    if value is None:
        return math.inf
    return require_int(name, value, least=1)


def _time_limit(name: str, value: float | None) -> float:
    """Returns a limit in seconds, which is infinite if the option is None."""
    if value is None:
        return math.inf
    return require_float(name, value, above=0)


def _list_first(first: Iterable[Any]) -> list[Any]:
    """Returns the configurations to try before any other. They may leave values out."""
    rule = 'first must be a list of configurations, such as [{"lr": 0.1}]'
    if not isinstance(first, Iterable) or is_config(first):
        raise TypeError(f"{rule}, not {first!r}")
    configs = []
    for config in first:
        if not is_config(config):
            raise TypeError(f"{rule}, not {first!r}")
        configs.append(config)
    return configs


def _values_beside_the_space(call: Call, first: list[Any]) -> list[dict[str, Any]]:
    """Returns the configurations that may hold objects which are not in the space."""
    if call.replay is not None:
        return [entry.config for entry in call.replay.entries[1:]]
    return [] if call.space else [as_config(config) for config in first]


def _check_first(configs: list[Any], space: Space) -> tuple[dict[str, Any], ...]:
    checked = []
    for index, given in enumerate(configs):
        config = as_config(space.conform(given))
        try:
            if space:
                space.complete(config)
            space.codec.dumps(config)
        except ValueError as error:
            raise ValueError(f"first[{index}]: {error}") from None
        checked.append(config)
    return tuple(checked)
