"""Turning scikit-learn's `param_distributions` into a space."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping, Set
from typing import Any

import numpy as np
from scipy import stats

from budwood.space.distributions import Distribution, Numeric, choice, integer, is_finite_number
from budwood.space.scipy_distributions import from_scipy
from budwood.space.structures import is_from_scipy
from budwood.space.values import is_plain_number

_BRANCH = "params"
"""The name of the choice between several dicts of parameters."""
_MOST_NUMBERS_IN_A_CHOICE = 12
"""The searcher gives each option of a choice a trial. A longer list of numbers is a scale."""
_NUMBER_DRAWS = 1024
_OTHER_DRAWS = 128
"""An object that only has `rvs` is asked for so many numbers, or so many other values."""


class ListedNumbers(Numeric):
    """One number of a list. Neighbours in size are taken to give similar scores."""

    mutable = True

    def __init__(self, numbers: Iterable[float]) -> None:
        self._numbers = sorted(numbers)
        """A number that is listed twice is drawn twice as often."""
        self._distinct = list(dict.fromkeys(self._numbers))

    @property
    def size(self) -> float:
        return len(self._distinct)

    def nth(self, index: int) -> float:
        return self._distinct[index]

    def from_unit(self, unit: float) -> float:
        index = int(unit * len(self._numbers))
        return self._numbers[min(max(index, 0), len(self._numbers) - 1)]

    def to_unit(self, value: float) -> float:
        below = bisect_left(self._numbers, value)
        not_above = bisect_right(self._numbers, value)
        return (below + not_above) / (2 * len(self._numbers))

    def locate(self, value: Any) -> float | None:
        if not is_finite_number(value):
            return None
        index = min(bisect_left(self._distinct, value), len(self._distinct) - 1)
        return self._distinct[index] if self._distinct[index] == value else None

    def __repr__(self) -> str:
        return f"one of {len(self._distinct)} numbers from {self.nth(0)!r} to {self.nth(-1)!r}"


class SearchSpace:
    """The space for `param_distributions`, and the way back from its configurations.

    Attributes:
        tree: The space, as `bw.Tuner` takes it.
    """

    def __init__(self, param_distributions: Any, seed: int) -> None:
        rng = np.random.RandomState(seed)
        listed = param_distributions
        if isinstance(param_distributions, Mapping):
            listed = [param_distributions]
        if not listed:
            raise ValueError("param_distributions is an empty list: give at least one dict")
        branches = [_convert_dict(each, rng) for each in listed]
        # A space needs a distribution, so an empty dict becomes the one option of a choice.
        self._has_branches = len(branches) > 1 or not branches[0]
        self.tree = {_BRANCH: choice(branches)} if self._has_branches else branches[0]

    def params_of(self, config: dict[str, Any]) -> dict[str, Any]:
        """Return a trial's configuration as the arguments of `set_params`."""
        return dict(config[_BRANCH] if self._has_branches else config)


def _convert_dict(distributions: Any, rng: np.random.RandomState) -> dict[str, Any]:
    if not isinstance(distributions, Mapping):
        raise TypeError(
            f"param_distributions must be a dict or a list of dicts, but holds {distributions!r}"
        )
    return {name: _convert(name, distributions[name], rng) for name in sorted(distributions)}


def _convert(name: str, values: Any, rng: np.random.RandomState) -> Any:
    if isinstance(values, Distribution):
        return values
    if is_from_scipy(values) and _draws_single_numbers(values):
        # scikit-learn also takes a family that needs no arguments, such as `expon`, uncalled.
        return from_scipy(values() if _is_family(values) else values, name)
    if hasattr(values, "rvs"):
        is_number = is_finite_number(values.rvs(random_state=rng))
        count = _NUMBER_DRAWS if is_number else _OTHER_DRAWS
        return _one_of([values.rvs(random_state=rng) for _ in range(count)])

    if isinstance(values, str | bytes | Set | Mapping) or not isinstance(values, Iterable):
        raise TypeError(
            f"param_distributions has {values!r} for {name!r}, but needs a list or a distribution. "
            "Put a single value in a list"
        )
    if isinstance(values, range) and len(values) > _MOST_NUMBERS_IN_A_CHOICE:
        low, high = sorted((values[0], values[-1]))
        return integer(low, high, step=abs(values.step))
    options = list(values)
    if not options:
        raise ValueError(f"param_distributions has no values for {name!r}: list at least one")
    return _one_of(options)


def _draws_single_numbers(distribution: Any) -> bool:
    if isinstance(distribution, stats.rv_continuous | stats.rv_discrete):
        return True
    return hasattr(distribution, "support") and np.ndim(distribution.support()[0]) == 0


def _is_family(distribution: Any) -> bool:
    return isinstance(distribution, stats.rv_continuous) and not distribution.numargs


def _one_of(values: list[Any]) -> Distribution:
    options = [value.item() if is_plain_number(value) else value for value in values]
    # To many estimators, 1 is a count and 1.0 is a share, so mixed types do not lie on one scale.
    is_scale = set(map(type, options)) in ({int}, {float}) and all(map(is_finite_number, options))
    if is_scale and len(options) > _MOST_NUMBERS_IN_A_CHOICE:
        return ListedNumbers(options)
    return choice(options)
