"""The update rules (optimizers) of an embedding table.

The table keeps a rule's state beside each row. An update touches only the rows that have a
gradient.
"""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from budwood.errors import did_you_mean
from budwood.validate import require_float, require_one_of


@dataclass(frozen=True)
class UpdateRule:
    """An optimizer for rows. The fields of a subclass are the settings that a user may give."""

    @property
    def code(self) -> int:
        """The number by which a checkpoint says which rule its optimizer state belongs to."""
        return zlib.crc32(type(self).__name__.encode())

    def width(self, dim: int) -> int:
        """Return how many numbers of state the rule keeps for one row. They start at zero."""
        raise NotImplementedError

    def apply(self, rows: np.ndarray, state: np.ndarray, gradient: np.ndarray, lr: float) -> None:
        """Take one step, by changing `rows` and their `state` in place."""
        raise NotImplementedError


@dataclass(frozen=True)
class SGD(UpdateRule):
    """Plain stochastic gradient descent."""

    @property
    def code(self) -> int:
        return zlib.crc32(b"Rule")  # Checkpoints know this rule by the name "Rule".

    def width(self, dim: int) -> int:
        return 0

    def apply(self, rows: np.ndarray, state: np.ndarray, gradient: np.ndarray, lr: float) -> None:
        rows -= lr * gradient


@dataclass(frozen=True)
class Momentum(UpdateRule):
    """Gradient descent with momentum, as in torch. The state is the velocity."""

    momentum: float = 0.9

    def width(self, dim: int) -> int:
        return dim

    def apply(self, rows: np.ndarray, state: np.ndarray, gradient: np.ndarray, lr: float) -> None:
        state *= self.momentum
        state += gradient
        rows -= lr * state


@dataclass(frozen=True)
class Adagrad(UpdateRule):
    """Adagrad. The state is the sum of the squared gradients."""

    eps: float = 1e-10

    def width(self, dim: int) -> int:
        return dim

    def apply(self, rows: np.ndarray, state: np.ndarray, gradient: np.ndarray, lr: float) -> None:
        state += gradient * gradient
        rows -= lr * gradient / (np.sqrt(state) + self.eps)


@dataclass(frozen=True)
class Adam(UpdateRule):
    """Adam. The state is the first moment, the second moment and the number of updates.

    Each row counts its own updates, so a row that first appears late in training still gets the
    bias correction of a first update.
    """

    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-8

    def width(self, dim: int) -> int:
        return 2 * dim + 1

    def apply(self, rows: np.ndarray, state: np.ndarray, gradient: np.ndarray, lr: float) -> None:
        first_moment, second_moment, update_count = np.split(state, [rows.shape[1], -1], axis=1)
        update_count += 1
        first_moment += (1 - self.beta1) * (gradient - first_moment)
        second_moment += (1 - self.beta2) * (gradient * gradient - second_moment)
        first_correction = 1 - self.beta1**update_count
        second_correction = 1 - self.beta2**update_count
        denominator = np.sqrt(second_moment / second_correction) + self.eps
        rows -= lr / first_correction * first_moment / denominator


@dataclass(frozen=True)
class Ftrl(UpdateRule):
    """FTRL-Proximal (McMahan et al., 2013), centred on each row's initial values.

    The state is the paper's linear term z and its sum of squared gradients n. The linear term is
    kept multiplied by `lr`, so that a schedule may change the rate, even down to zero.
    """

    l1: float = 0
    l2: float = 0
    beta: float = 1

    def width(self, dim: int) -> int:
        return 2 * dim

    def apply(self, rows: np.ndarray, state: np.ndarray, gradient: np.ndarray, lr: float) -> None:
        linear, squares = np.split(state, 2, axis=1)
        # Until a weight has had a gradient, its linear term is the term that gives its initial
        # value.
        linear[:] = np.where(squares > 0, linear, -self.beta * rows)
        old_root = np.sqrt(squares)
        squares += gradient * gradient
        new_root = np.sqrt(squares)
        linear += lr * gradient - (new_root - old_root) * rows
        # Soft thresholding is what sets small weights to exactly zero.
        shrunk = np.sign(linear) * np.maximum(np.abs(linear) - lr * self.l1, 0)
        np.divide(-shrunk, self.beta + new_root + lr * self.l2, out=rows, where=squares > 0)


_RULES: dict[str, type[UpdateRule]] = {
    "sgd": SGD,
    "momentum": Momentum,
    "adagrad": Adagrad,
    "adam": Adam,
    "ftrl": Ftrl,
}
_DECAY_RATES = ("momentum", "beta1", "beta2")


def rule_for(optimizer: str | Mapping[str, Any]) -> UpdateRule:
    """Return the rule for an `Embedding`'s `optimizer`: a name, or a dict with the settings."""
    if not isinstance(optimizer, Mapping):
        optimizer = {"name": optimizer}
    settings = dict(optimizer)
    name: Any = settings.pop("name", None)
    require_one_of("an Embedding's optimizer", name, tuple(_RULES))
    allowed = [field.name for field in fields(_RULES[name])]
    for key, value in settings.items():
        if key not in allowed:
            raise ValueError(
                f"the optimizer {name!r} has no setting {key!r}; it has: "
                f"{', '.join(allowed) or 'none'}.{did_you_mean(str(key), allowed)}"
            )
        if key == "eps":
            settings[key] = require_float(key, value, above=0)
        else:
            settings[key] = require_float(key, value, least=0)
        if key in _DECAY_RATES and value >= 1:
            raise ValueError(f"{key} must be below 1, not {value!r}")
    return _RULES[name](**settings)
