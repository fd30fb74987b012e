"""A working directory for one trial, in which the files of the driver's can still be read.

The trial's folder gets a link to each of the driver's files, for as long as an attempt runs. Small
folders are made anew, so that what a trial adds to them is its own too.
"""

from __future__ import annotations

import os
import shutil
from collections import deque
from contextlib import suppress
from itertools import islice
from pathlib import Path

from budwood.layout import Layout

_LARGEST_COPIED_FOLDER = 100
"""A folder with more entries is taken for data, and gets a single link."""
_MOST_LINKS = 1000
"""Once there are this many links, each further folder gets a single link."""
_CHANGED_BY_OTHERS = (".py", ".ipynb", ".log", ".out", ".err")
"""The user edits such files during a run, or the driver's output goes to them."""


class TrialDirectory:
    """The links and folders that one attempt has in the folder of its trial."""

    def __init__(self, folder: Path, shared_folder: str, layout: Layout) -> None:
        """`shared_folder` is the driver's working directory."""
        folder.mkdir(parents=True, exist_ok=True)
        self.path = os.path.realpath(folder)
        self._shared_folder = shared_folder
        self._run_folder = Path(os.path.realpath(layout.root))
        self._record_name = layout.record.name
        self._folders: list[str] = []
        self._targets: dict[str, str] = {}
        """The target of each link, by the link's path."""
        self._modification_times: dict[str, int] = {}
        """When each of the linked files was last written before this attempt."""

    def fill(self) -> None:
        """Link to all that the trial has no version of its own of."""
        waiting = deque([(self._shared_folder, self.path)])
        while waiting:
            source, destination = waiting.popleft()
            for entry in _entries(source):
                path = os.path.join(destination, entry.name)
                if not self._is_made_anew(entry) or os.path.islink(path) or os.path.isfile(path):
                    self._link(entry, path)
                    continue
                os.makedirs(path, exist_ok=True)
                self._folders.append(path)
                waiting.append((entry.path, path))

    def _is_made_anew(self, entry: os.DirEntry[str]) -> bool:
        if not entry.is_dir(follow_symlinks=False) or len(self._targets) >= _MOST_LINKS:
            return False
        if entry.name.startswith((".", "__")) or Path(entry).is_relative_to(self._run_folder):
            return False
        if len(self._folders) >= _LARGEST_COPIED_FOLDER:
            return False
        names = {inner.name for inner in _entries(entry.path, _LARGEST_COPIED_FOLDER + 1)}
        is_environment_or_run = not names.isdisjoint({"pyvenv.cfg", self._record_name})
        return len(names) <= _LARGEST_COPIED_FOLDER and not is_environment_or_run

    def _link(self, entry: os.DirEntry[str], path: str) -> None:
        with suppress(FileExistsError):
            os.symlink(entry.path, path)
        if _target_of(path) != entry.path:
            return
        self._targets[path] = entry.path
        is_hidden = entry.name.startswith(".")
        with suppress(OSError):
            if entry.is_file() and not is_hidden and not entry.name.endswith(_CHANGED_BY_OTHERS):
                self._modification_times[entry.path] = entry.stat().st_mtime_ns

    def before_write(self, path: str, overwrites: bool) -> None:
        """Give the trial a file of its own in place of a link, so that the driver's file stays."""
        folder, name = os.path.split(path)
        link = os.path.join(os.path.realpath(folder), name)
        target = self._targets.get(link)
        if target is None or _target_of(link) != target or not os.path.isfile(target):
            return
        os.unlink(link)
        if not overwrites:
            shutil.copyfile(target, link)

    def changed_file(self) -> str | None:
        """Returns the name of a linked file that has changed, as by a write through its link."""
        for target, modification_time in self._modification_times.items():
            with suppress(OSError):
                if os.stat(target).st_mtime_ns != modification_time:
                    return os.path.relpath(target, self._shared_folder)
        return None

    def clear(self) -> None:
        """Leave only what the trial has written."""
        for link, target in self._targets.items():
            if _target_of(link) == target:
                os.unlink(link)
        for folder in reversed(self._folders):
            with suppress(OSError):
                os.rmdir(folder)


def link_neighbours(folder: Path, shared_folder: str) -> None:
    """Make a path such as "../data" work in the trials' folders, which are inside `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    for entry in _entries(os.path.dirname(shared_folder), _MOST_LINKS):
        if not entry.name.isdigit():  # That is the name of a trial's folder.
            with suppress(FileExistsError):
                os.symlink(entry.path, folder / entry.name)


def unlink_neighbours(layout: Layout) -> None:
    """Remove the links of `link_neighbours`. No trial may be running."""
    for folder in (layout.trial_dir(0).parent, layout.scratch):
        for entry in _entries(str(folder)):
            if entry.is_symlink() and not entry.name.isdigit():
                with suppress(OSError):
                    os.unlink(entry)


def _entries(folder: str, most: int | None = None) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return list(islice(entries, most))
    except OSError:
        return []


def _target_of(link: str) -> str | None:
    try:
        return os.readlink(link)
    except OSError:
        return None
