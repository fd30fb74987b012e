"""The kinds of value that a search can vary.

A searcher deals in *positions*: the number itself, or for a choice the index of the option.
"""

from __future__ import annotations

import math
import numbers
import sys
from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from itertools import islice
from random import Random
from typing import TYPE_CHECKING, Any

from budwood import limits
from budwood.validate import require_bool, require_float, require_int

if TYPE_CHECKING:
    from statistics import NormalDist

STEP_TOLERANCE = 1e-6
"""A value counts as lying on a step if it is within this share of the step's width."""
_ROUNDING_SLACK = 1e-9
"""This keeps a rounding error from costing a range its last step."""
_ROUNDING_ERROR = 1e-12


class Distribution:
    """The values that one parameter may take."""

    mutable: bool
    """Whether population based training may change the parameter in the middle of training."""

    @property
    def size(self) -> float:
        """The number of positions; `math.inf` for a continuum."""
        raise NotImplementedError

    def sample(self, rng: Random) -> Any:
        """Draw a position at random."""
        raise NotImplementedError

    def nth(self, index: int) -> Any:
        """Return a position of a finite distribution by its index, counted from the lowest."""
        raise NotImplementedError

    def positions(self) -> Iterator[Any]:
        """Iterate over every position of a finite distribution."""
        return map(self.nth, range(int(self.size)))


class Numeric(Distribution):
    """A distribution of numbers, onto which a uniform draw from [0, 1] is mapped."""

    @property
    def has_ends(self) -> bool:
        """Whether there is a lowest and a highest value."""
        return True

    def from_unit(self, unit: float) -> float:
        """Return the value at a place in [0, 1]. This is the quantile function."""
        raise NotImplementedError

    def to_unit(self, value: float) -> float:
        """Return the place of a value in [0, 1]. This is the inverse of `from_unit`."""
        raise NotImplementedError

    def locate(self, value: Any) -> float | None:
        """Return `value` exactly as this distribution would give it, or None if it never would."""
        raise NotImplementedError

    def sample(self, rng: Random) -> float:
        return self.from_unit(rng.random())


def is_finite_number(value: Any) -> bool:
    """Return whether `value` is a finite real number. True and False do not count as numbers."""
    if type(value) is float:  # The usual case is spared the slow check against `numbers.Real`.
        return math.isfinite(value)
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)


def add_steps(start: float, step: float, count: int) -> float:
    """Add in decimal, so that three steps of 0.1 give 0.3 and not 0.30000000000000004."""
    return float(Decimal(repr(start)) + count * Decimal(repr(step)))


@dataclass(frozen=True, repr=False)
class Range(Numeric):
    """The numbers from `low` to `high`, as made by `uniform`, `loguniform` and `integer`."""

    low: float
    high: float
    step: float | None
    log: bool
    integer: bool
    mutable: bool

    @property
    def size(self) -> float:
        return self._size

    @cached_property
    def _size(self) -> float:
        if self.step is None:
            return 1 if self.low == self.high else math.inf
        if self.integer:
            return (self.high - self.low) // self.step + 1
        return math.floor((self.high - self.low) / self.step + _ROUNDING_SLACK) + 1

    @cached_property
    def _scaled_bounds(self) -> tuple[float, float]:
        """The ends onto which 0 and 1 are mapped. On a log scale, they are logarithms."""
        low = self.low
        high = self.high
        if self.step is not None:
            # Half a step beyond each end gives the first and the last value their full share.
            low -= self.step / 2
            high = self.nth(int(self.size) - 1) + self.step / 2
        if self.log:
            # Half a step below a small `low` could be zero or less, which has no logarithm.
            return math.log(max(low, self.low / 2)), math.log(high)
        return low, high

    def nth(self, index: int) -> float:
        if self.step is None:
            return self.low
        if self.integer:
            return self.low + index * self.step
        return min(add_steps(self.low, self.step, index), self.high)

    def from_unit(self, unit: float) -> float:
        low, high = self._scaled_bounds
        value = low + unit * (high - low)
        if self.log:
            value = math.exp(value)
        if self.step is None:
            return min(max(value, self.low), self.high)
        index = round((value - self.low) / self.step)
        return self.nth(min(max(index, 0), int(self.size) - 1))

    def to_unit(self, value: float) -> float:
        low, high = self._scaled_bounds
        if low == high:
            return 0.5
        scaled = math.log(value) if self.log else value
        return (scaled - low) / (high - low)

    def locate(self, value: Any) -> float | None:
        if not is_finite_number(value) or not self.low <= value <= self.high:
            return None
        if self.step is None:
            return float(value)
        if self.integer:
            return int(value) if (value - self.low) % self.step == 0 else None
        nearest = self.nth(round((value - self.low) / self.step))
        return nearest if abs(nearest - value) <= self.step * STEP_TOLERANCE else None

    def __repr__(self) -> str:
        arguments = [repr(self.low), repr(self.high)]
        default_step = 1 if self.integer else None
        if self.step != default_step:
            arguments.append(f"step={self.step!r}")
        if not self.integer:
            return _format_call("loguniform" if self.log else "uniform", arguments, self.mutable)
        if self.log:
            arguments.append("log=True")
        return _format_call("integer", arguments, self.mutable)


