"""Distributions that W&B's sweep files have beyond Budwood's own."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from random import Random
from typing import Any

from budwood.space.distributions import Choice, Normal, Numeric, Range, is_number, steps_from


@dataclass(frozen=True, repr=False, eq=False)
class Weighted(Choice):
    weights: tuple[float, ...]

    def sample(self, rng: Random) -> int:
        return rng.choices(range(len(self.options)), self.weights)[0]


@dataclass(frozen=True)
class LogNormal(Numeric):
    exponent: Normal
    mutable = True

    @property
    def size(self) -> float:
        return math.inf

    def from_unit(self, unit: float) -> float:
        return math.exp(min(max(self.exponent.from_unit(unit), -700), 700))

    def to_unit(self, value: float) -> float:
        return self.exponent.to_unit(math.log(value)) if value > 0 else 0

    def locate(self, value: Any) -> float | None:
        return float(value) if is_number(value) and value > 0 else None


@dataclass(frozen=True)
class Beta(Numeric):
    a: float
    b: float
    mutable = True

    @property
    def size(self) -> float:
        return math.inf

    @cached_property
    def _table(self) -> Any:
        """Log odds, and the share below each. On that scale the density is finite and smooth."""
        import numpy as np

        a, b = self.a, self.b
        spread = math.sqrt(1 / a + 1 / a**2 + 1 / b + 1 / b**2)
        odds = np.clip(math.log(a / b) + spread * np.linspace(-12, 12, 4001), -700, 700)
        density = -a * np.logaddexp(0, -odds) - b * np.logaddexp(0, odds)
        mass = np.exp(density - density.max())
        return odds, (mass.cumsum() - mass / 2) / mass.sum()

    def from_unit(self, unit: float) -> float:
        import numpy as np

        odds, shares = self._table
        return 1 / (1 + math.exp(-np.interp(unit, shares, odds)))

    def to_unit(self, value: float) -> float:
        import numpy as np

        if not 0 < value < 1:
            return float(value > 0)
        return float(np.interp(math.log(value / (1 - value)), *self._table))

    def locate(self, value: Any) -> float | None:
        return float(value) if is_number(value) and 0 <= value <= 1 else None


@dataclass(frozen=True)
class Rounded(Numeric):
    """To a multiple of `step`, and of the same type."""

    inner: Numeric
    step: float
    mutable = True

    @cached_property
    def _ends(self) -> tuple[float, float]:
        if isinstance(self.inner, Range):
            return self.inner.low, self.inner.high
        low = -math.inf if isinstance(self.inner, Normal) else 0
        return low, 1 if isinstance(self.inner, Beta) else math.inf

    @cached_property
    def _counts(self) -> list[float]:
        """The least and the most steps."""
        return [round(end / self.step) if math.isfinite(end) else end for end in self._ends]

    @property
    def size(self) -> float:
        return self._counts[1] - self._counts[0] + 1

    def _multiple(self, count: int) -> float:
        return count * self.step if type(self.step) is int else steps_from(0.0, self.step, count)

    def nth(self, index: int) -> float:
        return self._multiple(int(self._counts[0]) + index)

    def from_unit(self, unit: float) -> float:
        return self._multiple(round(self.inner.from_unit(unit) / self.step))

    def to_unit(self, value: float) -> float:
        low, high = self._ends
        edges = (min(max(value + side * self.step / 2, low), high) for side in (-1, 1))
        return sum(map(self.inner.to_unit, edges)) / 2

    def locate(self, value: Any) -> float | None:
        if not is_number(value):
            return None
        count = round(value / self.step)
        is_near = abs(self._multiple(count) - value) <= self.step * 1e-6
        is_within = self._counts[0] <= count <= self._counts[1]
        return self._multiple(count) if is_near and is_within else None
