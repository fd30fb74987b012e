"""The kinds of value that a search can vary.

A searcher deals in *positions*: the number itself, or for a choice the index of the option.
"""

from __future__ import annotations

import math
import numbers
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


class Distribution:
    """The values that one parameter may take."""

    mutable: bool

    @property
    def size(self) -> float:
        """How many positions there are; `math.inf` for a continuum."""
        raise NotImplementedError

    def sample(self, rng: Random) -> Any:
        """A random position."""
        raise NotImplementedError

    def nth(self, index: int) -> Any:
        """One of a finite number of positions, counted from the lowest."""
        raise NotImplementedError

    def positions(self) -> Iterator[Any]:
        return map(self.nth, range(int(self.size)))


class Numeric(Distribution):
    """A distribution of numbers, which a uniform draw from [0, 1] maps onto."""

    def from_unit(self, unit: float) -> float:
        raise NotImplementedError

    def to_unit(self, value: float) -> float:
        raise NotImplementedError

    def locate(self, value: Any) -> float | None:
        """`value` as this distribution would give it, or None if it never would."""
        raise NotImplementedError

    def sample(self, rng: Random) -> float:
        return self.from_unit(rng.random())


def is_number(value: Any) -> bool:
    if type(value) is float:
        return math.isfinite(value)
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)


def steps_from(start: float, step: float, count: int) -> float:
    """In decimal, so that three steps of 0.1 give 0.3 and not 0.30000000000000004."""
    return float(Decimal(repr(start)) + count * Decimal(repr(step)))


@dataclass(frozen=True, repr=False)
class Range(Numeric):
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
        return math.floor((self.high - self.low) / self.step + 1e-9) + 1

    @cached_property
    def _ends(self) -> tuple[float, float]:
        """The stretch that [0, 1] covers. Half a step beyond each end gives those their share."""
        low, high = self.low, self.high
        if self.step is not None:
            low, high = low - self.step / 2, self.nth(int(self.size) - 1) + self.step / 2
        return (math.log(max(low, self.low / 2)), math.log(high)) if self.log else (low, high)

    def nth(self, index: int) -> float:
        if self.step is None:
            return self.low
        if self.integer:
            return self.low + index * self.step
        return min(steps_from(self.low, self.step, index), self.high)

    def from_unit(self, unit: float) -> float:
        low, high = self._ends
        value = low + unit * (high - low)
        if self.log:
            value = math.exp(value)
        if self.step is None:
            return min(max(value, self.low), self.high)
        return self.nth(min(max(round((value - self.low) / self.step), 0), int(self.size) - 1))

    def to_unit(self, value: float) -> float:
        low, high = self._ends
        if low == high:
            return 0.5
        return ((math.log(value) if self.log else value) - low) / (high - low)

    def locate(self, value: Any) -> float | None:
        if not is_number(value) or not self.low <= value <= self.high:
            return None
        if self.step is None:
            return float(value)
        if self.integer:
            return int(value) if (value - self.low) % self.step == 0 else None
        nearest = self.nth(round((value - self.low) / self.step))
        return nearest if abs(nearest - value) <= self.step * 1e-6 else None

    def __repr__(self) -> str:
        name = "integer" if self.integer else "loguniform" if self.log else "uniform"
        more = "" if self.step == (1 if self.integer else None) else f", step={self.step!r}"
        more += ", log=True" if self.integer and self.log else ""
        return f"{name}({self.low!r}, {self.high!r}{more}{_fixed(self)})"


@dataclass(frozen=True, repr=False)
class Normal(Numeric):
    mean: float
    std: float
    step: float | None
    mutable: bool

    @property
    def size(self) -> float:
        return math.inf

    @cached_property
    def _curve(self) -> NormalDist:
        from statistics import NormalDist

        return NormalDist(self.mean, self.std)

    def _quantised(self, value: float) -> float:
        return steps_from(0.0, self.step, round(value / self.step)) if self.step else value

    def from_unit(self, unit: float) -> float:
        return self._quantised(self._curve.inv_cdf(min(max(unit, 1e-9), 1 - 1e-9)))

    def to_unit(self, value: float) -> float:
        return self._curve.cdf(value)

    def locate(self, value: Any) -> float | None:
        if not is_number(value):
            return None
        nearest = self._quantised(float(value))
        return nearest if abs(nearest - value) <= (self.step or 0) * 1e-6 else None

    def __repr__(self) -> str:
        step = f", step={self.step!r}" if self.step else ""
        return f"normal({self.mean!r}, {self.std!r}{step}{_fixed(self)})"


