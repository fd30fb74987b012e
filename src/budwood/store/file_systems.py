"""Finding out which kind of file system a run folder is on."""

from __future__ import annotations

import sys
from pathlib import Path

_LOCAL_TYPES = frozenset(
    "apfs bcachefs btrfs ext2 ext3 ext4 f2fs hfs jfs ntfs overlay ramfs refs reiserfs tmpfs ufs "
    "xfs zfs".split()
)
"""The types that one kernel alone has mounted. Any other type may be shared between machines."""


def _types_by_mount_point() -> dict[str, str]:
    types = {}
    if sys.platform == "linux":
        # Reading the table ourselves saves the time that importing psutil takes.
        with open("/proc/self/mounts", errors="replace") as table:
            for line in table:
                _device, mount_point, file_system, *_ = line.split()
                types[mount_point.replace("\\040", " ")] = file_system
    else:
        import psutil

        for partition in psutil.disk_partitions(all=True):
            types[partition.mountpoint] = partition.fstype
    return types


def type_of(path: Path) -> str:
    """Return the type of the file system that holds `path`, or "" if that is unknown."""
    types = _types_by_mount_point()
    path = path.resolve()
    for folder in (path, *path.parents):
        if str(folder) in types:
            return types[str(folder)]
    return ""


def is_local(path: Path) -> bool:
    """Tell whether `path` is on a file system that no other machine can have mounted."""
    return type_of(path).lower() in _LOCAL_TYPES
