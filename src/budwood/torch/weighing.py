"""Reading what a `loss` or `score` function returns."""

from __future__ import annotations

import math
from typing import Any


def mean_and_weight(value: Any, count: int, name: str) -> tuple[Any, float]:
    """A bare mean weighs as much as its `count` of samples."""
    mean, weight = value if isinstance(value, tuple) and len(value) == 2 else (value, count)
    shape = getattr(mean, "shape", ())
    if (
        math.prod(shape) != 1
        or not hasattr(mean, "__float__")
        or (name == "loss" and not hasattr(mean, "backward"))
    ):
        what = f"a tensor of shape {tuple(shape)}" if shape else f"a {type(mean).__name__}"
        raise TypeError(f"{name} must be a mean over the samples, or (mean, weight), but is {what}")
    if not 0 <= float(weight) < math.inf:
        raise ValueError(f"the weight of {name} must be a count, but is {float(weight)}")
    return mean, float(weight)
