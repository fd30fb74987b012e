"""The ends of each numeric parameter's range, in a form that a run's record can keep."""

from __future__ import annotations

from collections import Counter

from msgspec import Struct

from budwood.space.distributions import Choice, Distribution, Range
from budwood.space.nodes import Parameter
from budwood.space.tree import Space

_MOST_COARSE_VALUES = 12


class Limits(Struct, frozen=True, omit_defaults=True):
    """The lowest and the highest value of a parameter. The fields are the format on disk."""

    low: float
    high: float
    log: bool = False
    integer: bool = False
    is_coarse: bool = False
    """The parameter has only a few values."""


def limits_of(distribution: Distribution) -> Limits | None:
    """Return None unless the distribution has two ends, and a value between them."""
    if distribution.size < 3:
        return None
    if isinstance(distribution, Range):
        is_coarse = distribution.size <= _MOST_COARSE_VALUES
        high = distribution.high
        if is_coarse:
            high = distribution.nth(int(distribution.size) - 1)
        return Limits(distribution.low, high, distribution.log, distribution.integer, is_coarse)
    if not isinstance(distribution, Choice):
        return None
    options = distribution.options
    if not all(type(option) in (int, float) and abs(option) < 1e100 for option in options):
        return None
    if len(set(options)) < 3:
        return None
    integer = all(isinstance(option, int) for option in options)
    return Limits(min(options), max(options), integer=integer, is_coarse=True)


def limits_in(space: Space) -> dict[str, Limits]:
    """Return the limits by the names that the values have in a configuration.

    A name that stands for different parameters in different branches is left out.
    """
    by_name = {parameter.name: parameter for parameter in space.parameters}
    names = [_name_in_config(parameter, by_name) for parameter in space.parameters]
    uses = Counter(names)
    found = {}
    for name, parameter in zip(names, space.parameters, strict=True):
        limits = limits_of(parameter.distribution)
        if limits is not None and uses[name] == 1:
            found[name] = limits
    return found


def _name_in_config(parameter: Parameter, by_name: dict[str, Parameter]) -> str:
    """In a configuration, "optimizer[1].lr" of the choice "optimizer" is "optimizer.lr"."""
    if parameter.branch is None:
        return parameter.name
    choice, option = parameter.branch
    rest = parameter.name.removeprefix(f"{choice}[{option}]")
    return _name_in_config(by_name[choice], by_name) + rest
