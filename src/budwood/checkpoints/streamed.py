"""Tensors that are too large to be whole in memory."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import chain
from pathlib import Path
from typing import Any

from msgspec import Struct

from budwood.checkpoints.tensor_files import TensorSpec, header_for, raw_bytes, write_part
from budwood.protocol.records import Part

KEY = "rows"
"""The name that a streamed tensor has in its safetensors file."""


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
