"""Sending a folder between the run folder and a host's scratch folder, in either direction."""

from __future__ import annotations

import os
import shutil
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from budwood.backends.cluster.messages import (
    FileChunk,
    FolderEnd,
    FolderEntry,
    FolderMessage,
    Subfolder,
    Symlink,
)
from budwood.checkpoints.manifest import MANIFEST
from budwood.files import StagedPath
from budwood.layout import Layout
from budwood.protocol.events import AttemptEnded, AttemptEvent, CheckpointSaved, StepReported
from budwood.protocol.records import CheckpointRecord

_FILE_CHUNK_BYTES = 1 << 20


class FileVersion(NamedTuple):
    """The facts that show whether a file has changed."""

    size: int
    modified_ns: int


Listing = dict[str, FileVersion]
"""Everything in a folder, by its relative path. A subfolder comes before its contents."""
_SUBFOLDER_VERSION = FileVersion(0, 0)


def checkpoint_of(event: AttemptEvent) -> CheckpointRecord | None:
    """Returns the checkpoint that the event announces, if it announces any."""
    if isinstance(event, StepReported | CheckpointSaved | AttemptEnded):
        return event.checkpoint
    return None


def has_all_parts(folder: Path, checkpoint: CheckpointRecord) -> bool:
    """Compare the sizes of a checkpoint's files. Checksums are compared only when it is read."""
    try:
        for part in checkpoint.parts:
            if (folder / part.name).stat().st_size != part.size:
                return False
        return (folder / MANIFEST).exists()
    except OSError:
        return False


def list_folder(folder: Path) -> Listing:
    """List the files, symbolic links and subfolders in a folder, at any depth."""
    listing: Listing = {}
    for parent, subfolders, files in os.walk(folder):
        for name in (*subfolders, *files):
            path = Path(parent, name)
            try:
                status = path.lstat()
            except OSError:  # The trial may remove files at any time.
                continue
            relative_path = str(path.relative_to(folder))
            if stat.S_ISDIR(status.st_mode):
                listing[relative_path] = _SUBFOLDER_VERSION
            elif stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode):
                listing[relative_path] = FileVersion(status.st_size, status.st_mtime_ns)
    return listing


def read_entries(folder: Path, names: Iterable[str]) -> Iterator[FolderEntry]:
    """Yield the messages that carry these entries of a folder.

    A file that has gone in the meantime is left out, and a file that keeps growing is cut short.
    """
    for name in names:
        with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            yield from _read_entry(folder, name)


def _read_entry(folder: Path, name: str) -> Iterator[FolderEntry]:
    path = folder / name
    status = path.lstat()
    encoded_name = os.fsencode(name)
    if stat.S_ISDIR(status.st_mode):
        yield Subfolder(encoded_name)
    elif stat.S_ISLNK(status.st_mode):
        target = path.readlink()
        if target.is_relative_to(folder):  # The folder has another path at the receiver.
            target = Path(os.path.relpath(target, path.parent))
        yield Symlink(encoded_name, bytes(target))
    else:
        # The receiver opens the file once for each chunk, so the file must be writable.
        mode = stat.S_IMODE(status.st_mode) | stat.S_IWUSR
        with open(path, "rb") as file:
            # An empty file needs a chunk too.
            for _ in range(0, max(status.st_size, 1), _FILE_CHUNK_BYTES):
                yield FileChunk(encoded_name, mode, file.read(_FILE_CHUNK_BYTES))


def read_folder(layout: Layout, folder: str) -> Iterator[FolderMessage]:
    """Yield the messages that carry a whole folder, which is given relative to the run folder."""
    path = layout.root / folder
    yield from read_entries(path, list_folder(path))
    yield FolderEnd(folder)


class FolderReceiver:
    """Writes the folders that arrive on one connection.

    Entries are staged until their `FolderEnd` comes. So a new folder appears all at once, and so
    does each file that joins an existing folder.
    """

    def __init__(self, layout: Layout) -> None:
        self._root = layout.root
        self._staged = StagedPath(layout.scratch / f"incoming-{os.urandom(4).hex()}")

    def receive(self, message: FolderMessage) -> None:
        if isinstance(message, FolderEnd):
            self._finish(message)
        else:
            self._stage(message)

    def discard_unfinished(self) -> None:
        """Remove what has come of a folder whose end will never come."""
        self._staged.discard()

    def _stage(self, entry: FolderEntry) -> None:
        path = self._staged.path / os.fsdecode(entry.name)
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(entry, Subfolder):
            path.mkdir(exist_ok=True)
        elif isinstance(entry, Symlink):
            path.symlink_to(os.fsdecode(entry.target))
        else:
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, entry.mode)
            with open(descriptor, "ab") as file:
                file.write(entry.data)

    def _finish(self, end: FolderEnd) -> None:
        target = self._root / end.folder
        for name in sorted(end.removed, reverse=True):
            _remove(target / os.fsdecode(name))
        if not self._staged.path.exists():
            return
        if target.exists():
            self._merge_into(target)
        else:
            target.parent.mkdir(parents=True, exist_ok=True)
            self._staged.publish(target)

    def _merge_into(self, folder: Path) -> None:
        for name in list_folder(self._staged.path):
            source = self._staged.path / name
            target = folder / name
            if _is_folder(source) != _is_folder(target):
                _remove(target)
            if _is_folder(source):
                target.mkdir(exist_ok=True)
            else:
                StagedPath(source).publish(target)
        self._staged.discard()


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _remove(path: Path) -> None:
    with suppress(FileNotFoundError, NotADirectoryError):
        if _is_folder(path):
            shutil.rmtree(path)
        else:
            path.unlink()
