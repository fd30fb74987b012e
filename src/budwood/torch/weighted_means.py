"""Reading the means that a `loss` or a `score` function returns."""

from __future__ import annotations

import math
from typing import Any


def mean_and_weight(
    value: Any, sample_count: int, name: str, *, must_be_tensor: bool = False
) -> tuple[Any, float]:
    """`value` is `(mean, weight)`, or a bare mean, whose weight is its number of samples."""
    if isinstance(value, tuple) and len(value) == 2:
        mean, weight = value
    else:
        mean = value
        weight = sample_count

    shape = getattr(mean, "shape", ())
    is_one_number = math.prod(shape) == 1 and hasattr(mean, "__float__")
    if not is_one_number or (must_be_tensor and not hasattr(mean, "backward")):
        what = f"a tensor of shape {tuple(shape)}" if shape else f"a {type(mean).__name__}"
        raise TypeError(f"{name} must be a mean over the samples, or (mean, weight), but is {what}")
    weight = float(weight)
    if not 0 <= weight < math.inf:
        raise ValueError(f"the weight of {name} must be a count, but is {weight}")
    return mean, weight
