"""Which kind of file system a run folder is on."""

from __future__ import annotations

import sys
from pathlib import Path

_LOCAL = frozenset(
    "apfs bcachefs btrfs ext2 ext3 ext4 f2fs hfs jfs ntfs overlay ramfs refs reiserfs tmpfs ufs "
    "xfs zfs".split()
)
"""The types that one kernel alone has mounted. Any other may be shared with other machines."""


def type_of(path: Path) -> str:
    """The type of the file system that holds `path`."""
    if sys.platform == "linux":
        with open("/proc/self/mounts", errors="replace") as table:
            mounts = {row[1].replace("\\040", " "): row[2] for row in map(str.split, table)}
    else:
        import psutil

        mounts = {disk.mountpoint: disk.fstype for disk in psutil.disk_partitions(all=True)}
    path = path.resolve()
    return next((mounts[str(up)] for up in (path, *path.parents) if str(up) in mounts), "")


def is_local(path: Path) -> bool:
    return type_of(path).lower() in _LOCAL
