"""Checking the arguments of a call, and sorting them into a plan for the core and a job."""

from __future__ import annotations

import math
import os
import sys
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from budwood.api.algorithms import callbacks_for, require_fit, schedulers_for, searcher_for
from budwood.api.function import check_function, check_wrap
from budwood.api.goal import goal_for
from budwood.api.inheritance import with_inheritance
from budwood.api.placement import Placement
from budwood.core.plan import Plan
from budwood.driver.origin import Origin
from budwood.driver.run import Request
from budwood.errors import BudwoodError
from budwood.layout import Layout
from budwood.schedule.auto import AutoScheduler
from budwood.search.grid import GridSearch
from budwood.space.tree import Space
from budwood.trial.job import Job
from budwood.trial.model import Adapter
from budwood.validate import require_bool, require_float, require_int

Given = Mapping[str, Any]


def make_request(kind: str, given: Given) -> Request:
    _refuse_reimported_script()
    fn, args = given["fn"], check_function(given["fn"], given["args"])
    check_wrap(given["wrap"])
    placement = Placement(given)
    plan = _plan(kind, given, placement)
    job = Job(
        Adapter(fn, plan.max_steps) if isinstance(fn, type) else fn,
        args,
        given["wrap"],
        plan.space.codec.objects,
        plan.goal,
        Layout(_folder(given["path"], given["fn"])),
        plan.max_steps,
        require_float("checkpoint_every", given["checkpoint_every"], least=0),
        strategy=placement.strategy,
        defers_saves=not placement.inline,
        saves_step_before_last=kind == "train",
        needs_state=plan.population is not None,
        close_worker=getattr(fn, "close_worker", None) if isinstance(fn, type) else None,
    )
    if placement.machines.kind == "local":
        from budwood.backends.open_files import require_room_for

        require_room_for(placement.most_processes(min(plan.trials, plan.population or math.inf)))
    origin = None if given["start_from"] is None else Origin(given["start_from"])
    if origin and origin.record.step >= (plan.max_steps or math.inf):
        raise ValueError(
            f"start_from is at step {origin.record.step}, so max_steps={plan.max_steps} leaves "
            "nothing to run: steps are counted on from the checkpoint"
        )
    described = plan.space.describe()
    for step, config in given.get("entries", ())[1:]:
        described[f"the schedule from step {step}"] = plan.space.codec.dumps(config, learn=True)
    _check_schedule(given.get("entries"), origin)
    return Request(
        kind,
        plan,
        job,
        lambda: placement.machines.backend(job, has_groups=placement.workers is not None),
        placement.inline,
        None if given["seed"] is None else require_int("seed", given["seed"], least=0) % 2**63,
        origin,
        callbacks_for(given["callbacks"]),
        require_bool("quiet", given["quiet"]),
        placement.notes,
        described,
        placement.most_workers,
        placement.machines.checkpoint_url,
    )


def _check_schedule(entries: list[tuple[int, Any]] | None, origin: Origin | None) -> None:
    step = origin.record.step if origin else 0
    if entries and entries[0][0] != step:
        raise ValueError(
            f"the schedule begins at step {entries[0][0]}, but the job at step {step}: "
            "begin it there, or give the checkpoint of that step as start_from"
        )
    for _, config in entries or ():
        if Space(config).parameters:
            raise TypeError(f"a schedule holds plain values, but {config!r} has a distribution")


def _refuse_reimported_script() -> None:
    module = sys.modules.get("multiprocessing.process")
    if module is not None and getattr(module.current_process(), "_inheriting", False):
        raise BudwoodError(
            "multiprocessing is importing this script again in a new process, which would start "
            'the run again: put the call under `if __name__ == "__main__":`'
        )