@dataclass(frozen=True, repr=False)
class Normal(Numeric):
    """A normal distribution, rounded to multiples of `step` if that is given."""

    mean: float
    std: float
    step: float | None
    mutable: bool

    @property
    def size(self) -> float:
        return math.inf

    @property
    def has_ends(self) -> bool:
        return False

    @cached_property
    def _normal_dist(self) -> NormalDist:
        from statistics import NormalDist  # Only a space with a `normal` pays for this import.

        return NormalDist(self.mean, self.std)

    def _round_to_step(self, value: float) -> float:
        return add_steps(0.0, self.step, round(value / self.step)) if self.step else value

    def from_unit(self, unit: float) -> float:
        # The quantiles at 0 and 1 are infinite.
        inside = min(max(unit, 1e-9), 1 - 1e-9)
        return self._round_to_step(self._normal_dist.inv_cdf(inside))

    def to_unit(self, value: float) -> float:
        return self._normal_dist.cdf(value)

    def locate(self, value: Any) -> float | None:
        if not is_finite_number(value):
            return None
        nearest = self._round_to_step(float(value))
        return nearest if abs(nearest - value) <= (self.step or 0) * STEP_TOLERANCE else None

    def __repr__(self) -> str:
        arguments = [repr(self.mean), repr(self.std)]
        if self.step:
            arguments.append(f"step={self.step!r}")
        return _format_call("normal", arguments, self.mutable)


@dataclass(frozen=True, repr=False, eq=False)
class Choice(Distribution):
    """One of a list of options, as made by `choice` and `grid`."""

    options: tuple[Any, ...]
    grid: bool
    mutable: bool

    @property
    def size(self) -> float:
        return len(self.options)

    def sample(self, rng: Random) -> int:
        return rng.randrange(len(self.options))

    def nth(self, index: int) -> int:
        return index

    def __repr__(self) -> str:
        name = "grid" if self.grid else "choice"
        return _format_call(name, [repr(list(self.options))], self.mutable)


def _format_call(function: str, arguments: list[str], mutable: bool) -> str:
    """Write a distribution as the call that makes it. A run's record holds this text."""
    if not mutable:
        arguments = [*arguments, "mutable=False"]
    return f"{function}({', '.join(arguments)})"


def _checked_range(
    name: str, low: Any, high: Any, step: Any, *, log: bool, integer: bool, mutable: bool
) -> Range:
    """Make a `Range` from the arguments that the user gave the function called `name`."""
    require_number = require_int if integer else require_float
    low = require_number(f"{name}: low", low)
    high = require_number(f"{name}: high", high)
    if low > high and not integer and math.isclose(low, high, rel_tol=_ROUNDING_ERROR):
        low = high  # An end that is computed, such as 3 * 0.1, may miss the other by a hair.
    if low > high:
        raise ValueError(f"{name}({low!r}, {high!r}): low is above high; swap them")
    if high - low > sys.float_info.max:
        raise ValueError(
            f"{name}({low!r}, {high!r}): the width overflows a float; narrow the range"
        )
    if require_bool("log", log) and low <= 0:
        raise ValueError(f"{name}({low!r}, {high!r}): a log scale needs low above 0")
    if step is not None or integer:
        step = require_number(f"{name}: step", step)
        require_float(f"{name}: step", step, above=0)
    return Range(low, high, step, log, integer, require_bool("mutable", mutable))


