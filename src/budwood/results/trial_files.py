"""Listing the files in a trial's own folder."""

from __future__ import annotations

import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from budwood.trial.metrics import clean

MOST_NAMES = 100
_AND_MORE = "..."


def walk_files(folder: Path) -> Iterator[str]:
    """Yield the path of each file under the folder, relative to that folder.

    A folder's own files come first, by name. Links to other folders are not followed.
    """
    for parent, folders, files in os.walk(folder):
        folders.sort()
        relative = Path(parent).relative_to(folder)
        for name in sorted(files):
            yield (relative / name).as_posix()


def file_names(folder: Path) -> list[str]:
    """Return the names for a table or a page. If there are too many, the last entry says so."""
    names = [clean(name) for name in islice(walk_files(folder), MOST_NAMES + 1)]
    if len(names) > MOST_NAMES:
        names[-1] = _AND_MORE
    return names
