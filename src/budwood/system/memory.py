"""Measuring the memory that a worker and its descendants use."""

from __future__ import annotations

import struct
import sys
from contextlib import suppress
from typing import TYPE_CHECKING

from budwood.system.libc import libc
from budwood.system.processes import tree_of

if TYPE_CHECKING:
    from psutil import Process

_RUSAGE_INFO_V0 = 0
_USAGE = struct.Struct("=72xQ16x")
"""The `rusage_info_v0` of macOS, of which only `ri_phys_footprint` is read."""


def memory_of_tree(pid: int, limit: float) -> int:
    """Returns the bytes that a process and its descendants use.

    On Linux, a quick measure counts a shared page once for each process. Only if that measure is
    over `limit` is the exact one taken, which splits each page among the processes that share it.
    """
    import psutil

    tree = tree_of(pid)
    if sys.platform == "darwin":
        return sum(map(_footprint, tree))
    resident_bytes = sum(map(_resident_bytes, tree))
    if resident_bytes <= limit:
        return resident_bytes
    proportional_bytes = 0
    for process in tree:
        try:
            proportional_bytes += process.memory_full_info().pss
        except psutil.Error:  # A process may hide its pages, and must not count as empty.
            proportional_bytes += _resident_bytes(process)
    return proportional_bytes


def _resident_bytes(process: Process) -> int:
    import psutil

    with suppress(psutil.Error):
        return process.memory_info().rss
    return 0


def _footprint(process: Process) -> int:
    """Returns what macOS itself charges a process for, which includes compressed pages.

    The resident size shrinks as macOS compresses pages, and psutil's exact measure needs root.
    """
    import ctypes

    usage = ctypes.create_string_buffer(_USAGE.size)
    if libc().proc_pid_rusage(process.pid, _RUSAGE_INFO_V0, usage) != 0:
        return _resident_bytes(process)
    (footprint,) = _USAGE.unpack(usage.raw)
    return int(footprint)
