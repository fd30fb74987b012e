"""The C library of Linux and macOS, for the calls that Python does not offer."""

from __future__ import annotations

from functools import cache
from typing import Any


@cache
def libc() -> Any:
    """Returns the functions of the C library. Windows has no such library, and must not ask."""
    import ctypes

    return ctypes.CDLL(None)
