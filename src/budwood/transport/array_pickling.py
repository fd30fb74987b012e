"""Pickling a message so that its large arrays are copied at neither end.

The encoded message is a table followed by *segments*. The table holds the number of segments and
the length of each. The first segment is the pickle, and the others are the large arrays, as they
lie in memory. Each segment is padded, so that the receiver can use an array where it arrived.
"""

from __future__ import annotations

import pickle
import struct
from typing import Any

from budwood.transport.framing import Bytes

_LARGE_ARRAY_BYTES = 1 << 14
_TABLE_ENTRY_BYTES = 8
_ALIGNMENT = 8


def _padding_after(length: int) -> int:
    return -length % _ALIGNMENT


def encode(message: object) -> list[Bytes]:
    """Returns the pieces of the encoded message. The large pieces are views of its arrays."""
    large_arrays: list[memoryview] = []

    def goes_into_pickle(buffer: pickle.PickleBuffer) -> bool:
        array = buffer.raw()
        if array.nbytes < _LARGE_ARRAY_BYTES:
            return True
        large_arrays.append(array)
        return False

    pickled = pickle.dumps(message, pickle.HIGHEST_PROTOCOL, buffer_callback=goes_into_pickle)
    segments: list[Bytes] = [pickled, *large_arrays]
    table = struct.pack(f"!{1 + len(segments)}Q", len(segments), *map(len, segments))
    pieces: list[Bytes] = [table]
    for segment in segments:
        pieces.append(segment)
        pieces.append(bytes(_padding_after(len(segment))))
    return pieces


def decode(encoded: bytearray | memoryview) -> Any:
    """Returns the message. Its large arrays are views of `encoded`."""
    (segment_count,) = struct.unpack_from("!Q", encoded)
    lengths = struct.unpack_from(f"!{segment_count}Q", encoded, _TABLE_ENTRY_BYTES)
    view = memoryview(encoded)
    start = _TABLE_ENTRY_BYTES * (1 + segment_count)
    segments = []
    for length in lengths:
        segments.append(view[start : start + length])
        start += length + _padding_after(length)
    pickled, *large_arrays = segments
    return pickle.loads(pickled, buffers=large_arrays)