def uniform(
    low: float, high: float, *, step: float | None = None, mutable: bool = True
) -> Distribution:
    """A float from `low` to `high`, with every value equally likely.

    With `step`, the value is one of `low`, `low + step`, and so on. With `mutable=False`,
    population based training never changes the value.

    >>> list(uniform(0, 0.3, step=0.1).positions())
    [0.0, 0.1, 0.2, 0.3]
    """
    return _checked_range("uniform", low, high, step, log=False, integer=False, mutable=mutable)


def loguniform(
    low: float, high: float, *, step: float | None = None, mutable: bool = True
) -> Distribution:
    """A float from `low` to `high`, with each power of ten equally likely.

    `step` and `mutable` mean the same as in `bw.uniform`.

    >>> import budwood as bw
    >>> bw.loguniform(1e-4, 1)
    loguniform(0.0001, 1.0)
    """
    return _checked_range("loguniform", low, high, step, log=True, integer=False, mutable=mutable)


def integer(
    low: int, high: int, *, step: int = 1, log: bool = False, mutable: bool = True
) -> Distribution:
    """An int from `low` to `high`, with both ends included.

    With `log=True`, the value is drawn on a log scale. `step` and `mutable` mean the same as in
    `bw.uniform`.

    >>> list(integer(16, 64, step=16).positions())
    [16, 32, 48, 64]
    """
    return _checked_range("integer", low, high, step, log=log, integer=True, mutable=mutable)


def normal(
    mean: float, std: float, *, step: float | None = None, mutable: bool = True
) -> Distribution:
    """A float from the normal distribution with this `mean` and the standard deviation `std`.

    With `step`, the value is a multiple of `step`. `mutable` means the same as in `bw.uniform`.

    >>> import budwood as bw
    >>> bw.normal(0, 1, step=0.5)
    normal(0.0, 1.0, step=0.5)
    """
    return Normal(
        require_float("normal: mean", mean),
        require_float("normal: std", std, above=0),
        None if step is None else require_float("normal: step", step, above=0),
        require_bool("mutable", mutable),
    )


def _checked_options(name: str, options: Any) -> tuple[Any, ...]:
    """Return the options that the user gave the function called `name`, as a tuple."""
    if isinstance(options, Set):
        raise TypeError(f"{name} needs a list: a set has no fixed order. Use sorted(...)")
    if isinstance(options, str | bytes | Mapping) or not isinstance(options, Iterable):
        raise TypeError(f"{name} needs a list of options, not {options!r}")
    # The slice keeps a huge or endless iterable from being read to its end.
    listed = tuple(islice(options, limits.CONFIG_VALUES + 1))
    if len(listed) > limits.CONFIG_VALUES:
        raise ValueError(
            f"{name} has more than {limits.CONFIG_VALUES:,} options, the most that a space may "
            "hold. For a range of whole numbers, use bw.integer(low, high)"
        )
    if not listed:
        raise ValueError(f"{name} needs at least one option")
    return listed


def choice(options: Iterable[Any], *, mutable: bool = True) -> Distribution:
    """One of `options`, which may be values of any kind.

    An option may itself hold distributions, which are drawn only when that option is chosen.
    `mutable` means the same as in `bw.uniform`.

    >>> choice([{"name": "adam"}, {"name": "sgd", "momentum": uniform(0, 1)}]).size
    2
    """
    return Choice(
        _checked_options("choice", options), grid=False, mutable=require_bool("mutable", mutable)
    )


def grid(options: Iterable[Any], *, mutable: bool = True) -> Distribution:
    """One of `options`, chosen so that every combination of the space's grids gets its turn.

    In all other ways, including `mutable`, a grid is like `bw.choice`.

    >>> import budwood as bw
    >>> bw.grid([0.1, 0.01])
    grid([0.1, 0.01])
    """
    return Choice(
        _checked_options("grid", options), grid=True, mutable=require_bool("mutable", mutable)
    )
