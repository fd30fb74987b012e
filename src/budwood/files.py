"""Paths, and files that cannot be left behind."""

from __future__ import annotations

import os
import tempfile
from typing import IO

AnyPath = str | os.PathLike[str]


def anonymous_file() -> IO[bytes]:
    """A file with no name; on Linux, in memory."""
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("budwood"), "w+b")
    return tempfile.TemporaryFile()
