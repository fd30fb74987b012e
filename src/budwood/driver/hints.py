"""How the driver's messages name what the user can do next."""

from __future__ import annotations

from collections.abc import Callable

from msgspec import Struct


class Hints(Struct, frozen=True):
    """Phrases for a user of the Python interface. The command line gives its own phrases."""

    go_on: str = "make the same call again with path={path!r}"
    """How to continue the run."""
    repeats: str = "repeats="
    """How to run each configuration more than once."""
    retry: str = "retry_failed=True"
    """How to run the failed trials again."""
    rerun: str = "rerun_outdated=True"
    """How to run the trials of earlier revisions again."""
    error: str = "run.trials[{trial}].error"
    """Where to find a trial's error."""
    front: str = "run.front"
    """Where to find the Pareto front."""
    save_model: str | None = "pass it to bw.steps, as in bw.steps(10, model=model)"
    """How to have the model saved, or None if the trials cannot save one."""
    reword: Callable[[str], str] = str
    """Turns a sentence that names arguments of `bw.tune` into one for this user."""
