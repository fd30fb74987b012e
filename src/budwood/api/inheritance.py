"""Checking the options by which trials start from each other: populations and warm starts."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NoReturn

from budwood.api.call import Call
from budwood.api.options import Options
from budwood.core.algorithms import Scheduler
from budwood.core.interval import Default
from budwood.core.plan import Plan


def with_inheritance(plan: Plan, call: Call) -> Plan:
    """Returns the plan with the settings of the call's replay, warm start and population."""
    if call.replay is not None:
        plan = replace(plan, origin_seed=call.replay.seed, heritages=call.replay.heritages)
    if call.options.warm_start is not None:
        plan = _with_warm_start(plan, call.options)
    for scheduler in plan.schedulers:
        if scheduler.population:
            return _with_population(plan, call, scheduler, scheduler.population)
    return plan


def _with_warm_start(plan: Plan, options: Options) -> Plan:
    from budwood.search.warm_start import WarmStart  # Other runs skip this import.

    warm_start = options.warm_start
    if not isinstance(warm_start, WarmStart):
        raise TypeError(f"warm_start must be a bw.WarmStart(...), not {warm_start!r}")
    if options.start_from is not None:
        raise ValueError(
            "start_from and warm_start both say where trials start: give only one of them"
        )
    only_time_ends_run = min(plan.trials, plan.total_steps, plan.space.size) == math.inf
    cold_follows_progress = warm_start.cold is None or callable(warm_start.cold)
    if plan.ordered and only_time_ends_run and cold_follows_progress:
        raise ValueError(
            "with ordered=True, the chance of a cold start cannot depend on the time that has "
            "passed: also give trials= or total_steps=, or give a number as WarmStart(cold=...)"
        )
    return replace(plan, choose_donor=warm_start.choose)


def _with_population(plan: Plan, call: Call, scheduler: Scheduler, size: int) -> Plan:
    """Returns the plan for a run in which `scheduler` manages a population of `size` members."""
    for other in plan.schedulers:
        resumes_trials = type(other).on_room is not Scheduler.on_room
        if other is not scheduler and resumes_trials:
            raise ValueError(
                f"{type(scheduler).__name__} and {type(other).__name__} would both decide which "
                "trials are resumed: give only one of them"
            )
    if call.replay is None:  # A replay sets these options itself.
        _refuse_options_against_population(plan, call.options, scheduler, size)

    # A member that hangs would hold up the others. So unless the user has set a limit, a step is
    # aborted if it takes far longer than in other trials. An ordered run must not depend on
    # timing, and an inline trial cannot be killed.
    detects_stalls = (
        size > 1
        and plan.step_timeout == math.inf
        and not plan.ordered
        and call.options.backend != "inline"
    )
    return replace(
        plan,
        population=int(size),
        interval=scheduler.interval,
        max_paused=max(plan.max_paused, size),
        watches_pace=detects_stalls,
    )


def _refuse_options_against_population(
    plan: Plan, options: Options, scheduler: Scheduler, size: int
) -> None:
    def refuse(option: str, value: object, reason: str) -> NoReturn:
        name = type(scheduler).__name__
        raise ValueError(f"{option}={value!r} cannot be combined with {name}: {reason}")

    if options.warm_start is not None:
        refuse("warm_start", options.warm_start, "its members start from each other")
    if plan.repeats > 1:
        refuse("repeats", options.repeats, "raise population instead")
    if plan.confirm:
        refuse("confirm", options.confirm, "no member keeps one configuration")
    if plan.goal.score == "mean":
        refuse("score", options.score, "a member's steps are not measurements of one configuration")
    if plan.retry_failed and size > 1:
        refuse("retry_failed", options.retry_failed, "it replaces the members that fail")
    if plan.rerun_outdated:
        refuse("rerun_outdated", True, "its members descend from each other, so use a new path")
    if plan.trials <= size:
        refuse("trials", options.trials, f"each copy is a new trial, beyond the first {size}")
    if len(plan.first) > size:
        refuse("first", options.first, f"it has only {size} members")
    interval = 1 if isinstance(scheduler.interval, Default) else scheduler.interval
    if plan.max_steps is not None and interval is not None and plan.max_steps <= interval:
        refuse("max_steps", options.max_steps, f"no round of {interval} steps would end before it")
    is_default = plan.max_paused == Options.max_paused  # The default grows with the population.
    if plan.max_paused < size and not is_default:
        refuse("max_paused", options.max_paused, f"all {size} members may be paused at once")
