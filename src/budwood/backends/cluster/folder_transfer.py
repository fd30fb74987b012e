"""Sending a folder between the run folder and a host's scratch folder, either way."""

from __future__ import annotations

import os
import shutil
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from budwood.backends.cluster.messages import Piece, Whole
from budwood.checkpoints.manifest import MANIFEST
from budwood.files import StagedPath
from budwood.layout import Layout
from budwood.protocol.records import CheckpointRecord

Listing = dict[str, tuple[int, int]]
"""The size and time of each file. A subfolder has zeros."""
_PIECE = 1 << 20


def listing(folder: Path) -> Listing:
    found: Listing = {}
    for parent, subfolders, files in os.walk(folder):
        for name in (*subfolders, *files):
            with suppress(OSError):
                facts, own = os.lstat(path := Path(parent, name)), str(path.relative_to(folder))
                if stat.S_ISDIR(facts.st_mode):
                    found[own] = 0, 0
                elif stat.S_ISREG(facts.st_mode) or stat.S_ISLNK(facts.st_mode):
                    found[own] = facts.st_size, facts.st_mtime_ns
    return found


def is_whole(folder: Path, checkpoint: CheckpointRecord) -> bool:
    """By the sizes. Checksums are compared when it is read."""
    with suppress(OSError):
        sizes_agree = all((folder / p.name).stat().st_size == p.size for p in checkpoint.parts)
        return sizes_agree and (folder / MANIFEST).exists()
    return False


def pieces(folder: Path, names: Iterable[str]) -> Iterator[Piece]:
    """A file that has gone in the meantime is left out, and one that grows is cut short."""
    for name in names:
        with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            facts, own = os.lstat(path := folder / name), os.fsencode(name)
            mode = stat.S_IMODE(facts.st_mode) | stat.S_IWUSR
            if stat.S_ISDIR(facts.st_mode):
                yield Piece(own, mode, None)
            elif stat.S_ISLNK(facts.st_mode):
                if (goal := path.readlink()).is_relative_to(folder):
                    goal = Path(os.path.relpath(goal, path.parent))
                yield Piece(own, mode, bytes(goal), is_link=True)
            else:
                with open(path, "rb") as file:
                    for _ in range(0, facts.st_size or 1, _PIECE):
                        yield Piece(own, mode, file.read(_PIECE))


def whole_folder(layout: Layout, folder: str) -> Iterator[Piece | Whole]:
    yield from pieces(layout.root / folder, listing(layout.root / folder))
    yield Whole(folder)


class Inbox:
    """A new folder appears all at once, and so does each file that joins an old one."""

    def __init__(self, layout: Layout) -> None:
        self._root = layout.root
        self._staged = StagedPath(layout.scratch / f"incoming-{os.urandom(4).hex()}")

    def add(self, piece: Piece) -> None:
        path = self._staged.path / os.fsdecode(piece.name)
        (path if piece.data is None else path.parent).mkdir(parents=True, exist_ok=True)
        if piece.data is not None and piece.is_link:
            path.symlink_to(os.fsdecode(piece.data))
        elif piece.data is not None:
            with open(os.open(path, os.O_WRONLY | os.O_CREAT, piece.mode), "ab") as file:
                file.write(piece.data)

    def finish(self, whole: Whole) -> None:
        target = self._root / whole.folder
        for name in sorted(whole.removed, reverse=True):
            _remove(target / os.fsdecode(name))
        if not self._staged.path.exists():
            return
        if not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            self._staged.publish(target)
            return
        for own in listing(self._staged.path):
            source, path = self._staged.path / own, target / own
            if _is_folder(source) != _is_folder(path):
                _remove(path)
            path.mkdir(exist_ok=True) if _is_folder(source) else source.replace(path)
        self.abandon()

    def abandon(self) -> None:
        self._staged.discard()


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _remove(path: Path) -> None:
    with suppress(FileNotFoundError, NotADirectoryError):
        shutil.rmtree(path) if _is_folder(path) else path.unlink()
