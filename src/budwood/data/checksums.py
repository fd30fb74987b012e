"""Telling samples apart by a few of their values."""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from typing import Any

from budwood.data.sources import sampled_values


def checksum_of_sample(sample: Any) -> int:
    """Returns a checksum of a sample's numbers and text, which is the same in any process."""
    return zlib.crc32(repr(_plain_values(sample)).encode())


def _plain_values(value: Any) -> Any:
    if isinstance(value, str | bytes | int | float):
        return value
    if isinstance(value, Mapping):
        return [_plain_values(item) for item in value.values()]
    if isinstance(value, list | tuple):
        return [_plain_values(item) for item in value]
    is_array = hasattr(value, "reshape") and hasattr(value, "tolist")
    if is_array and not getattr(value, "is_sparse", False):
        return sampled_values(value)
    return None  # The repr of any other object may differ between processes.
