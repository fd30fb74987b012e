"""Checking the arguments by which trials start from each other: populations and warm starts."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from budwood.core.algorithms import Scheduler
from budwood.core.plan import Plan
from budwood.search.warm_start import WarmStart


def with_inheritance(plan: Plan, given: Mapping[str, Any], inline: bool) -> Plan:
    plan = replace(plan, origin_seed=given.get("first_seed"), heritages=given.get("heritages", ()))
    if given["warm_start"] is not None:
        plan = _with_warm_start(plan, given)
    if leader := next((scheduler for scheduler in plan.schedulers if scheduler.population), None):
        plan = _with_population(plan, leader, given)
        unlimited = plan.step_timeout == math.inf and not (plan.ordered or inline)
        plan = replace(plan, watches_pace=unlimited and leader.population != 1)
    return plan


def _with_warm_start(plan: Plan, given: Mapping[str, Any]) -> Plan:
    warm = given["warm_start"]
    if not isinstance(warm, WarmStart):
        raise TypeError(f"warm_start must be a bw.WarmStart(...), not {warm!r}")
    if given["start_from"] is not None:
        raise ValueError("start_from and warm_start both say where trials start: give one of them")
    only_seconds = min(plan.trials, plan.total_steps, plan.space.size) == math.inf
    if plan.ordered and only_seconds and (warm.cold is None or callable(warm.cold)):
        raise ValueError(
            "with ordered=True the chance of a cold start cannot follow the clock: give trials= "
            "or total_steps= too, or a number as WarmStart(cold=...)"
        )
    return replace(plan, choose_donor=warm.choose)


def _with_population(plan: Plan, leader: Scheduler, given: Mapping[str, Any]) -> Plan:
    name, size = type(leader).__name__, leader.population or 0
    for other in plan.schedulers:
        if other is not leader and type(other).on_room is not Scheduler.on_room:
            raise ValueError(
                f"{name} and {type(other).__name__} would both decide which trials go on: "
                "give one of them"
            )
    if "entries" not in given:
        clashes = {
            "warm_start": (plan.choose_donor is not None, "its members start from each other"),
            "repeats": (plan.repeats > 1, "raise population instead"),
            "retry_failed": (plan.retry_failed and size > 1, "it replaces the members that fail"),
            "trials": (plan.trials <= size, f"each copy is a new trial, beyond the first {size}"),
            "first": (len(plan.first) > size, f"it has only {size} members"),
            "max_steps": (
                (plan.max_steps or math.inf) <= (leader.interval or 0),
                f"no round of {leader.interval} steps would end before it",
            ),
            "max_paused": (Plan.max_paused != plan.max_paused < size, f"{size} may have to wait"),
        }
        for argument, (clash, reason) in clashes.items():
            if clash:
                raise ValueError(
                    f"{argument}={given[argument]!r} does not go with {name}: {reason}"
                )
    return replace(
        plan, population=size, interval=leader.interval, max_paused=max(plan.max_paused, size)
    )
