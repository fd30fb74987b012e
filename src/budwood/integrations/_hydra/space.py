"""Turning the overrides of a sweep into a space, and a configuration back into overrides."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from itertools import product
from typing import Any, NamedTuple

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import (
    ChoiceSweep,
    Glob,
    IntervalSweep,
    Override,
    QuotedString,
    RangeSweep,
)

from budwood.programs.hydra_overrides import to_override_value
from budwood.space.distributions import (
    Choice,
    Distribution,
    Range,
    add_steps,
    choice,
    integer,
    loguniform,
    uniform,
)

_MOST_COMBINATIONS_OF_GROUPS = 50
_MOST_SAMPLES_OF_VALUES = 6
_NOTHING_SWEPT = (
    "Nothing is swept, so all trials get the same config, unless the app calls bw.suggest. Give a "
    "sweep such as 'x=interval(0,1)' on the command line, or under hydra.sweeper.params."
)

OptionsOfGroup = Callable[[str], list[str]]
"""Returns the options of a config group, and none for a name that is no group."""


class Parameter(NamedTuple):
    """One override whose value the sweep varies."""

    name: str
    """The name in a trial's configuration, such as `model.lr` or `db@backup`."""
    key: str
    """The name as an override begins with it, such as `+model.lr`."""
    distribution: Distribution
    is_group: bool

    @property
    def samples(self) -> list[Any]:
        """All the options of a choice, or both ends of a range."""
        if isinstance(self.distribution, Choice):
            return list(self.distribution.options)
        assert isinstance(self.distribution, Range)
        return [self.distribution.low, self.distribution.high]


@dataclass
class SweepSpace:
    """The overrides that each trial gets, in order. A fixed override is kept as its text."""

    overrides: list[str | Parameter] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """Remarks that the user sees when the sweep starts."""

    @property
    def parameters(self) -> list[Parameter]:
        return [each for each in self.overrides if isinstance(each, Parameter)]

    def overrides_for(self, configuration: Mapping[str, Any]) -> list[str]:
        """Returns the overrides with which Hydra composes the config of one trial.

        A trial from before a change of the space may lack some values, and have others.
        """
        unused = dict(configuration)
        texts = []
        for override in self.overrides:
            if isinstance(override, str):
                texts.append(override)
            elif override.name in unused:
                texts.append(f"{override.key}={to_override_value(unused.pop(override.name))}")
        return texts + [f"{name}={to_override_value(value)}" for name, value in unused.items()]

    def sample_configurations(self) -> Iterator[dict[str, Any]]:
        """Yield a few configurations that together have every option of every config group."""
        groups = {each.name: each.samples for each in self.parameters if each.is_group}
        values = {each.name: each.samples for each in self.parameters if not each.is_group}
        # A config may pick a further file by the options of several groups together.
        if math.prod(map(len, groups.values())) <= _MOST_COMBINATIONS_OF_GROUPS:
            combinations = [
                dict(zip(groups, each, strict=True)) for each in product(*groups.values())
            ]
        else:
            most_options = max(map(len, groups.values()))
            combinations = [_nth_of_each(groups, index) for index in range(most_options)]
        most_values = min(max(map(len, values.values()), default=0), _MOST_SAMPLES_OF_VALUES)
        for index in range(max(len(combinations), most_values)):
            yield combinations[index % len(combinations)] | _nth_of_each(values, index)


def _nth_of_each(samples: dict[str, list[Any]], index: int) -> dict[str, Any]:
    return {name: values[index % len(values)] for name, values in samples.items()}


