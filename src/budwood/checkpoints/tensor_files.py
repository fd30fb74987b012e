"""Safetensors files, written from the caller's own memory and read straight into it.

The safetensors library can open these files. It is not used here, because it cannot read into an
existing tensor, and cannot write a tensor in pieces.
"""

from __future__ import annotations

import json
import math
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import Struct

from budwood.protocol.records import Part

ARRAYS = "arrays.safetensors"
TENSORS = "tensors.safetensors"

_CHUNK_BYTES = 1 << 20
_LENGTH_BYTES = 8
"""A file begins with the length of its JSON header, as an integer of this many bytes."""
_ALIGNMENT = 8


class _Dtype(NamedTuple):
    """A type of element that safetensors knows."""

    code: str
    """The name that safetensors has for the type."""
    itemsize: int


DTYPES = {
    "bool": _Dtype("BOOL", 1),
    "bfloat16": _Dtype("BF16", 2),
    "float8_e4m3fn": _Dtype("F8_E4M3", 1),
    "float8_e5m2": _Dtype("F8_E5M2", 1),
    **{f"float{bits}": _Dtype(f"F{bits}", bits // 8) for bits in (16, 32, 64)},
    **{f"int{bits}": _Dtype(f"I{bits}", bits // 8) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": _Dtype(f"U{bits}", bits // 8) for bits in (8, 16, 32, 64)},
}
"""The types that safetensors knows, by the names that numpy and torch give them."""
_DTYPE_NAME_BY_CODE = {dtype.code: name for name, dtype in DTYPES.items()}


class TensorSpec(Struct, frozen=True):
    """The type and the shape of a tensor or an array."""

    dtype: str
    shape: tuple[int, ...]

    @classmethod
    def of(cls, value: Any) -> TensorSpec:
        return cls(str(value.dtype).removeprefix("torch."), tuple(value.shape))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize


class _TensorMemory:
    """Shows a tensor's memory to numpy, as bytes.

    `Tensor.numpy` would do the same, but afterwards the user's tensor could never be resized.
    """

    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor  # The array keeps this object alive, and so the tensor.
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (tensor.nbytes,),
            "data": (tensor.data_ptr(), False),
        }


def is_tensor(value: Any) -> bool:
    """Tell a torch tensor from a numpy array, without importing either library."""
    return hasattr(value, "detach")


def raw_bytes(value: Any) -> Any:
    """Return the elements of a tensor or an array, as a flat numpy array of bytes.

    The result shares the value's memory if the value is contiguous and on the CPU.
    """
    if not is_tensor(value):
        return value.ravel().view("uint8")
    import numpy

    tensor = value.detach().cpu().resolve_neg().contiguous()
    if tensor.numel() == 0:
        return numpy.empty(0, "uint8")
    return numpy.asarray(_TensorMemory(tensor))


def header_for(specs: Mapping[str, TensorSpec]) -> bytes:
    """Return the start of a file that holds these tensors, in this order."""
    entries = {}
    offset = 0
    for key, spec in specs.items():
        entries[key] = {
            "dtype": DTYPES[spec.dtype].code,
            "shape": spec.shape,
            "data_offsets": (offset, offset + spec.nbytes),
        }
        offset += spec.nbytes
    text = json.dumps(entries).encode()
    padding = -len(text) % _ALIGNMENT
    text += b" " * padding
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text


def chunks(pieces: Iterable[Any]) -> Iterator[memoryview]:
    """Yield the bytes of flat buffers, at most a megabyte at a time."""
    for piece in pieces:
        view = memoryview(piece)
        for start in range(0, len(view), _CHUNK_BYTES):
            yield view[start : start + _CHUNK_BYTES]


def write_part(folder: Path, name: str, pieces: Iterable[Any]) -> Part:
    """Write flat buffers of bytes to a new file, and take its checksum on the way."""
    checksum = 0
    with open(folder / name, "xb") as file:
        for chunk in chunks(pieces):
            checksum = zlib.crc32(chunk, checksum)
            file.write(chunk)
        return Part(name, file.tell(), checksum)


def has_content(path: Path, pieces: Iterable[Any]) -> bool:
    """Tell whether a file holds exactly these bytes. Reading stops at the first difference."""
    with open(path, "rb") as file:
        for chunk in chunks(pieces):
            if file.read(len(chunk)) != chunk.tobytes():
                return False
        return file.read(1) == b""


class TensorFile:
    """A safetensors file from which single tensors are read."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with open(path, "rb") as file:
            length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
            self._entries = json.loads(file.read(length))
        self._data_start = _LENGTH_BYTES + length

    def __contains__(self, key: str) -> bool:
        return key in self._entries

    def spec(self, key: str) -> TensorSpec:
        entry = self._entries[key]
        return TensorSpec(_DTYPE_NAME_BY_CODE[entry["dtype"]], tuple(entry["shape"]))

    def read_into(self, key: str, target: Any, skipped_bytes: int = 0) -> None:
        """Fill `target`, which is contiguous and on the CPU, from the bytes of a tensor."""
        start, _ = self._entries[key]["data_offsets"]
        content = raw_bytes(target)
        with open(self._path, "rb") as file:
            file.seek(self._data_start + start + skipped_bytes)
            if file.readinto(content) != content.nbytes:
                raise EOFError(f"{self._path} ends in the middle of {key!r}")
