"""Changing the parameters of a fitted scikit-learn estimator, so that its next fit obeys them."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from typing import Any

from budwood.trial.state.walk import search

_SHAPE_PARAMETERS = ("hidden_layer_sizes",)
"""The parameters that decide the shapes of an estimator's weights."""
_NAMES_IN_THE_OPTIMIZER = {"learning_rate": "lr_schedule", "nesterovs_momentum": "nesterov"}
"""The parameters of a neural network that its optimizer knows by another name."""


def is_estimator(value: Any) -> bool:
    return hasattr(type(value), "get_params") and hasattr(type(value), "set_params")


def describe(estimator: Any) -> dict[str, Any]:
    """Returns the estimator's parameters as JSON data.

    A list of estimators, such as a pipeline's steps, is left out. `get_params` also gives the
    parameters of each estimator in such a list, under names of their own.
    """
    return {
        name: _as_json(value)
        for name, value in estimator.get_params().items()
        if not _is_list_of_estimators(value)
    }


def _is_list_of_estimators(value: Any) -> bool:
    if not isinstance(value, list):
        return False
    return any(is_estimator(node.value) for node in search({"list": value}))


def _class_name(value: Any) -> str:
    """Older checkpoints know every object by this name alone."""
    return str(getattr(value, "__qualname__", type(value).__qualname__))


def _name_and_digest(value: Any) -> str:
    if is_estimator(value):  # Its parameters are compared under keys of their own.
        return _class_name(value)
    from budwood.identity.digest import Detail, Digester  # Few parameters are objects.

    return f"{_class_name(value)} {Digester(Detail.OUTLINE).of(value)}"


def _is_described_by(value: Any, description: Any) -> bool:
    """Whether a checkpoint of any age would describe the value in this way."""
    return description in (_as_json(value), _as_json(value, _class_name))


def _as_json(value: Any, describe_object: Callable[[Any], str] = _name_and_digest) -> Any:
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, numbers.Real):
        return float(value)
    if isinstance(value, list | tuple):
        return [_as_json(item, describe_object) for item in value]
    if isinstance(value, dict):
        return [
            [_as_json(key, describe_object), _as_json(item, describe_object)]
            for key, item in value.items()
        ]
    return describe_object(value)


def update(estimator: Any, changes: dict[str, Any], donors: dict[str, Any]) -> None:
    """Set parameters, whose keys are those of `get_params`, such as "mlp__alpha".

    `donors` is what `describe` gave for the donor's estimator.
    """
    for key, value in changes.items():
        if _is_described_by(value, donors[key]):
            continue
        for owner in _owners_of(key, estimator, donors[key]):
            _set_parameter(owner, key.rpartition("__")[2], value)


def _owners_of(key: str, estimator: Any, old_value: Any) -> list[Any]:
    """Returns the nested estimator that has this parameter, and the clones that were made of it.

    An ensemble trains clones of the estimator that it was given.
    """
    parameters = estimator.get_params()
    prefix, _, name = key.rpartition("__")
    owner = parameters.get(prefix, estimator)
    ids_of_originals = {id(estimator), *map(id, parameters.values())}

    def is_clone(other: Any) -> bool:
        if type(other) is not type(owner) or id(other) in ids_of_originals:
            return False
        return _is_described_by(getattr(other, name, None), old_value)

    clones = [node.value for node in search({"estimator": estimator}) if is_clone(node.value)]
    return [owner, *clones]


def _set_parameter(estimator: Any, name: str, value: Any) -> None:
    if name in _SHAPE_PARAMETERS and _is_fitted_network(estimator):
        raise ValueError(f"{name} is {value!r}, but the weights have another shape")
    estimator.set_params(**{name: value})

    # A neural network copies its settings into an optimizer at its first fit, and never again.
    optimizer = getattr(estimator, "_optimizer", None)
    if optimizer is None:
        return
    name_in_optimizer = _NAMES_IN_THE_OPTIMIZER.get(name, name)
    if name == "solver":
        del estimator._optimizer
    elif hasattr(optimizer, name_in_optimizer):
        if name == "learning_rate_init":
            optimizer.learning_rate *= value / optimizer.learning_rate_init
        setattr(optimizer, name_in_optimizer, value)


def _is_fitted_network(estimator: Any) -> bool:
    return hasattr(estimator, "coefs_")


def take_weights(estimator: Any, donor: Any) -> bool:
    """Give an unfitted estimator what the donor has learned, except for the donor's optimizer.

    Returns whether anything was taken. Nothing is taken from a donor of another class or shape.
    """
    if type(donor) is not type(estimator) or not hasattr(estimator, "partial_fit"):
        return False
    donors_parameters = describe(donor)
    for key, value in describe(estimator).items():
        if key.endswith(_SHAPE_PARAMETERS) and value != donors_parameters.get(key):
            return False
    fitted = {
        name: value
        for name, value in vars(donor).items()
        if name not in vars(estimator) and name != "_optimizer"
    }
    vars(estimator).update(fitted)
    if "t_" in fitted:
        # `t_` is the position in the learning rate's schedule, which a warm start begins anew.
        estimator.t_ = 0 if _is_fitted_network(estimator) else 1.0
    return bool(fitted)
