"""Programs that run as on macOS or on Windows: for real on that system, and imitated on Linux."""

import sys
import tempfile
from pathlib import Path

import pytest

_MACOS_TEMPORARY_FOLDER_BYTES = 48
"""This is the length of /var/folders/xx/xxxxxxxxxxxxxxxxxxxxxxxxxxxxxx/T."""


def _imitate(name, platform, monkeypatch):
    """Returns whether the system is imitated, and not real. Skips the test on a third system."""
    if sys.platform == platform:
        return False
    if sys.platform != "linux":
        pytest.skip(f"only Linux can imitate {name}")
    monkeypatch.setenv("TEST_IMITATED_SYSTEM", name)
    return True


@pytest.fixture
def macos(scripts, monkeypatch):
    """Starts programs like `scripts`, but as on macOS."""
    if not _imitate("macos", "darwin", monkeypatch):
        yield scripts
        return
    with tempfile.TemporaryDirectory(dir="/tmp") as parent:
        folder = Path(f"{parent}/".ljust(_MACOS_TEMPORARY_FOLDER_BYTES, "x"))
        folder.mkdir()
        monkeypatch.setenv("TMPDIR", str(folder))
        yield scripts


@pytest.fixture
def windows(scripts, monkeypatch):
    """Starts programs like `scripts`, but as on Windows."""
    _imitate("windows", "win32", monkeypatch)
    return scripts
