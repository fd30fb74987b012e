"""Turning the `parameters` of a sweep file into a space."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from budwood.cli.files.entry import Entry
from budwood.space.distributions import (
    Distribution,
    Normal,
    choice,
    integer,
    loguniform,
    normal,
    uniform,
)
from budwood.space.wandb_distributions import Beta, LogNormal, Rounded, Weighted
from budwood.validate import require_float

_LARGEST_EXPONENT = 700
"""A float holds e to this power, but not much more."""
_LARGEST_EXACT_FLOAT = 2**53
_PROBABILITY_TOLERANCE = 0.011
"""How far probabilities may be from adding up to 1. Three times 0.33 is near enough."""


def _int_uniform(low: Any, high: Any) -> Distribution:
    """Takes 1.0 for 1. A bound with a fraction is passed on, so that `integer` refuses it."""
    if low % 1 == 0:
        low = int(low)
    if high % 1 == 0:
        high = int(high)
    return integer(low, high)


def _log_uniform(low: float, high: float) -> Distribution:
    return loguniform(math.exp(low), math.exp(high))


def _inv_log_uniform(low: float, high: float) -> Distribution:
    return loguniform(math.exp(-high), math.exp(-low))


def _log_normal(mu: float, sigma: float) -> Distribution:
    sigma = require_float("sigma", sigma, above=0)
    return LogNormal(Normal(mean=mu, std=sigma, step=None, mutable=True))


def _beta(a: float, b: float) -> Distribution:
    return Beta(require_float("a", a, above=0), require_float("b", b, above=0))


class _NumericKind(NamedTuple):
    """One of W&B's distributions of numbers."""

    make: Callable[..., Any]
    defaults: Mapping[str, float | None]
    """The keys that give the arguments of `make`, in order. A key with None is required."""


_BOUNDS = {"min": None, "max": None}
_MU_AND_SIGMA = {"mu": 0, "sigma": 1}
_NUMERIC_KINDS = {
    "int_uniform": _NumericKind(_int_uniform, _BOUNDS),
    "uniform": _NumericKind(uniform, _BOUNDS),
    "log_uniform_values": _NumericKind(loguniform, _BOUNDS),
    "inv_log_uniform_values": _NumericKind(loguniform, _BOUNDS),
    "log_uniform": _NumericKind(_log_uniform, _BOUNDS),
    "inv_log_uniform": _NumericKind(_inv_log_uniform, _BOUNDS),
    "normal": _NumericKind(normal, _MU_AND_SIGMA),
    "log_normal": _NumericKind(_log_normal, _MU_AND_SIGMA),
    "beta": _NumericKind(_beta, {"a": 1, "b": 1}),
}
_ROUNDED_KINDS = [f"q_{kind}" for kind in _NUMERIC_KINDS if not kind.startswith(("int", "inv"))]
_CATEGORICAL_KINDS = ("categorical", "categorical_w_probabilities")
_KINDS = ("constant", *_CATEGORICAL_KINDS, *_NUMERIC_KINDS, *_ROUNDED_KINDS)
_KEYS = (
    "distribution",
    "value",
    "values",
    "probabilities",
    "parameters",
    *_BOUNDS,
    *_MU_AND_SIGMA,
    "q",
    "a",
    "b",
)


def to_group(parameters: Entry, is_grid: bool) -> dict[str, Any]:
    """Returns the space, or the nested group, that a mapping of parameters describes."""
    return {
        name: _ParameterReader(entry, is_grid).read()
        for name, entry in parameters.as_dict().items()
    }


def _with_whole_numbers(entry: Entry) -> Entry:
    """Returns the entry with an int for each number such as 3e6, as W&B's agent gives it.

    W&B also turns 1.0 into 1. That stays a float here, because a program may tell the two apart:
    to scikit-learn, `max_features=1.0` is all features.
    """
    value = entry.value
    if isinstance(value, dict):
        value = {key: _with_whole_numbers(item) for key, item in value.items()}
    elif isinstance(value, list):
        value = [_with_whole_numbers(item) for item in value]
    elif isinstance(value, float) and value.is_integer():
        has_exponent = "e" in (entry.written or "").lower()
        if has_exponent and 1 < abs(value) <= _LARGEST_EXACT_FLOAT:
            value = int(value)
    return replace(entry, value=value)


