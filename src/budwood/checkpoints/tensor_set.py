"""The tensors and arrays of one checkpoint, and the files that they go to.

In a large checkpoint, each large tensor has a file of its own. A tensor that has not changed since
the trial's previous checkpoint is not written again: its file is a hard link to the earlier file.
"""

from __future__ import annotations

import os
from collections.abc import Container, Iterator, Mapping
from hashlib import blake2b
from itertools import chain
from pathlib import Path
from typing import Any

from msgspec import Struct

from budwood.checkpoints.tensor_files import (
    ARRAYS,
    DTYPES,
    TENSORS,
    TensorSpec,
    has_content,
    header_for,
    is_tensor,
    raw_bytes,
    write_part,
)
from budwood.protocol.records import Part

LARGE_CHECKPOINT = 8 << 20
"""A checkpoint of fewer bytes is written in a few milliseconds, so it gets no special care."""
LARGE_TENSOR = 1 << 18
"""A tensor of fewer bytes is not worth a file of its own."""

_COPIED_BY_TWO_THREADS = 2 << 20
_RESERVED_KEY = "__metadata__"
"""The safetensors format gives this key a meaning of its own."""


def is_remote(value: Any) -> bool:
    """Tell whether `value` is a tensor whose elements are in another process.

    Its method `remote_pieces` fetches them, as tensors that hold its rows in order.
    """
    return hasattr(type(value), "remote_pieces")


def _bytes_in_pieces(value: Any) -> Iterator[Any]:
    return map(raw_bytes, value.remote_pieces() if is_remote(value) else [value])


class PreviousCheckpoint(Struct, frozen=True):
    """An earlier checkpoint, whose files a new checkpoint may share."""

    folder: Path
    parts: Mapping[str, Part]


class _Entry(Struct):
    """One tensor or array that waits to be written."""

    spec: TensorSpec
    shared_file: str
    """The file that the value goes to, unless it gets a file of its own."""
    value: Any
    """The tensor or the array itself, or a copy of its bytes."""


class TensorSet:
    """Collects tensors and arrays under unique keys, and writes them one at a time."""

    def __init__(self) -> None:
        self._entries: dict[str, _Entry] = {}

    def add(self, name: str, value: Any, *, copy: bool) -> str:
        """Add a value, and return its key. Without `copy`, it must not change until it is saved."""
        key = name.encode(errors="replace").decode()  # A key must be valid UTF-8.
        while key in self._entries or key == _RESERVED_KEY:
            key = f"{key}#{len(self._entries)}"
        shared_file = TENSORS if is_tensor(value) else ARRAYS
        stored = raw_bytes(value).copy() if copy else value
        self._entries[key] = _Entry(TensorSpec.of(value), shared_file, stored)
        return key

    @property
    def nbytes(self) -> int:
        return sum(entry.spec.nbytes for entry in self._entries.values())

    @property
    def has_remote_tensors(self) -> bool:
        return any(is_remote(entry.value) for entry in self._entries.values())

    def contents_of_size(self, sizes: Container[int]) -> Iterator[tuple[str, Any]]:
        """Yield the key and the bytes of each value that has one of these numbers of bytes."""
        for key, entry in self._entries.items():
            if entry.spec.nbytes in sizes:
                yield key, raw_bytes(entry.value)

    def copy_into(self, buffer: Any) -> None:
        """Copy the values into a flat array of bytes, so that training may change the originals."""
        from concurrent.futures import ThreadPoolExecutor

        import numpy

        start = 0
        # Training waits for this copy, and one thread alone cannot keep the memory busy.
        with ThreadPoolExecutor(1) as helper:
            for entry in self._entries.values():
                source = raw_bytes(entry.value)
                target = buffer[start : start + len(source)]
                if len(source) < _COPIED_BY_TWO_THREADS:
                    target[:] = source
                else:
                    middle = len(source) // 2
                    first_half = helper.submit(numpy.copyto, target[:middle], source[:middle])
                    target[middle:] = source[middle:]
                    first_half.result()
                entry.value = target
                start += len(source)

    def own_files(self) -> dict[str, str]:
        """Return the file name of each tensor that has a file to itself, by the tensor's key.

        The name depends only on the key, so a tensor has the same file name in every checkpoint.
        """
        if self.nbytes < LARGE_CHECKPOINT:
            return {}
        return {
            key: f"tensor-{blake2b(key.encode(), digest_size=12).hexdigest()}.safetensors"
            for key, entry in self._entries.items()
            if entry.spec.nbytes >= LARGE_TENSOR
        }

    def write(self, folder: Path, previous: PreviousCheckpoint | None) -> list[Part]:
        """Write all the values to files in `folder`, and return those files."""
        parts = []
        own_files = self.own_files()
        for key, name in own_files.items():
            if previous is not None and self._link_if_unchanged(key, folder / name, previous):
                parts.append(previous.parts[name])
            else:
                parts.append(write_part(folder, name, self._file_content([key])))
        for name in (ARRAYS, TENSORS):
            keys = [
                key
                for key, entry in self._entries.items()
                if entry.shared_file == name and key not in own_files
            ]
            # With the widest types first, every tensor is aligned in the file.
            keys.sort(key=lambda key: -DTYPES[self._entries[key].spec.dtype].itemsize)
            if keys:
                parts.append(write_part(folder, name, self._file_content(keys)))
        return parts

    def _file_content(self, keys: list[str]) -> Iterator[Any]:
        """Return the buffers that make up a safetensors file of these tensors."""
        header = header_for({key: self._entries[key].spec for key in keys})
        contents = (_bytes_in_pieces(self._entries[key].value) for key in keys)
        return chain([header], chain.from_iterable(contents))

    def _link_if_unchanged(self, key: str, path: Path, previous: PreviousCheckpoint) -> bool:
        """Link `path` to the previous checkpoint's file, if that holds the very same bytes."""
        if path.name not in previous.parts:
            return False
        earlier_file = previous.folder / path.name
        try:
            if not has_content(earlier_file, self._file_content([key])):
                return False
            os.link(earlier_file, path)
        except OSError:  # The previous checkpoint is gone, or the file system has no hard links.
            return False
        return True
