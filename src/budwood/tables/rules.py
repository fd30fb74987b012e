"""The optimizers of a table. Each keeps its state beside the row, and touches only given rows."""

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
    """Plain SGD."""

    @property
    def code(self) -> int:
        """Tells whose state a checkpoint has."""
        return zlib.crc32(type(self).__name__.encode())

    def width(self, dim: int) -> int:
        """The numbers of state for one row. They start at zero."""
        return 0

    def apply(self, rows: np.ndarray, state: np.ndarray, gradient: np.ndarray, lr: float) -> None:
        rows -= lr * gradient


@dataclass(frozen=True)
class SGD(UpdateRule):
    @property
    def code(self) -> int:
        return zlib.crc32(b"Rule")


@dataclass(frozen=True)
class Momentum(UpdateRule):
    momentum: float = 0.9

    def width(self, dim: int) -> int:
        return dim

    def apply(self, rows: np.ndarray, state: np.ndarray, gradient: np.ndarray, lr: float) -> None:
        state *= self.momentum
        state += gradient
        rows -= lr * state


@dataclass(frozen=True)
class Adagrad(UpdateRule):
    eps: float = 1e-10

    def width(self, dim: int) -> int:
        return dim

    def apply(self, rows: np.ndarray, state: np.ndarray, gradient: np.ndarray, lr: float) -> None:
        state += gradient * gradient
        rows -= lr * gradient / (np.sqrt(state) + self.eps)


@dataclass(frozen=True)
class Adam(UpdateRule):
    """Each row counts its own updates, so a late one gets the bias correction of a new one."""

    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-8

    def width(self, dim: int) -> int:
        return 2 * dim + 1

    def apply(self, rows: np.ndarray, state: np.ndarray, gradient: np.ndarray, lr: float) -> None:
        mean, square, count = np.split(state, [rows.shape[1], -1], axis=1)
        count += 1
        mean += (1 - self.beta1) * (gradient - mean)
        square += (1 - self.beta2) * (gradient * gradient - square)
        size = np.sqrt(square / (1 - self.beta2**count)) + self.eps
        rows -= lr / (1 - self.beta1**count) * mean / size


@dataclass(frozen=True)
class Ftrl(UpdateRule):
    """FTRL-Proximal (McMahan et al., 2013), centred on the row's initial values."""

    l1: float = 0
    l2: float = 0
    beta: float = 1

    def width(self, dim: int) -> int:
        return 2 * dim

    def apply(self, rows: np.ndarray, state: np.ndarray, gradient: np.ndarray, lr: float) -> None:
        linear, square = np.split(state, 2, axis=1)
        # `linear` is kept times lr, so that a schedule may change the rate, down to zero.
        before = np.sqrt(square)
        linear[:] = np.where(square > 0, linear, -self.beta * rows)
        square += gradient * gradient
        after = np.sqrt(square)
        linear += lr * gradient - (after - before) * rows
        pull = np.sign(linear) * np.maximum(np.abs(linear) - lr * self.l1, 0)
        np.divide(-pull, self.beta + after + lr * self.l2, out=rows, where=square > 0)


_RULES = {"sgd": SGD, "momentum": Momentum, "adagrad": Adagrad, "adam": Adam, "ftrl": Ftrl}
_BELOW_ONE = ("momentum", "beta1", "beta2")


def rule_for(optimizer: str | Mapping[str, Any]) -> UpdateRule:
    """From a name, or from a dict with "name" and settings."""
    settings = dict[str, Any](optimizer if isinstance(optimizer, Mapping) else {"name": optimizer})
    name: Any = settings.pop("name", None)
    require_one_of("an Embedding's optimizer", name, tuple(_RULES))
    known = [field.name for field in fields(_RULES[name])]
    for key, value in settings.items():
        if key not in known:
            raise ValueError(
                f"the optimizer {name!r} has no setting {key!r}; it has: "
                f"{', '.join(known) or 'none'}.{did_you_mean(str(key), known)}"
            )
        settings[key] = require_float(key, value, least=0, above=0 if key == "eps" else -1)
        if key in _BELOW_ONE and value >= 1:
            raise ValueError(f"{key} must be below 1, not {value!r}")
    return _RULES[name](**settings)
