"""Finding out which kind of file system a run folder is on."""

from __future__ import annotations

import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_LOCAL_TYPES = frozenset(
    "apfs bcachefs btrfs ext2 ext3 ext4 f2fs hfs jfs ntfs overlay ramfs refs reiserfs tmpfs ufs "
    "xfs zfs".split()
)
"""The types that one kernel alone has mounted. Any other type may be shared between machines."""
_TYPES_FOR_ONE_HOST = frozenset(
    "afs fuse.gcsfuse fuse.mountpoint-s3 fuse.rclone fuse.s3fs fuse.sshfs".split()
)
"""With these types, a lock on part of a file does not reach other hosts."""
_OPTIONS_FOR_ONE_HOST = frozenset(
    "local_lock=all local_lock=posix localflock nobrl nocto nolock nolocks".split()
)
"""These mount options of NFS, Lustre and SMB keep locks, or cached data, to one host."""
_BEEGFS_SETTING = "tuneUseGlobalFileLocks"


class _Mount(NamedTuple):
    """The type and the options of a mounted file system."""

    type: str = ""
    options: tuple[str, ...] = ()


def _spelling(path: str) -> str:
    """Returns one spelling for all that name a path. macOS and Windows ignore the case."""
    return path if sys.platform == "linux" else path.casefold()


def _mounts_by_mount_point() -> dict[str, _Mount]:
    mounts = {}
    if sys.platform == "linux":
        # Reading the table ourselves saves the time that importing psutil takes.
        with open("/proc/self/mounts", errors="replace") as table:
            for line in table:
                _device, mount_point, file_system, options, *_ = line.split()
                mount = _Mount(file_system, tuple(options.split(",")))
                mounts[mount_point.replace("\\040", " ")] = mount
    else:
        import psutil

        for partition in psutil.disk_partitions(all=True):
            options = tuple(partition.opts.split(","))
            # Windows gives a mapped drive the type that its server has, such as NTFS.
            file_system = "smb" if "remote" in options else partition.fstype
            mounts[_spelling(partition.mountpoint)] = _Mount(file_system, options)
    return mounts


def _mount_of(path: Path) -> _Mount:
    mounts = _mounts_by_mount_point()
    path = path.resolve()
    for folder in (path, *path.parents):
        if mount := mounts.get(_spelling(str(folder))):
            return mount
    return _Mount()


def type_of(path: Path) -> str:
    """Return the type of the file system that holds `path`, or "" if that is unknown."""
    return _mount_of(path).type


def is_local(path: Path) -> bool:
    """Tell whether `path` is on a file system that no other machine can have mounted."""
    return type_of(path).lower() in _LOCAL_TYPES


def why_hosts_cannot_share(path: Path) -> str | None:
    """Name the file system of `path`, if its locks or its data are known to stay on one host."""
    mount = _mount_of(path)
    if mount.type in _TYPES_FOR_ONE_HOST:
        return mount.type
    if options := _OPTIONS_FOR_ONE_HOST.intersection(mount.options):
        return f"{mount.type} with the option {max(options)}"
    if mount.type == "beegfs" and not _has_global_beegfs_locks(mount):
        return f"beegfs without {_BEEGFS_SETTING}"
    return None


def _has_global_beegfs_locks(mount: _Mount) -> bool:
    """The setting is off by default. It stands among the mount's options, or in the named file."""
    settings = "\n".join(mount.options)
    for option in mount.options:
        if option.startswith("cfgFile="):
            with suppress(OSError):
                settings += "\n" + Path(option.removeprefix("cfgFile=")).read_text(errors="replace")
    is_on = rf"^\s*{_BEEGFS_SETTING}\s*(=\s*(true|1)\b|$)"
    return re.search(is_on, settings, re.MULTILINE) is not None
