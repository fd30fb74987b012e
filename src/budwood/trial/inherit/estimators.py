"""Changing the parameters of a fitted scikit-learn estimator, so that its next fit obeys them."""

from __future__ import annotations

import numbers
from typing import Any

from budwood.trial.state.walk import walk

_SHAPES = ("hidden_layer_sizes",)
_IN_THE_OPTIMIZER = {"learning_rate": "lr_schedule", "nesterovs_momentum": "nesterov"}


def is_estimator(value: Any) -> bool:
    return hasattr(type(value), "get_params") and hasattr(type(value), "set_params")


def _plain(value: Any) -> Any:
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, numbers.Real):
        return float(value)
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return [[_plain(key), _plain(item)] for key, item in value.items()]
    return getattr(value, "__qualname__", type(value).__qualname__)


def describe(estimator: Any) -> dict[str, Any]:
    """Its parameters as JSON data, less the lists of parts, which have names of their own."""
    return {
        name: _plain(value)
        for name, value in estimator.get_params().items()
        if not isinstance(value, list) or not any(is_estimator(v) for _, v in walk({"": value}))
    }


def update(estimator: Any, changes: dict[str, Any]) -> None:
    for key, value in changes.items():
        parameters = estimator.get_params()
        prefix, _, name = key.rpartition("__")
        owner, old = parameters.get(prefix, estimator), parameters.get(key)
        # An ensemble trains clones of the estimator that it was given.
        parts = {id(estimator), *map(id, parameters.values())}
        clones = [
            other
            for _, other in walk({"": estimator})
            if type(other) is type(owner)
            and id(other) not in parts
            and _plain(getattr(other, name, None)) == _plain(old)
        ]
        for each in (owner, *clones):
            _set(each, name, value)


def _set(estimator: Any, name: str, value: Any) -> None:
    old = estimator.get_params().get(name)
    if name in _SHAPES and hasattr(estimator, "coefs_"):
        raise ValueError(f"{name} is {value!r}, but the weights have the shape {old!r}")
    estimator.set_params(**{name: value})
    # A neural network copies its settings into an optimizer, at its first fit and never again.
    if (optimizer := getattr(estimator, "_optimizer", None)) is None:
        return
    if name == "solver":
        del estimator._optimizer
    elif hasattr(optimizer, field := _IN_THE_OPTIMIZER.get(name, name)):
        setattr(optimizer, field, value)
        if name == "learning_rate_init":
            optimizer.learning_rate *= value / old


def take_weights(estimator: Any, donor: Any) -> bool:
    """Give an unfitted estimator what the donor has learned, if that fits, but no optimizer."""
    if type(donor) is not type(estimator) or not hasattr(estimator, "partial_fit"):
        return False
    ours, theirs = describe(estimator), describe(donor)
    if any(ours[key] != theirs.get(key) for key in ours if key.endswith(_SHAPES)):
        return False
    fitted = {
        k: v for k, v in vars(donor).items() if k not in vars(estimator) and k != "_optimizer"
    }
    vars(estimator).update(fitted)
    if "t_" in fitted:  # The place in the schedule of rates.
        estimator.t_ = 0 if hasattr(estimator, "coefs_") else 1.0
    return bool(fitted)
