"""The faults that happen inside a run's own processes: errors of the user's code, and I/O errors.

The harness asks for each by making a file in a folder that is not on the run's disk.
"""

import errno
import os
import random
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

FOLDER = "CHAOS_FOLDER"
"""The environment variable that names that folder."""
PLACES = ("at-the-top", "above-the-batches", "in-a-batch", "after-the-loop")
IO_ERROR = "an injected I/O error"
_ERRNOS = (errno.EIO, errno.ESTALE, errno.EMFILE)
_FILE_EVENTS = frozenset({"open", "os.rename", "os.mkdir", "os.link", "os.scandir"})


class Typo(Exception):
    """The user's mistake."""


def note(kind):
    with open(Path(os.environ[FOLDER], "diary"), "a") as diary:
        diary.write(f"{kind}\n")


def mistake(place):
    """Raises for as long as the harness wants the user's code to be wrong at this place."""
    if Path(os.environ[FOLDER], f"typo-{place}").exists():
        note("typo")
        raise Typo(place)


@cache
def allow_io_errors():
    """From now on, a file operation on a checkpoint fails if it can claim one of the tokens."""
    tokens = Path(os.environ[FOLDER], "tokens")

    def hook(event, arguments):
        if event not in _FILE_EVENTS or "/run/checkpoints/" not in (path := str(arguments[0])):
            return
        kind = "write" if ".partial" in path else "read"
        if os.getpid() == int(os.environ["CHAOS_DRIVER"]):
            kind = "driver"
        for token in tokens.glob(f"{kind}-*"):
            with suppress(FileNotFoundError):
                token.unlink()
                note("io")
                raise OSError(random.SystemRandom().choice(_ERRNOS), IO_ERROR, path)

    sys.addaudithook(hook)
