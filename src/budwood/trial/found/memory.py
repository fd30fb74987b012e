"""The memory behind numpy arrays and dense torch tensors, which several of them may share."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

from xxhash import xxh3_64_intdigest

from budwood.checkpoints.tensor_files import raw_bytes
from budwood.trial.state.kinds import is_instance


class Placement(NamedTuple):
    """Where the elements of an array lie. Two arrays with one placement hold the same values."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: Any


def is_tensor(value: Any) -> bool:
    return is_instance(value, "torch", "Tensor")


def is_dense(value: Any) -> bool:
    """Whether the value is an array or a tensor whose memory holds its elements as they read."""
    numpy = sys.modules.get("numpy")
    if numpy is not None and type(value) is numpy.ndarray:
        return not value.dtype.hasobject
    torch = sys.modules.get("torch")
    if torch is None or type(value) not in (torch.Tensor, torch.nn.Parameter, torch.nn.Buffer):
        return False
    if value.layout != torch.strided or value.is_nested or value.is_meta or value.is_quantized:
        return False
    return not (value.is_conj() or value.is_neg())


def placement(array: Any) -> Placement:
    if is_tensor(array):
        return Placement(array.data_ptr(), tuple(array.shape), array.stride(), array.dtype)
    return Placement(array.__array_interface__["data"][0], array.shape, array.strides, array.dtype)


def owner_of(array: Any) -> Any:
    """Returns the array or tensor that a numpy array is a view of, or else the value itself."""
    while not is_tensor(array) and is_dense(array.base):
        array = array.base
    return array


def buffer_address(array: Any) -> int:
    """Returns the start of the whole block of memory that the array lies in."""
    owner = owner_of(array)
    if is_tensor(owner):
        return int(owner.untyped_storage().data_ptr())
    return placement(owner).address


def has_plain_buffer(array: Any) -> bool:
    """Whether `whole_buffer` can give the array's block of memory."""
    owner = owner_of(array)
    return is_tensor(owner) or owner.flags.c_contiguous or owner.flags.f_contiguous


def fills_its_buffer(tensor: Any) -> bool:
    return bool(tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes())


def whole_buffer(array: Any) -> Any:
    """Returns the block of memory that the array lies in, as a flat tensor or array of bytes."""
    owner = owner_of(array)
    if not is_tensor(owner):
        return owner.ravel("K").view("uint8")
    import torch

    return torch.empty(0, dtype=torch.uint8, device=owner.device).set_(owner.untyped_storage())


def array_in(
    holder: Any, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any
) -> Any:
    """Returns a numpy array in the block of memory that `holder` lies in. `offset` is in bytes."""
    import numpy

    buffer = whole_buffer(holder)
    return numpy.ndarray(shape, dtype, numpy.asarray(buffer), offset, strides)


def tensor_in(
    holder: Any, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any
) -> Any:
    """Returns a tensor in the block of memory that `holder` lies in. `offset` is in elements."""
    import torch

    buffer = torch.as_tensor(whole_buffer(holder))
    tensor = torch.empty(0, dtype=dtype, device=buffer.device)
    return tensor.set_(buffer.untyped_storage(), offset, shape, strides)


def digest(array: Any) -> int:
    """Returns a hash of every element. Nothing less notices a change to one row of a buffer."""
    if not is_tensor(array):
        return xxh3_64_intdigest(array.ravel("K").view("uint8"))
    return xxh3_64_intdigest(raw_bytes(array))


def copy_of(array: Any) -> Any:
    return array.detach().clone() if is_tensor(array) else array.copy("K")
