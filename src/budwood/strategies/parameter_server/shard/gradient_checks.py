"""What a gradient must be like before a shard stages it, so that applying it cannot fail."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from budwood.strategies.parameter_server.messages import Push

Shape = tuple[int, ...]


class Rejected(ValueError):
    """A shard has turned a gradient down, and nothing has changed."""


def check_push(push: Push, shapes: Mapping[str, Shape], dims: Mapping[str, int]) -> None:
    """Raise `Rejected` unless the push fits the `shapes` of parameters and the `dims` of tables."""
    unknown = [*(push.gradients.keys() - shapes.keys()), *(push.rows.keys() - dims.keys())]
    if unknown:
        raise Rejected(f"a gradient is for {unknown[0]!r}, which the servers' model does not have")
    for name, (indices, values) in push.gradients.items():
        if indices is None:
            _check_values(name, values, shapes[name])
        else:
            _check_sparse(name, indices, values, shapes[name])
    for name, (ids, values) in push.rows.items():
        _check_values(name, values, (len(ids), dims[name]))
    for name, (_, values) in push.buffers.items():
        if np.isnan(values).any():
            raise Rejected(f"the buffer {name} holds NaN")


def _check_sparse(name: str, indices: np.ndarray, values: np.ndarray, shape: Shape) -> None:
    """`indices` has a row for each sparse dimension, and a column for each of the values."""
    sparse_dimensions, value_count = indices.shape
    _check_values(name, values, (value_count, *shape[sparse_dimensions:]))
    for row, length in zip(indices, shape, strict=False):
        out_of_range = row[(row < 0) | (row >= length)]
        if out_of_range.size > 0:
            raise Rejected(
                f"the gradient of {name} has the index {out_of_range[0]}, out of range for its "
                f"shape {shape}"
            )


def _check_values(name: str, values: np.ndarray, shape: Shape) -> None:
    if values.shape != shape:
        raise Rejected(f"the gradient of {name} has the shape {values.shape}, and not {shape}")
    if not np.isfinite(values).all():
        raise Rejected(f"the gradient of {name} holds NaN or infinity")
