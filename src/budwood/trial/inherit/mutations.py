"""Noticing when a donor's state undoes a mutation.

A mutation is a value in which this trial's configuration differs from the donor's configuration.
"""

from __future__ import annotations

import math
import numbers
import os
import re
from collections.abc import Callable, Mapping
from itertools import islice
from typing import Any, NamedTuple

from budwood.trial.inherit.optimizer_settings import holds_settings
from budwood.trial.state.kinds import is_instance, is_lazy
from budwood.trial.state.walk import search
from budwood.wording import abridged

_SHAPE_ERROR = re.compile(r"shape|size mismatch|(Missing|Unexpected) key|does not fit", re.I)
_INITIAL_RATE = re.compile("initial_lr|base_lrs")
_MOST_VALUES = 2000
_MOST_NAMES_SHOWN = 8
_SMALLEST_TIMESTAMP = 1e9


def scalars(
    roots: Mapping[Any, Any], stop_at: Callable[[Any], bool] | None = None
) -> dict[str, Any]:
    """Returns the numbers and strings under `roots`, and the shapes of arrays, by dotted name."""
    found: dict[str, Any] = {}
    for node in search({str(key): value for key, value in roots.items()}, stop_at):
        if (summary := _scalar_or_shape(node.value)) is not None:
            found[node.name] = summary
    return found


def _scalar_or_shape(value: Any) -> str | float | list[int] | None:
    if isinstance(value, str | int | float):
        return value
    if is_lazy(value) or (is_instance(value, "torch", "Tensor") and value.is_nested):
        return None  # These tensors raise an error when they are asked for their shape.
    shape = getattr(value, "shape", None) if hasattr(type(value), "shape") else None
    if isinstance(value, numbers.Real):
        return float(value)
    if shape == () and "float" in str(value.dtype):
        return float(value.item())
    if isinstance(shape, tuple):
        return list(shape)
    if isinstance(value, list) and value and hasattr(value[0], "shape"):
        return [len(value)]  # The length of a list of arrays, such as layers, counts as its shape.
    return None


def as_built(roots: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the `scalars` of a trial's objects, less what `OptimizerSettings` looks after."""
    found = scalars(roots, stop_at=holds_settings)
    return dict(islice(found.items(), _MOST_VALUES))


class _Change(NamedTuple):
    """One value of the configuration, in the donor and in this trial."""

    old: Any
    new: Any

    @property
    def is_distinctive(self) -> bool:
        """A whole number could be in the state by chance."""
        return isinstance(self.old, float) and self.old % 1 != 0


class Mutations:
    """The differences between a donor's configuration and this trial's. False if there are none."""

    def __init__(self, donors_config: dict[str, Any], config: dict[str, Any]) -> None:
        """Both arguments are the `scalars` of a configuration."""
        self._changes = {
            name: _Change(donors_config[name], value)
            for name, value in config.items()
            if name in donors_config and donors_config[name] != value
        }
        names_in_only_one = donors_config.keys() ^ config.keys()
        self._names = sorted({*self._changes, *names_in_only_one})

    def __bool__(self) -> bool:
        return bool(self._names)

    def overwritten(
        self, built_by_donor: dict[str, Any], built: dict[str, Any], restored: dict[str, Any]
    ) -> str | None:
        """Returns a warning if the restore overwrote a value that this trial built differently.

        Each argument is a result of `as_built`. If the value is a shape, this raises instead.
        """
        for name, built_value in built.items():
            donors_value = built_by_donor.get(name, built_value)
            restored_value = restored.get(name, built_value)
            # The reprs are compared so that NaN equals NaN.
            if repr(built_value) in (repr(donors_value), repr(restored_value)):
                continue
            # A value that the donor's training has changed may be a mere starting value.
            is_constant = restored_value == donors_value
            if is_constant and isinstance(built_value, list):
                raise ValueError(
                    f"{name} has the shape {tuple(built_value)}, but was {tuple(restored_value)}"
                )
            is_a_setting = is_constant and not is_timestamp_or_path(built_value)
            if is_a_setting or self._is_named_like_a_mutation(name):
                return (
                    f"restoring the donor's state has overwritten {name}, which the new "
                    "configuration sets differently, so that change has no effect. Keep it out of "
                    "what is given to bw.steps, or set it inside the loop"
                )
        return None

    def _is_named_like_a_mutation(self, name: str) -> bool:
        return any(_last_word(mutated) == _last_word(name) for mutated in self._changes)

    def brought_back(self, saved: Mapping[str, Any], config: Mapping[str, Any]) -> str | None:
        """Returns a warning if state that was saved by hand holds a donor's value, not the new."""

        def is_copy_of_config(value: Any) -> bool:
            return isinstance(value, dict) and value.keys() == config.keys()

        saved_floats = {
            value
            for name, value in scalars(saved, stop_at=is_copy_of_config).items()
            if isinstance(value, float) and not _INITIAL_RATE.search(name)
        }
        for name, change in self._changes.items():
            is_in_the_state = change.is_distinctive and change.old in saved_floats
            if is_in_the_state and change.new not in saved_floats:
                return (
                    f"its state still holds the donor's {name}, so changing that has no effect. "
                    "Set it again after the restore, or let bw.steps do the restoring"
                )
        return None

    @property
    def words(self) -> set[str]:
        """The names by which a function reads the mutated values from its configuration."""
        return {_last_word(name) for name in self._changes}

    def is_a_new_value(self, value: Any) -> bool:
        return isinstance(value, float) and any(
            value == each.new for each in self._changes.values()
        )

    def renewed(self, value: Any) -> Any:
        """Returns the new value of a setting if `value` is the donor's, and otherwise `value`."""
        for change in self._changes.values():
            if change.is_distinctive and isinstance(value, float) and value == change.old:
                return change.new
        return value

    def cure(self, error: BaseException) -> str | None:
        """Returns advice if the error suggests that a mutation has changed a tensor's shape."""
        if not self._names or not _SHAPE_ERROR.search(str(error)):
            return None
        names = abridged(self._names, _MOST_NAMES_SHOWN)
        return (
            f"the state that it inherits does not fit its new {names}. Give "
            "mutable=False to the values that decide a tensor's shape"
        )


NO_MUTATIONS = Mutations({}, {})


def carried_over(reached: Any, donors_start: Any, start: Any) -> Any:
    """Returns this trial's value of a number that the donor's loop has moved to `reached`.

    A count keeps its distance from its start, and any other number keeps its ratio to its start.
    The result is None if the values are no numbers, or if there is no such ratio.

    >>> carried_over(0.25, 1.0, 2.0), carried_over(3, 5, 9)
    (0.5, 7)
    """
    if not all(isinstance(value, numbers.Real) for value in (reached, donors_start, start)):
        return None
    if all(isinstance(value, numbers.Integral) for value in (reached, donors_start, start)):
        return reached - donors_start + start
    if donors_start == 0 or not math.isfinite(donors_start):
        return None
    return reached * (start / donors_start)


def _last_word(dotted_name: str) -> str:
    return dotted_name.rpartition(".")[2]


def is_timestamp_or_path(value: Any) -> bool:
    """Such values differ between any two trials, whatever their configurations are."""
    if isinstance(value, int | float):
        return value > _SMALLEST_TIMESTAMP
    return "/" in str(value) or os.sep in str(value)
