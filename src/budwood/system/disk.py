"""Syncing, renaming, copying and locking files, where systems differ in how that is done."""

from __future__ import annotations

import errno
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path, PurePath
from typing import IO, TypeVar
from urllib.parse import quote_from_bytes

_T = TypeVar("_T")

_PAUSES_BETWEEN_TRIES = (0.001, 0.01, 0.05, 0.1, 0.25, 0.5, 1, 2)
"""The seconds for which Windows is given to close a file that is in the way."""
_FULL_SYNC_UNSUPPORTED = (errno.EINVAL, errno.ENOTSUP, errno.ENOTTY, errno.EACCES, errno.EPERM)


def anonymous_file() -> IO[bytes]:
    """Open a file that has no name, and so cannot be left behind. On Linux it is in memory."""
    if hasattr(os, "memfd_create"):  # A Python that was built for an old Linux lacks this too.
        return open(os.memfd_create("budwood"), "w+b")
    return tempfile.TemporaryFile()


def open_or_create(path: Path | str) -> IO[bytes]:
    """Open a file for reading and writing, and keep what it holds.

    Plain `os.open` would give text mode on Windows, which cuts off a last byte of 26 (Ctrl-Z).
    """
    return open(path, "r+b", opener=lambda name, flags: os.open(name, flags | os.O_CREAT, 0o666))


def sync(path: Path) -> None:
    """Hand a file, or the names in a folder, to the drive. See also `flush_drive`."""
    if sys.platform == "win32":
        # Windows syncs only a file that is open for writing, and cannot open a folder.
        if not path.is_dir():
            with _once_closed(lambda: path.open("r+b")) as file:
                os.fsync(file.fileno())
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def flush_drive(folder: Path) -> None:
    """Wait until all that has been synced to a folder's drive would survive a power cut.

    Only macOS leaves synced data in the drive's cache. Emptying that cache is slow, so it is done
    once after many syncs.
    """
    if sys.platform == "darwin":
        import fcntl

        try:
            descriptor = os.open(folder, os.O_RDONLY)
            try:
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            finally:
                os.close(descriptor)
        except OSError as error:
            if error.errno not in _FULL_SYNC_UNSUPPORTED:  # A network share has no such call.
                raise


def replace(source: Path, target: Path) -> None:
    """Rename a file or a folder, in place of any file of the new name."""
    _once_closed(lambda: source.replace(target))


def _once_closed(action: Callable[[], _T]) -> _T:
    """Windows refuses an action on a file that is open elsewhere, as in a virus scanner."""
    if sys.platform == "win32":
        for pause in _PAUSES_BETWEEN_TRIES:
            with suppress(PermissionError):
                return action()
            time.sleep(pause)
    return action()


def copy_file(source: Path | str, target: Path | str) -> None:
    """Copy a file with its permissions, except on Windows.

    Windows can neither sync nor remove a file that is read-only.
    """
    if sys.platform == "win32":
        shutil.copyfile(source, target)
    else:
        shutil.copy2(source, target)


def try_to_lock(descriptor: int) -> bool:
    """Lock a file for this process, until it closes the file or dies. False if another has it."""
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EAGAIN):
            raise
        return False
    return True


def unlock_before_closing(descriptor: int) -> None:
    """Windows may take its time to free the lock of a file that is merely closed."""
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(descriptor, msvcrt.LK_UNLCK, 1)


def sqlite_uri(path: PurePath, mode: str) -> str:
    r"""Returns the URI by which SQLite opens a database, with `mode` as "ro" or "rw".

    SQLite takes no host's name in a URI, so the server of a Windows share goes into the path.

    >>> from pathlib import PureWindowsPath
    >>> sqlite_uri(PureWindowsPath(r"\\server\share\a run\record.sqlite"), "ro")
    'file:////server/share/a%20run/record.sqlite?mode=ro'
    """
    location = path.as_posix()
    if not location.startswith("/"):  # It begins with the letter of a drive.
        location = f"/{location}"
    return f"file://{quote_from_bytes(os.fsencode(location), safe='/:')}?mode={mode}"
