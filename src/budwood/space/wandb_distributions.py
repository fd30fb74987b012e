"""The distributions that W&B's sweep files have beyond Budwood's own."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from random import Random
from typing import Any, NamedTuple

from budwood.space.distributions import (
    STEP_TOLERANCE,
    Choice,
    Normal,
    Numeric,
    Range,
    add_steps,
    is_finite_number,
)

_MAX_EXPONENT = 700
"""`math.exp` overflows a little above this."""


@dataclass(frozen=True, repr=False, eq=False)
class Weighted(Choice):
    """A choice whose options are drawn with the given weights."""

    weights: tuple[float, ...]

    def sample(self, rng: Random) -> int:
        return rng.choices(range(len(self.options)), self.weights)[0]


@dataclass(frozen=True)
class LogNormal(Numeric):
    """The distribution of exp(x), where x is drawn from `exponent`."""

    exponent: Normal
    mutable = True

    @property
    def size(self) -> float:
        return math.inf

    def from_unit(self, unit: float) -> float:
        exponent = self.exponent.from_unit(unit)
        return math.exp(min(max(exponent, -_MAX_EXPONENT), _MAX_EXPONENT))

    def to_unit(self, value: float) -> float:
        return self.exponent.to_unit(math.log(value)) if value > 0 else 0

    def locate(self, value: Any) -> float | None:
        return float(value) if is_finite_number(value) and value > 0 else None


class _CdfTable(NamedTuple):
    """A distribution function, as two arrays between whose entries one may interpolate."""

    log_odds: Any
    probabilities: Any


@dataclass(frozen=True)
class Beta(Numeric):
    """The beta distribution on [0, 1], with the shape parameters `a` and `b`.

    Its distribution function is tabulated, since the standard library and numpy have none. numpy is
    slow to import, so it is imported on first use.
    """

    a: float
    b: float
    mutable = True

    @property
    def size(self) -> float:
        return math.inf

    @cached_property
    def _cdf(self) -> _CdfTable:
        """The table is over the log odds, log(x / (1 - x)), whose density is finite and smooth."""
        import numpy as np

        # The table reaches 12 standard deviations to each side of the mode.
        mode = math.log(self.a / self.b)
        std = math.sqrt(1 / self.a + 1 / self.a**2 + 1 / self.b + 1 / self.b**2)
        log_odds = np.clip(mode + std * np.linspace(-12, 12, 4001), -_MAX_EXPONENT, _MAX_EXPONENT)
        # Over the log odds, the density is proportional to x^a (1 - x)^b.
        log_density = -self.a * np.logaddexp(0, -log_odds) - self.b * np.logaddexp(0, log_odds)
        mass = np.exp(log_density - log_density.max())
        return _CdfTable(log_odds, (mass.cumsum() - mass / 2) / mass.sum())

    def from_unit(self, unit: float) -> float:
        import numpy as np

        log_odds = np.interp(unit, self._cdf.probabilities, self._cdf.log_odds)
        return 1 / (1 + math.exp(-log_odds))

    def to_unit(self, value: float) -> float:
        import numpy as np

        if not 0 < value < 1:
            return 1.0 if value > 0 else 0.0
        log_odds = math.log(value / (1 - value))
        return float(np.interp(log_odds, self._cdf.log_odds, self._cdf.probabilities))

    def locate(self, value: Any) -> float | None:
        return float(value) if is_finite_number(value) and 0 <= value <= 1 else None


class _Interval(NamedTuple):
    """A range of real numbers."""

    low: float
    high: float


@dataclass(frozen=True)
class Rounded(Numeric):
    """The values of `inner`, rounded to multiples of `step`. They are ints if `step` is an int."""

    inner: Numeric
    step: float
    mutable = True

    @cached_property
    def _support(self) -> _Interval:
        """The interval in which the values of `inner` lie."""
        if isinstance(self.inner, Range):
            return _Interval(self.inner.low, self.inner.high)
        if isinstance(self.inner, Normal):
            return _Interval(-math.inf, math.inf)
        if isinstance(self.inner, Beta):
            return _Interval(0, 1)
        return _Interval(0, math.inf)

    @cached_property
    def _multipliers(self) -> _Interval:
        """The least and the greatest whole number by which `step` is multiplied."""
        ends = (round(end / self.step) if math.isfinite(end) else end for end in self._support)
        return _Interval(*ends)

    @property
    def size(self) -> float:
        return self._multipliers.high - self._multipliers.low + 1

    def _multiple(self, multiplier: int) -> float:
        if type(self.step) is int:
            return multiplier * self.step
        return add_steps(0.0, self.step, multiplier)

    def nth(self, index: int) -> float:
        return self._multiple(int(self._multipliers.low) + index)

    def from_unit(self, unit: float) -> float:
        return self._multiple(round(self.inner.from_unit(unit) / self.step))

    def to_unit(self, value: float) -> float:
        """Return the middle of the stretch of [0, 1] that is rounded to `value`."""
        low, high = self._support
        lower_edge = min(max(value - self.step / 2, low), high)
        upper_edge = min(max(value + self.step / 2, low), high)
        return (self.inner.to_unit(lower_edge) + self.inner.to_unit(upper_edge)) / 2

    def locate(self, value: Any) -> float | None:
        if not is_finite_number(value):
            return None
        multiplier = round(value / self.step)
        nearest = self._multiple(multiplier)
        is_on_a_step = abs(nearest - value) <= self.step * STEP_TOLERANCE
        is_within = self._multipliers.low <= multiplier <= self._multipliers.high
        return nearest if is_on_a_step and is_within else None
