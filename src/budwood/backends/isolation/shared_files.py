"""Noticing that several trials overwrite one file, and so may read each other's models."""

from __future__ import annotations

import os
from hashlib import blake2b

from budwood.layout import Layout

_MOST_WARNINGS = 3
"""A host names this many files. Trials that fill a shared folder would otherwise name thousands."""


class SharedFiles:
    """Remembers which trial was the first to write each file, for all the workers of a host."""

    def __init__(self, notes_folder: str, working_folder: str, layout: Layout) -> None:
        """`notes_folder` is a private folder that the workers share."""
        self._notes_folder = notes_folder
        self._working_folder = os.path.realpath(working_folder)
        self._run_folder = os.path.realpath(layout.root)

    def warning_for(self, path: str, trial: int) -> str | None:
        """Note that the trial overwrites the file. Returns a warning if another trial has too."""
        real_path = os.path.realpath(path)
        if not self._is_watched(path, real_path):
            return None
        key = blake2b(os.fsencode(real_path), digest_size=12).hexdigest()
        if self._claim(f"writer-{key}", str(trial)):
            return None
        if not any(self._claim(f"warning-{number}", key) for number in range(_MOST_WARNINGS)):
            return None
        name = os.path.relpath(real_path, self._working_folder)
        cure = "Write it under bw.context().dir"
        if os.getcwd() == self._working_folder and not name.startswith(os.pardir):
            cure += ', or give each trial its own working directory with working_dir="trial"'
        return f"another trial writes {name!r} too, so one may read the other's file. {cure}"

    def _is_watched(self, path: str, real_path: str) -> bool:
        if os.path.exists(real_path) and not os.path.isfile(real_path):
            return False
        if not os.path.isabs(path):
            return not _is_inside(real_path, os.getcwd()) or not self._is_in_run_folder(os.getcwd())
        # Libraries make a relative path absolute. They keep their caches elsewhere, or hidden.
        if not _is_inside(real_path, self._working_folder) or self._is_in_run_folder(real_path):
            return False
        inner_path = real_path.removeprefix(self._working_folder)
        return not any(mark in inner_path for mark in ("/.", "/__pycache__/", "-packages/"))

    def _is_in_run_folder(self, path: str) -> bool:
        return _is_inside(path, self._run_folder)

    def _claim(self, name: str, owner: str) -> bool:
        """Returns False if the name has another owner. A link gets name and content in one step."""
        note = f"{self._notes_folder}/{name}"
        try:
            os.symlink(owner, note)
        except FileExistsError:
            return os.readlink(note) == owner
        return True


def _is_inside(path: str, folder: str) -> bool:
    return path.startswith(folder + os.sep)
