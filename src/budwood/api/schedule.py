"""Checking the `schedule` argument of `bw.train`, and turning it into the arguments of a run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

from budwood.results.schedule import Schedule
from budwood.schedule.replay import Replay
from budwood.validate import require_int

Entry = tuple[int, dict[str, Any]]


def _entries(schedule: Any, config: Any) -> list[Entry]:
    def is_entry(entry: Any) -> bool:
        return isinstance(entry, Sequence) and len(entry) == 2 and isinstance(entry[1], Mapping)

    if not (isinstance(schedule, Sequence) and schedule and all(map(is_entry, schedule))):
        raise TypeError(
            "schedule must be a trial's schedule, or a list of (from_step, config) such as "
            f'[(0, {{"lr": 0.1}}), (5, {{"lr": 0.01}})], not {schedule!r}'
        )
    if not isinstance(config, Mapping | None):
        raise TypeError(f"a configuration must be a dict, not {type(config).__name__}")
    base, entries = dict(config or {}), []
    for name, value in schedule[0][1].items():
        if name in base and base[name] != value:
            raise ValueError(
                f"config has {name}={base[name]!r}, but the schedule begins with {value!r}: "
                "leave it out of config"
            )
    for step, values in schedule:
        entries.append((require_int("a step of the schedule", step, least=0), base | dict(values)))
        base = base if isinstance(schedule, Schedule) else entries[-1][1]
    for (earlier, _), (later, _) in pairwise(entries):
        if later <= earlier:
            raise ValueError(f"the schedule's steps must go up, but {later} comes after {earlier}")
    return entries


def replaying(given: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that a schedule sets."""
    schedule, schedulers = given["schedule"], given["scheduler"]
    entries = _entries(schedule, given["config"])
    others = schedulers if isinstance(schedulers, list | tuple) else filter(None, [schedulers])
    options = {"space": entries[0][1], "trials": len(entries), "entries": entries}
    as_recorded = isinstance(schedule, Schedule) and given["max_steps"] is None
    options["scheduler"] = [Replay(entries, schedule.cut_at if as_recorded else None), *others]
    if not isinstance(schedule, Schedule):
        return options
    if schedule.warm_from is not None:
        raise ValueError(
            f"this schedule began with the weights of trial {schedule.warm_from}, which a replay "
            "does not have. To run it from scratch, pass list(schedule)"
        )
    if given["seed"] is None:
        options |= {"first_seed": schedule.seed, "heritages": schedule.heritages}
    if given["max_steps"] is None:
        options["max_steps"] = schedule.max_steps
    if given["minimize"] is None and given["maximize"] is None:
        for way in ("minimize", "maximize"):
            options[way] = [o.metric for o in schedule.goal.objectives if o.direction == way]
        options["constraints"] = given["constraints"] or list(map(str, schedule.goal.constraints))
        options["score"] = schedule.goal.score if given["score"] == "best" else given["score"]
    return options