class _ParameterReader:
    """Reads the keys of one parameter, and refuses any key that its distribution does not use."""

    def __init__(self, entry: Entry, is_grid: bool) -> None:
        if not isinstance(entry.value, dict):
            key = "values" if isinstance(entry.value, list) else "value"
            entry.refuse(f"in a sweep file, write {{{key}: {entry.to_plain()}}}")
        self._entry = entry
        self._is_grid = is_grid
        self._unused = entry.as_fields(_KEYS)

    def read(self) -> Any:
        """Returns the parameter's distribution, its constant value, or its group."""
        if "parameters" in self._unused:
            kind = "a group"
            parameter = to_group(self._unused.pop("parameters"), self._is_grid)
        else:
            kind = self._take_kind()
            with self._entry.locating_errors():
                parameter = self._make(kind)
        if self._unused:
            key = next(iter(self._unused))
            self._unused[key].refuse(f"{key} has no meaning for {kind}")
        if self._is_grid and isinstance(parameter, Distribution) and parameter.size == math.inf:
            self._entry.refuse(f"method: grid cannot list every value of {kind}; give values")
        return parameter

    def _take_kind(self) -> str:
        """Returns the distribution that the parameter names, or else the one its keys imply."""
        if "distribution" in self._unused:
            return self._unused.pop("distribution").as_keyword("distribution", _KINDS)
        if "value" in self._unused:
            return "constant"
        if "values" in self._unused:
            return "categorical"
        if not all(key in self._unused for key in _BOUNDS):
            self._entry.refuse("a parameter needs value, values, min and max, or a distribution")
        has_int_bounds = all(type(self._unused[key].as_number()) is int for key in _BOUNDS)
        return "int_uniform" if has_int_bounds else "uniform"

    def _take(self, key: str, kind: str) -> Entry:
        if key not in self._unused:
            self._entry.refuse(f"{kind} needs {key}")
        return self._unused.pop(key)

    def _take_number(self, key: str, kind: str, default: float | None) -> Any:
        if key not in self._unused and default is not None:
            return default
        return self._take(key, kind).as_number()

    def _make(self, kind: str) -> Any:
        if kind == "constant":
            return _with_whole_numbers(self._take("value", kind)).to_plain()
        if kind in _CATEGORICAL_KINDS:
            values = _with_whole_numbers(self._take("values", kind))
            return _categorical(values, self._unused.pop("probabilities", None))
        return self._make_numeric(kind)

    def _make_numeric(self, kind: str) -> Any:
        make, defaults = _NUMERIC_KINDS[kind.removeprefix("q_")]
        numbers = [self._take_number(key, kind, default) for key, default in defaults.items()]
        if defaults is _BOUNDS:
            self._check_bounds(kind, *numbers)
        if kind not in _ROUNDED_KINDS:
            return make(*numbers)
        # The values get the type of q, so q is passed on as it was typed.
        q = _with_whole_numbers(self._unused.pop("q")).as_number() if "q" in self._unused else 1
        require_float("q", q, above=0)
        rounded = Rounded(make(*numbers), q)
        if self._is_grid and kind == "q_uniform":
            return _grid_from_min(rounded, *numbers)
        return rounded

    def _check_bounds(self, kind: str, low: float, high: float) -> None:
        if low > high:
            self._entry.refuse(f"min ({low}) is above max ({high})")
        if kind.endswith("log_uniform") and max(abs(low), abs(high)) > _LARGEST_EXPONENT:
            self._entry.refuse(f"the bounds of {kind} are exponents. Did you mean {kind}_values?")


def _grid_from_min(rounded: Rounded, low: float, high: float) -> Distribution:
    """Returns min, min + q, ... up to max. W&B's grid counts from min, and does not round."""
    if rounded.nth(0) == low and rounded.nth(int(rounded.size) - 1) == high:
        return rounded  # These are the same values, and run folders know the space in this form.
    step = rounded.step
    if high - low < step:
        high = low
    if type(step) is int and low % 1 == 0:
        return integer(int(low), math.floor(high), step=step)
    return uniform(low, high, step=step)


def _categorical(values: Entry, probabilities: Entry | None) -> Distribution:
    if not isinstance(values.value, list):
        values.refuse(f"values must be a list, as in [{values.to_plain()}]")
    options = values.to_plain()
    if probabilities is None:
        return choice(options)

    weights = [weight.as_number() for weight in probabilities.as_list()]
    adds_up = abs(sum(weights) - 1) <= _PROBABILITY_TOLERANCE
    if len(weights) != len(options) or not adds_up or min(weights) < 0:
        probabilities.refuse("probabilities needs one for each value, and they must add up to 1")
    # Only random draws heed the weights, so an option that must never be tried is left out.
    possible = [index for index, weight in enumerate(weights) if weight > 0]
    return Weighted(
        options=tuple(options[index] for index in possible),
        weights=tuple(weights[index] for index in possible),
        grid=False,
        mutable=True,
    )
