"""What to do next, in the words of Python. The command line has its own."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Hints:
    go_on: str = "make the same call again with path={path!r}"
    repeats: str = "repeats="
    retry: str = "retry_failed=True"
    error: str = "run.trials[{trial}].error"
    front: str = "run.front"