@dataclass(frozen=True, repr=False, eq=False)
class Choice(Distribution):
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
        return f"{'grid' if self.grid else 'choice'}({list(self.options)!r}{_fixed(self)})"


def _fixed(distribution: Distribution) -> str:
    return "" if distribution.mutable else ", mutable=False"


def _range(
    name: str, low: Any, high: Any, step: Any, *, log: bool, integer: bool, mutable: bool
) -> Range:
    number = require_int if integer else require_float
    low, high = number(f"{name}: low", low), number(f"{name}: high", high)
    if low > high:
        raise ValueError(f"{name}({low!r}, {high!r}): low is above high; swap them")
    if require_bool("log", log) and low <= 0:
        raise ValueError(f"{name}({low!r}, {high!r}): a log scale needs low above 0")
    if step is not None or integer:
        step = number(f"{name}: step", step)
        require_float(f"{name}: step", step, above=0)
        if low < high and step > (high - low) * (1 + 1e-9):
            raise ValueError(f"{name}({low!r}, {high!r}): step={step!r} is wider than the range")
    return Range(low, high, step, log, integer, require_bool("mutable", mutable))


def uniform(
    low: float, high: float, *, step: float | None = None, mutable: bool = True
) -> Distribution:
    """A float from `low` to `high`; with `step`, one of low, low + step, ...

    >>> list(uniform(0, 0.3, step=0.1).positions())
    [0.0, 0.1, 0.2, 0.3]
    """
    return _range("uniform", low, high, step, log=False, integer=False, mutable=mutable)


def loguniform(
    low: float, high: float, *, step: float | None = None, mutable: bool = True
) -> Distribution:
    """A float from `low` to `high`, with each power of ten equally likely.

    >>> loguniform(1e-4, 1)
    loguniform(0.0001, 1.0)
    """
    return _range("loguniform", low, high, step, log=True, integer=False, mutable=mutable)


def integer(
    low: int, high: int, *, step: int = 1, log: bool = False, mutable: bool = True
) -> Distribution:
    """An int from `low` to `high`, both included.

    >>> list(integer(16, 64, step=16).positions())
    [16, 32, 48, 64]
    """
    return _range("integer", low, high, step, log=log, integer=True, mutable=mutable)


def normal(
    mean: float, std: float, *, step: float | None = None, mutable: bool = True
) -> Distribution:
    """A float from a normal distribution; with `step`, a multiple of it.

    >>> normal(0, 1, step=0.5)
    normal(0.0, 1.0, step=0.5)
    """
    return Normal(
        require_float("normal: mean", mean),
        require_float("normal: std", std, above=0),
        None if step is None else require_float("normal: step", step, above=0),
        require_bool("mutable", mutable),
    )


def _options(name: str, options: Any) -> tuple[Any, ...]:
    if isinstance(options, Set):
        raise TypeError(f"{name} needs a list: a set has no fixed order. Use sorted(...)")
    if isinstance(options, str | bytes | Mapping) or not isinstance(options, Iterable):
        raise TypeError(f"{name} needs a list of options, not {options!r}")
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
    """One of `options`, which may be anything. Options that hold distributions are branches.

    >>> choice([{"name": "adam"}, {"name": "sgd", "momentum": uniform(0, 1)}]).size
    2
    """
    return Choice(_options("choice", options), False, require_bool("mutable", mutable))


def grid(options: Iterable[Any], *, mutable: bool = True) -> Distribution:
    """Like `choice`, but every combination of the space's grids gets its turn.

    >>> grid([0.1, 0.01])
    grid([0.1, 0.01])
    """
    return Choice(_options("grid", options), True, require_bool("mutable", mutable))
