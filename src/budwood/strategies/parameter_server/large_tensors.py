"""The large tensors of the dense model. Only the shard that trains one ever holds it whole."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from budwood.checkpoints.tensor_files import DTYPES, TensorSpec
from budwood.checkpoints.tensor_set import LARGE_TENSOR, is_remote

_PIECE_BYTES = 1 << 22


class TensorPlace(NamedTuple):
    """Where a shard keeps a tensor: a parameter itself, or an optimizer's state for it."""

    name: str
    optimizer: int | None = None
    key: Any = None


def is_large(value: Any) -> bool:
    """Tell whether the value is a dense tensor that is worth sending in pieces."""
    if type(value) in (torch.Tensor, torch.nn.Parameter):
        if value.layout != torch.strided or value.is_nested or value.is_meta:
            return False
    elif not is_remote(value):
        return False
    spec = TensorSpec.of(value)
    return spec.dtype in DTYPES and spec.nbytes >= LARGE_TENSOR


def spec_if_large(value: Any) -> Any:
    """In a message, a large tensor is replaced by its `TensorSpec`."""
    return TensorSpec.of(value) if is_large(value) else value


def row_slices(spec: TensorSpec) -> Iterator[slice]:
    """Split a large tensor's rows into pieces that are small enough to send at once."""
    length = spec.shape[0]
    size = max(1, _PIECE_BYTES * length // spec.nbytes)
    return (slice(start, start + size) for start in range(0, length, size))


def empty_tensor(spec: TensorSpec) -> Any:
    """The tensor takes up memory only once it is written."""
    return torch.empty(spec.shape, dtype=getattr(torch, spec.dtype), device="cpu")
