"""Tensors as arrays, which pickle far more quickly."""

from __future__ import annotations

from typing import Any

import torch

Packed = tuple[Any, Any]
"""The indices of a sparse tensor or None, and the values."""
_WIDER = {
    dtype: torch.complex64 if dtype.is_complex else torch.float32
    for name, dtype in vars(torch).items()
    if name.startswith(("bfloat16", "float8_", "complex32")) and isinstance(dtype, torch.dtype)
}
"""For each type that numpy lacks, a type that holds all of its values."""


def to_array(tensor: Any, *, copy: bool = False) -> Any:
    dtype = _WIDER.get(tensor.dtype, tensor.dtype)
    return tensor.detach().to("cpu", dtype, copy=copy).numpy()


def pack(gradient: Any) -> Packed:
    if not gradient.is_sparse:
        return None, to_array(gradient, copy=True)
    gradient = gradient.coalesce()
    return to_array(gradient.indices(), copy=True), to_array(gradient.values(), copy=True)


def add(total: Any, packed: Packed, share: float, like: Any) -> Any:
    """`total`, which may be None, and a share of a gradient. It stays sparse if both are."""
    own = torch.from_numpy(packed[1]).to(like.dtype)
    own = own if share == 1 else own * share
    if packed[0] is not None:
        indices = torch.from_numpy(packed[0])
        own = torch.sparse_coo_tensor(indices, own, like.shape, check_invariants=False)
    if total is not None:
        own = own + total.cpu() if total.is_sparse else total.cpu() + own
    return own.coalesce() if own.is_sparse else own