def read_space(
    params: Mapping[str, Any], arguments: list[str], options_of_group: OptionsOfGroup
) -> SweepSpace:
    """Returns the space of `hydra.sweeper.params` and the command line, whose overrides win."""
    parser = OverridesParser.create()
    from_arguments = parser.parse_overrides(arguments)
    names_in_arguments = set(map(_name_of, from_arguments))
    from_params = parser.parse_overrides(list(_lines_of(params, prefix="")))
    overrides = [each for each in from_params if _name_of(each) not in names_in_arguments]
    overrides += from_arguments

    space = SweepSpace()
    for index, override in enumerate(overrides):
        name = _name_of(override)
        if not override.is_sweep_override():
            space.overrides.append(override.input_line)
        elif name not in map(_name_of, overrides[index + 1 :]):
            options = options_of_group(override.key_or_group)
            try:
                distribution = _distribution_of(override, options, space.notes)
            except (TypeError, ValueError) as error:
                raise ValueError(f"cannot sweep '{override.input_line}': {error}") from None
            key = override.get_key_element()
            space.overrides.append(Parameter(name, key, distribution, is_group=bool(options)))
    if not space.parameters:
        space.notes.append(_NOTHING_SWEPT)
    return space


def _name_of(override: Override) -> str:
    return str(override.get_key_element()).lstrip("+~")


def _lines_of(params: Mapping[str, Any], prefix: str) -> Iterator[str]:
    for name, value in params.items():
        if isinstance(value, dict):
            yield from _lines_of(value, f"{prefix}{name}.")
        elif isinstance(value, list):
            raise ValueError(
                f"hydra.sweeper.params has the list {value} for {prefix}{name}. To try each item, "
                "write choice(a, b); to pass the list as it is, put it in quotes"
            )
        else:
            text = value if isinstance(value, str) else to_override_value(value)
            yield f"{prefix}{name}={text}"


def _distribution_of(
    override: Override, group_options: list[str], notes: list[str]
) -> Distribution:
    if override.is_hydra_override():
        raise ValueError("Hydra's own settings are the same for all trials")
    sweep = override.value()
    if isinstance(sweep, Glob):
        if not (matches := sweep.filter(group_options)):
            raise ValueError(f"it matches none of the config group's options, {group_options}")
        return choice(matches)

    if other_tags := sorted(sweep.tags - {"log"}):
        raise ValueError(f"the only tag is 'log', not {other_tags[0]!r}")
    is_log = "log" in sweep.tags
    if isinstance(sweep, ChoiceSweep):
        if is_log:
            raise ValueError("the tag 'log' goes with interval or range, and not with a choice")
        return choice([_without_quotes(option) for option in sweep.list])
    if isinstance(sweep, IntervalSweep):
        return _numbers(sweep.start, sweep.end, step=None, is_log=is_log)
    return _distribution_of_range(override, sweep, is_log, notes)


def _distribution_of_range(
    override: Override, sweep: RangeSweep, is_log: bool, notes: list[str]
) -> Distribution:
    if sweep.step == 0:
        raise ValueError("the step must not be 0")
    start, stop, step = (Decimal(repr(each)) for each in (sweep.start, sweep.stop, sweep.step))
    steps_to_stop = (stop - start) / step
    count = math.ceil(steps_to_stop)
    if count < 1:
        raise ValueError("the range is empty")
    if count == steps_to_stop:
        notes.append(
            f"{override.input_line} leaves out {sweep.stop}, as Hydra's ranges do. "
            "The Optuna sweeper would include it."
        )
    first = sweep.start
    if all(isinstance(each, int) for each in (sweep.start, sweep.stop, sweep.step)):
        last = first + (count - 1) * sweep.step
    else:
        last = add_steps(first, sweep.step, count - 1)
    return _numbers(min(first, last), max(first, last), abs(sweep.step), is_log)


def _numbers(low: Any, high: Any, step: Any, is_log: bool) -> Distribution:
    if all(isinstance(each, int) for each in (low, high, step or 1)):
        return integer(low, high, step=step or 1, log=is_log)
    if is_log:
        return loguniform(low, high, step=step)
    return uniform(low, high, step=step)


def _without_quotes(value: Any) -> Any:
    if isinstance(value, QuotedString):
        return value.text
    if isinstance(value, list):
        return [_without_quotes(item) for item in value]
    if isinstance(value, dict):
        return {key: _without_quotes(item) for key, item in value.items()}
    return value
