"""Checking the `schedule` argument of `bw.train`, and turning it into the options of a run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

from budwood.api.options import Options, as_list
from budwood.protocol.goal import Goal
from budwood.protocol.records import Heritage
from budwood.results.schedule import Schedule
from budwood.schedule.replay import Replay
from budwood.space.fields import Fields, with_items
from budwood.space.reading import as_config, is_config
from budwood.space.tree import Space
from budwood.validate import require_int

ScheduleEntries = Sequence[tuple[int, Mapping[str, Any]]]
"""What `schedule=` takes: a trial's recorded `Schedule`, or a list of (from_step, config)."""


class ScheduleEntry(NamedTuple):
    """A whole configuration, and the step from which it applies."""

    from_step: int
    config: dict[str, Any]


class ScheduleReplay:
    """The settings with which a job follows a schedule. Each entry becomes one trial.

    A schedule that was recorded from a trial also brings that trial's seed, length and goal, so
    that the job gives the same numbers. Options that the user gives win over the recorded ones.
    """

    def __init__(
        self, schedule: ScheduleEntries, config: Mapping[str, Any] | None, options: Options
    ) -> None:
        self.entries = _whole_entries(schedule, config)
        self.seed: int | None = None
        """The recorded seed of the first trial, if the job is to use it."""
        self.heritages: tuple[Heritage | None, ...] = ()
        """What each trial took from the trial before it when the schedule was recorded."""

        stop_at = None
        if isinstance(schedule, Schedule):
            _refuse_warm_started(schedule)
            if options.seed is None:
                self.seed = schedule.seed
                self.heritages = schedule.heritages
            if options.max_steps is None:
                stop_at = schedule.cut_at
                options = replace(options, max_steps=schedule.max_steps)
            if options.minimize is None and options.maximize is None:
                options = _with_goal(options, schedule.goal)

        schedulers = [Replay(self.entries, stop_at), *as_list(options.scheduler)]
        self.options = replace(options, trials=len(self.entries), scheduler=schedulers)
        """The options of the run."""

    def describe(self, space: Space) -> dict[str, str]:
        """Returns the later entries as text, so that a continued run can notice a change."""
        return {
            f"the schedule from step {entry.from_step}": space.codec.dumps(entry.config)
            for entry in self.entries[1:]
        }

    def check_entries(self, first_step: int) -> None:
        """Raise unless the schedule begins at the job's first step and holds only plain values."""
        if self.entries[0].from_step != first_step:
            raise ValueError(
                f"the schedule begins at step {self.entries[0].from_step}, but the job at step "
                f"{first_step}: begin it there, or give the checkpoint of that step as start_from"
            )
        for entry in self.entries:
            if Space(entry.config, is_job=True).parameters:
                raise TypeError(
                    f"a schedule holds plain values, but {entry.config!r} has a distribution"
                )


def _whole_entries(
    schedule: ScheduleEntries, config: Mapping[str, Any] | None
) -> list[ScheduleEntry]:
    """Returns the entries of a schedule, each filled up to a whole configuration."""
    _check_shape(schedule)
    if config is not None and not is_config(config):
        raise TypeError(f"a configuration must be a dict, not {type(config).__name__}")
    base = as_config(config)
    _, first_values = schedule[0]
    for name, value in first_values.items():
        if name in base and base[name] != value:
            raise ValueError(
                f"config has {name}={base[name]!r}, but the schedule begins with {value!r}: "
                "leave it out of config"
            )

    entries = []
    for step, values in schedule:
        from_step = require_int("a step of the schedule", step, least=0)
        whole = base | dict(values)
        if isinstance(values, Fields):
            whole = with_items(values, whole)
        entry = ScheduleEntry(from_step, whole)
        entries.append(entry)
        # A recorded entry is whole. An entry that the user wrote names only what changes.
        if not isinstance(schedule, Schedule):
            base = entry.config

    for earlier, later in pairwise(entry.from_step for entry in entries):
        if later <= earlier:
            raise ValueError(f"the schedule's steps must go up, but {later} comes after {earlier}")
    return entries


def _check_shape(schedule: object) -> None:
    def is_entry(entry: object) -> bool:
        return isinstance(entry, Sequence) and len(entry) == 2 and isinstance(entry[1], Mapping)

    if not (isinstance(schedule, Sequence) and schedule and all(map(is_entry, schedule))):
        raise TypeError(
            "schedule must be a trial's schedule, or a list of (from_step, config) such as "
            f'[(0, {{"lr": 0.1}}), (5, {{"lr": 0.01}})], not {schedule!r}'
        )


def _refuse_warm_started(schedule: Schedule) -> None:
    if schedule.warm_from is not None:
        raise ValueError(
            f"this schedule began with the weights of trial {schedule.warm_from}, which a replay "
            "does not have. To run it from scratch, pass list(schedule)"
        )


def _with_goal(options: Options, goal: Goal) -> Options:
    """Returns the options with a recorded goal. The user's own constraints and score stay."""

    def metrics(direction: str) -> list[str]:
        return [each.metric for each in goal.objectives if each.direction == direction]

    return replace(
        options,
        minimize=metrics("minimize"),
        maximize=metrics("maximize"),
        constraints=options.constraints or [str(constraint) for constraint in goal.constraints],
        score=goal.score if options.score == Options.score else options.score,
    )
