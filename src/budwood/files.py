"""Helpers for files and folders: writing them atomically, copying them and syncing them."""

from __future__ import annotations

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

from budwood.system import disk

AnyPath = str | os.PathLike[str]

PARTIAL = ".partial"
"""The suffix that the name of a file or folder has until all of it is written."""

_FOLDER_SYNC_UNSUPPORTED = (errno.EINVAL, errno.ENOTSUP, errno.EACCES, errno.EPERM, errno.EISDIR)


class StagedPath:
    """A file or folder that is written under a temporary name, and renamed once it is whole.

    A reader of the final name never sees half of the content, even if the writer is killed.
    Nothing is synced here: see `sync_tree` for what must also survive a power cut.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        """The temporary name, which must be on the same file system as the final name."""

    @classmethod
    def beside(cls, target: Path) -> StagedPath:
        """Stage in the folder of `target`, under its name with the suffix `PARTIAL`."""
        return cls(target.with_name(target.name + PARTIAL))

    def publish(self, target: Path) -> None:
        """Give the content its final name. A file that already has this name is replaced."""
        disk.replace(self.path, target)

    def discard(self) -> None:
        """Remove whatever has been written and not published. Errors are ignored."""
        if os.path.isdir(self.path):
            shutil.rmtree(self.path, ignore_errors=True)
        else:
            with suppress(OSError):
                self.path.unlink()


@contextmanager
def write_atomically(target: Path, temporary: Path | None = None) -> Iterator[Path]:
    """Yield a temporary path to write to, which becomes `target` if the block succeeds."""
    staged = StagedPath.beside(target) if temporary is None else StagedPath(temporary)
    try:
        yield staged.path
        staged.publish(target)
    except BaseException:
        staged.discard()
        raise


def shortest_form(path: Path) -> Path:
    """Returns the path for a message: relative, if it is inside the working directory."""
    with suppress(ValueError, OSError):  # The working directory may have been removed.
        return path.relative_to(Path.cwd())
    return path


def copy_path(source: Path, target: Path) -> None:
    """Copy a file or a folder. A folder is merged into whatever `target` already holds."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_dir():
        shutil.copytree(source, target, copy_function=disk.copy_file, dirs_exist_ok=True)
    else:
        disk.copy_file(source, target)


def _raise(error: OSError) -> NoReturn:
    raise error


def walk(folder: Path) -> Iterator[tuple[Path, list[str]]]:
    """Yield each folder of a tree with the names of its files. Unlike `os.walk`, hide no error."""
    for parent, _, names in os.walk(folder, onerror=_raise):
        yield Path(parent), names


def sync_file(path: Path) -> None:
    """Wait until the drive has the file. After `disk.flush_drive`, it survives a power cut."""
    disk.sync(path)


def sync_folder(folder: Path) -> None:
    """Sync a folder's list of names, on the file systems that support this."""
    try:
        sync_file(folder)
    except OSError as error:
        if error.errno not in _FOLDER_SYNC_UNSUPPORTED:
            raise


def sync_tree(folder: Path) -> None:
    """Sync a folder, and every file and folder in it."""
    for parent, names in walk(folder):
        for name in names:
            sync_file(parent / name)
        sync_folder(parent)