def _plan(kind: str, given: Given, placement: Placement) -> Plan:
    def count(name: str) -> float:
        return math.inf if given[name] is None else require_int(name, given[name], least=1)

    def seconds(name: str) -> float:
        return math.inf if given[name] is None else require_float(name, given[name], above=0)

    space, goal = Space(given["space"]), goal_for(kind, given)
    if kind == "train" and space.parameters:
        raise TypeError(
            f"bw.train takes one configuration, but {space.parameters[0].name} is a distribution; "
            "use bw.tune to search"
        )
    has_budget = any(given[name] is not None for name in ("trials", "total_steps", "seconds"))
    schedulers = schedulers_for(given["scheduler"])
    has_budget = has_budget or any(scheduler.population for scheduler in schedulers)
    searcher = searcher_for(given["searcher"], space, has_budget)
    if isinstance(searcher, GridSearch):  # Whoever lists every point wants to compare them all.
        schedulers = tuple(s for s in schedulers if not isinstance(s, AutoScheduler))
    needs_score = any(scheduler.needs_score for scheduler in schedulers)
    if not goal.objectives and needs_score and given["scheduler"] != "auto":
        raise ValueError("a scheduler needs an objective: give minimize= or maximize=")
    require_fit(goal, (*schedulers, given["warm_start"]))
    failures = (10, 50) if given["max_failures"] == "auto" else (count("max_failures"),) * 2
    plan = Plan(
        space,
        goal,
        searcher=searcher,
        schedulers=schedulers,
        ordered=require_bool("ordered", given["ordered"]),
        first=_hand_picked(given["first"], space),
        repeats=require_int("repeats", given["repeats"], least=1),
        trials=count("trials"),
        total_steps=count("total_steps"),
        seconds=seconds("seconds"),
        max_steps=None if given["max_steps"] is None else int(count("max_steps")),
        parallel=placement.parallel,
        workers=placement.workers,
        measures_growth=kind == "tune",
        patience=placement.strategy.hang_timeout or Plan.patience,
        servers=placement.servers,
        keep_versions=placement.keep_versions,
        hosts=placement.hosts,
        resources=placement.resources,
        keep_checkpoints=require_int("keep_checkpoints", given["keep_checkpoints"], least=1),
        max_paused=require_int("max_paused", given["max_paused"], least=0),
        timeout=seconds("timeout"),
        step_timeout=seconds("step_timeout"),
        grace=require_float("grace", given["grace"], least=0),
        restarts=require_int("restarts", given["restarts"], least=0),
        retries=require_int("retries", given["retries"], least=0),
        retry_failed=require_bool("retry_failed", given["retry_failed"]),
        first_failures=failures[0],
        failures_in_a_row=failures[1],
    )
    if len(plan.first) > plan.trials:
        raise ValueError(f"first has {len(plan.first)} configurations, but trials={plan.trials}")
    searcher.check(space)
    for scheduler in schedulers:
        scheduler.check(space)
    if space.size == math.inf and not has_budget:
        endless = next(p for p in space.parameters if p.distribution.size == math.inf)
        raise ValueError(
            f"{endless.name}={endless.distribution!r} makes the space endless, so the run needs "
            "a budget: give trials=, total_steps= or seconds="
        )
    return with_inheritance(plan, given, placement.inline)


def _hand_picked(first: Any, space: Space) -> tuple[dict[str, Any], ...]:
    parts = (
        list(first) if isinstance(first, Iterable) and not isinstance(first, Mapping) else [None]
    )
    if not all(isinstance(part, Mapping) for part in parts):
        raise TypeError(
            f'first must be a list of configurations, such as [{{"lr": 0.1}}], not {first!r}'
        )
    picked = tuple(dict(part or {}) for part in parts)
    for index, part in enumerate(picked):
        try:
            if space:
                space.require(part)
            space.codec.dumps(part, learn=not space)
        except ValueError as error:
            raise ValueError(f"first[{index}]: {error}") from None
    return picked


def _folder(path: Any, fn: Any) -> Path:
    if path is None:
        name = getattr(getattr(fn, "func", fn), "__name__", "run")
        stem = f"{name if name.isidentifier() else 'run'}-{time.strftime('%Y%m%d-%H%M%S')}"
        return Path("budwood-runs", f"{stem}-{os.urandom(2).hex()}").absolute()
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be the path of a folder, not {path!r}")
    if not str(path) or "://" in str(path):
        raise ValueError(f"path must name a folder on this machine, not {path!r}")
    return Path(path).expanduser().absolute()
