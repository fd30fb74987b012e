"""What a gradient must be like before a shard stages it, so that applying it cannot fail."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from budwood.strategies.parameter_server.messages import Push


class Rejected(ValueError):
    """A gradient has been turned down, and nothing has changed."""


def check(push: Push, shapes: Mapping[str, tuple[int, ...]], dims: Mapping[str, int]) -> None:
    """`shapes` are those of the shard's parameters, and `dims` those of its tables."""
    for name in [*(push.gradients.keys() - shapes.keys()), *(push.rows.keys() - dims.keys())]:
        raise Rejected(f"a gradient is for {name!r}, which the servers' model does not have")
    for name, (indices, values) in push.gradients.items():
        shape = shapes[name]
        if indices is None:
            _require(name, values, shape)
            continue
        _require(name, values, (indices.shape[1], *shape[len(indices) :]))
        for along, length in zip(indices, shape, strict=False):
            if (outside := along[(along < 0) | (along >= length)]).size:
                raise Rejected(
                    f"the gradient of {name} has the index {outside[0]}, out of range for its "
                    f"shape {shape}"
                )
    for name, (ids, values) in push.rows.items():
        _require(name, values, (len(ids), dims[name]))
    for name, (_, values) in push.buffers.items():
        if np.isnan(values).any():
            raise Rejected(f"the buffer {name} holds NaN")


def _require(name: str, values: np.ndarray, shape: tuple[int, ...]) -> None:
    if values.shape != shape:
        raise Rejected(f"the gradient of {name} has the shape {values.shape}, and not {shape}")
    if not np.isfinite(values).all():
        raise Rejected(f"the gradient of {name} holds NaN or infinity")
