"""Paths, copying and syncing files, and files that cannot be left behind."""

from __future__ import annotations

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NoReturn

AnyPath = str | os.PathLike[str]

_CANNOT_SYNC_A_FOLDER = (errno.EINVAL, errno.ENOTSUP, errno.EACCES, errno.EPERM, errno.EISDIR)


def anonymous_file() -> IO[bytes]:
    """A file with no name; on Linux, in memory."""
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("budwood"), "w+b")
    return tempfile.TemporaryFile()


def copy_path(source: Path, target: Path) -> None:
    """Copy a file, or a folder over whatever `target` already holds."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_dir():
        shutil.copytree(source, target, dirs_exist_ok=True)
    else:
        shutil.copy2(source, target)


def _raise(error: OSError) -> NoReturn:
    raise error


def walk(folder: Path) -> Iterator[tuple[Path, list[str]]]:
    """Each folder of a tree with the names of its files. Unlike `os.walk`, it hides no error."""
    for parent, _, names in os.walk(folder, onerror=_raise):
        yield Path(parent), names


def sync_file(path: Path) -> None:
    """Return once the file is on the disk, and so would survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_folder(folder: Path) -> None:
    """Sync a folder's list of names, on the systems that can."""
    try:
        sync_file(folder)
    except OSError as error:
        if error.errno not in _CANNOT_SYNC_A_FOLDER:
            raise


def sync_tree(folder: Path) -> None:
    for parent, names in walk(folder):
        for name in names:
            sync_file(parent / name)
        sync_folder(parent)
