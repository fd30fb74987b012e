"""The distributions of `scipy.stats` as parameters. scipy is imported only to draw a value."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from importlib import import_module
from typing import Any, NamedTuple

from budwood.space import distributions
from budwood.space.distributions import Distribution, Numeric, is_finite_number
from budwood.space.wandb_distributions import Weighted

_TAIL = 1e-9
"""The quantiles at 0 and 1 may be infinite, so this share of each tail is left out."""


class _Functions(NamedTuple):
    """The two functions of a distribution that a search needs."""

    quantile: Callable[[float], Any]
    cdf: Callable[[float], Any]


@dataclass(frozen=True, repr=False)
class ScipyDistribution(Numeric):
    """A distribution of scipy's that Budwood has no equivalent of. It is searched by quantile."""

    name: str
    arguments: tuple[tuple[str, Any], ...]
    low: float
    high: float
    step: int | None
    """This is 1 for a distribution of whole numbers."""
    functions: _Functions | None = field(default=None, compare=False)
    """This is None if any process can make the distribution from its name and its arguments."""
    mutable = True

    @cached_property
    def _functions(self) -> _Functions:
        if self.functions is not None:
            return self.functions
        frozen = getattr(import_module("scipy.stats"), self.name)(**dict(self.arguments))
        return _Functions(frozen.ppf, frozen.cdf)

    @property
    def has_ends(self) -> bool:
        return math.isfinite(self.high - self.low)

    @property
    def size(self) -> float:
        return int(self.high - self.low) + 1 if self.step and self.has_ends else math.inf

    def nth(self, index: int) -> int:
        return int(self.low) + index

    def from_unit(self, unit: float) -> float:
        value = float(self._functions.quantile(min(max(unit, _TAIL), 1 - _TAIL)))
        if math.isnan(value):
            raise ValueError(f"scipy cannot compute the quantile {unit} of {self!r}")
        value = min(max(value, self.low, -sys.float_info.max), self.high, sys.float_info.max)
        return round(value) if self.step else value

    def to_unit(self, value: float) -> float:
        """The place of a whole number is the middle of the stretch of [0, 1] that gives it."""
        cdf = self._functions.cdf
        return float((cdf(value - 1) + cdf(value)) / 2 if self.step else cdf(value))

    def locate(self, value: Any) -> float | None:
        if not is_finite_number(value) or not self.low <= value <= self.high:
            return None
        if not self.step:
            return float(value)
        return int(value) if value % 1 == 0 else None

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self.arguments)
        return f"scipy.stats.{self.name}({arguments})"


def from_scipy(value: Any, name: str) -> Distribution:
    """Return the distribution for an object that `is_from_scipy`, as the parameter `name`."""
    stats = import_module("scipy.stats")
    families = (stats.rv_continuous, stats.rv_discrete)
    if isinstance(value, families):
        if value.numargs or _is_named(value):
            raise TypeError(
                f"{name} is the whole family scipy.stats.{value.name}: call it to get one "
                f"distribution, as in {value.name}({value.shapes or 'loc, scale'})"
            )
        value = value()  # A histogram, or a list of values with their chances, is complete.
    if isinstance(getattr(value, "dist", None), families):
        return _from_frozen(value, name)
    if hasattr(value, "icdf") and hasattr(value, "support"):
        return _from_random_variable(value, name)
    raise TypeError(
        f"{name} is scipy's {type(value).__name__}, which is not a distribution of one number: "
        "give each number a distribution of its own, or pass the object through args="
    )


def _is_named(family: Any) -> bool:
    """Return whether `scipy.stats` has this family under its name."""
    return type(getattr(import_module("scipy.stats"), family.name, None)) is type(family)


def _from_frozen(frozen: Any, name: str) -> Distribution:
    low, high = _support(frozen, name)
    family = frozen.dist
    arguments = _arguments_of(frozen)
    location = arguments.get("loc", 0)
    if hasattr(family, "xk"):
        values = (family.xk + location)[family.pk > 0].tolist()
        weights = family.pk[family.pk > 0].tolist()
        return Weighted(tuple(values), grid=False, mutable=True, weights=tuple(weights))

    step = 1 if hasattr(family, "pmf") else None
    if step and location % 1:
        raise ValueError(f"{name} gives whole numbers, so its loc must be one, not {location!r}")
    if not _is_named(family):
        return _unnamed(type(family).__name__, _Functions(frozen.ppf, frozen.cdf), low, high, step)
    if family.name == "uniform":
        return distributions.uniform(low, high)
    if family.name in ("loguniform", "reciprocal") and location == 0:
        return distributions.loguniform(low, high)
    if family.name == "randint":
        # A float would round a large bound. scipy leaves the upper bound out.
        first = int(arguments["low"]) + int(location)
        return distributions.integer(first, int(arguments["high"]) + int(location) - 1)
    if family.name == "norm":
        return distributions.normal(location, arguments.get("scale", 1))
    return ScipyDistribution(family.name, tuple(arguments.items()), low, high, step)


def _arguments_of(frozen: Any) -> dict[str, Any]:
    """Return the arguments as plain numbers, by name, however the user has written them."""
    import numpy as np

    names = [*(frozen.dist.shapes or "").replace(",", " ").split(), "loc", "scale"]
    given = dict(zip(names, frozen.args, strict=False)) | frozen.kwds
    return {name: np.asarray(given[name]).tolist() for name in names if name in given}


def _from_random_variable(variable: Any, name: str) -> Distribution:
    """Take one of the newer objects, such as `scipy.stats.Normal(mu=0, sigma=1)`."""
    low, high = _support(variable, name)
    stats = import_module("scipy.stats")
    if isinstance(variable, stats.Uniform):
        return distributions.uniform(low, high)
    if isinstance(variable, stats.Normal):
        return distributions.normal(float(variable.mean()), float(variable.standard_deviation()))
    is_discrete = any(base.__name__ == "DiscreteDistribution" for base in type(variable).__mro__)
    functions = _Functions(variable.icdf, variable.cdf)
    return _unnamed(type(variable).__name__, functions, low, high, 1 if is_discrete else None)


def _unnamed(
    kind: str, functions: _Functions, low: float, high: float, step: int | None
) -> Distribution:
    """The quartiles stand in for the arguments, so that a continued run notices a change."""
    quartiles = [float(f"{functions.quantile(share):.6g}") for share in (0.25, 0.5, 0.75)]
    return ScipyDistribution(kind, (("quartiles", quartiles),), low, high, step, functions)


def _support(distribution: Any, name: str) -> tuple[float, float]:
    low, high = distribution.support()
    if getattr(low, "ndim", 0):
        raise TypeError(
            f"{name} is a scipy distribution of several numbers, as its arguments are arrays: "
            "write a list with one distribution for each number"
        )
    if math.isnan(low) or math.isnan(high):
        raise ValueError(
            f"{name} is a scipy distribution whose arguments are not valid, so it has no values. "
            "Mind that uniform takes (low, width), and that randint leaves its upper bound out"
        )
    return float(low), float(high)
