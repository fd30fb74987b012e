"""Checksums of arrays and files. Data of ordinary size is read whole, and the rest is sampled."""

from __future__ import annotations

import os
import sys
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

_WHOLE_ARRAY_BYTES = 256 << 20
_SAMPLED_BYTES = 64 << 20
"""How much is read of a larger array, or of a set of files."""
_LEAST_BYTES_OF_A_FILE = 16 << 10
_SAMPLED_STRETCHES = 256
_SHORTEST_STRETCH_BYTES = 4 << 10


def array_checksum(array: Any) -> int:
    """Returns the checksum of a numpy array of numbers."""
    numpy = sys.modules["numpy"]
    if array.flags.f_contiguous:  # Reading such an array row by row would be ten times slower.
        array = array.T
    values = array.reshape(-1) if array.flags.c_contiguous else array.flat
    checksum = 0
    for stretch in _stretches_of_array(array.size, array.itemsize):
        checksum = zlib.crc32(numpy.asarray(values[stretch]).view("uint8"), checksum)
    return checksum


def tensor_checksum(tensor: Any) -> int:
    """Returns the checksum of a dense tensor, on whichever device it is."""
    torch = sys.modules["torch"]
    values = tensor.detach().resolve_conj().resolve_neg().contiguous().reshape(-1)
    checksum = 0
    for stretch in _stretches_of_array(values.numel(), values.element_size()):
        checksum = zlib.crc32(values[stretch].cpu().view(torch.uint8).numpy(), checksum)
    return checksum


def files_checksum(paths: Sequence[os.PathLike[str]]) -> str:
    """Returns the checksum of the files' sizes and contents. Their names and times do not count."""
    sizes = [os.path.getsize(path) for path in paths]
    share_to_read = _SAMPLED_BYTES / max(sum(sizes), _SAMPLED_BYTES)
    checksum = zlib.crc32(repr(sizes).encode())
    for path, size in zip(paths, sizes, strict=True):
        bytes_to_read = max(int(size * share_to_read), _LEAST_BYTES_OF_A_FILE)
        with open(path, "rb", buffering=0) as file:
            for stretch in _stretches(size, bytes_to_read, _SHORTEST_STRETCH_BYTES):
                file.seek(stretch.start)
                checksum = zlib.crc32(file.read(stretch.stop - stretch.start), checksum)
    return f"{checksum:08x}"


def _stretches_of_array(length: int, item_bytes: int) -> Iterator[slice]:
    is_read_whole = length * item_bytes <= _WHOLE_ARRAY_BYTES
    items_to_read = length if is_read_whole else max(_SAMPLED_BYTES // item_bytes, 2)
    return _stretches(length, items_to_read, shortest=1)


def _stretches(length: int, to_read: int, shortest: int) -> Iterator[slice]:
    """Yields evenly spread stretches, of `to_read` items in all, that include both ends."""
    if length <= to_read:
        if length:
            yield slice(0, length)
        return
    count = min(to_read // shortest, _SAMPLED_STRETCHES)
    width = to_read // count
    for index in range(count):
        start = (length - width) * index // (count - 1)
        yield slice(start, start + width)
