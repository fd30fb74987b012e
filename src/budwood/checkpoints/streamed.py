"""Tensors that are too large to be whole in memory, or to be there twice."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import chain
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from msgspec import Struct

from budwood.checkpoints.tensor_files import TensorSpec, header_for, raw_bytes, write_part
from budwood.protocol.records import Part

KEY = "rows"
"""The name that a streamed tensor has in its safetensors file."""
_never_copied: WeakValueDictionary[int, Any] = WeakValueDictionary()
"""The tensors that were given to `forbid_copy`, by their `id`."""


class StreamedTensor(Struct, frozen=True):
    """Stands for a tensor in the state, and writes that tensor to a checkpoint piece by piece."""

    size: tuple[int, ...]
    """The shape of the whole tensor."""
    kind: str
    """The name of the type of the elements, such as "float32"."""
    pieces: Callable[[], Iterable[Any]]
    """Gives contiguous arrays, which hold the tensor's rows in order."""

    def write(self, folder: Path, name: str) -> Part:
        """Write the tensor to a new safetensors file."""
        header = header_for({KEY: TensorSpec(self.kind, self.size)})
        return write_part(folder, name, chain([header], map(raw_bytes, self.pieces())))


def forbid_copy(tensor: Any) -> None:
    """Have a checkpoint stream this tensor to its file, and never copy it to write it later."""
    _never_copied[id(tensor)] = tensor


def as_streamed(value: Any) -> StreamedTensor | None:
    """Return the value as a streamed tensor, if it is to be written as one."""
    if type(value) is StreamedTensor:
        return value
    if id(value) not in _never_copied:
        return None
    spec = TensorSpec.of(value)
    return StreamedTensor(spec.shape, spec.dtype, lambda: [value])
