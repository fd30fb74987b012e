"""Turning tensors into numpy arrays, which pickle far more quickly, and adding them back up."""

from __future__ import annotations

from typing import Any

import torch

Packed = tuple[Any, Any]
"""The indices of a sparse tensor, or None for a dense tensor; and then the tensor's values.

This is a plain tuple, since every batch pickles one for each parameter.
"""
_WIDER_DTYPES = {
    dtype: torch.complex64 if dtype.is_complex else torch.float32
    for name, dtype in vars(torch).items()
    if name.startswith(("bfloat16", "float8_", "complex32")) and isinstance(dtype, torch.dtype)
}
"""For each dtype that numpy lacks, a dtype that holds all of its values."""


def to_array(tensor: Any, *, copy: bool = False) -> Any:
    """Returns the tensor as an array. Without `copy`, the two may share their memory."""
    dtype = _WIDER_DTYPES.get(tensor.dtype, tensor.dtype)
    return tensor.detach().to("cpu", dtype, copy=copy).numpy()


def pack(gradient: Any) -> Packed:
    """Returns a copy of a dense or sparse gradient."""
    if not gradient.is_sparse:
        return None, to_array(gradient, copy=True)
    gradient = gradient.coalesce()
    return to_array(gradient.indices(), copy=True), to_array(gradient.values(), copy=True)


def add(total: Any, packed: Packed, factor: float, parameter: Any) -> Any:
    """Returns `total + factor * packed` on the CPU, as a gradient for the parameter.

    `total` may be None. The sum is sparse unless one of its terms is dense.
    """
    term = _unpack(packed, factor, parameter)
    if total is None:
        result = term
    elif total.is_sparse:
        result = term + total.cpu()  # torch can add sparse to dense, but not dense to sparse.
    else:
        result = total.cpu() + term
    return result.coalesce() if result.is_sparse else result


def _unpack(packed: Packed, factor: float, parameter: Any) -> Any:
    indices, values = packed
    tensor = torch.from_numpy(values).to(parameter.dtype)
    if factor != 1:
        tensor = tensor * factor
    if indices is None:
        return tensor
    return torch.sparse_coo_tensor(
        torch.from_numpy(indices), tensor, parameter.shape, check_invariants=False
    )
