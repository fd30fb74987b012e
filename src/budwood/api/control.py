"""Asking things of a run that another process drives."""

from __future__ import annotations

import os
import time

from budwood.errors import BudwoodError
from budwood.files import write_atomically
from budwood.layout import Layout
from budwood.store import lock
from budwood.store.reader import snapshot
from budwood.store.schema import RunRecord, storage_errors
from budwood.validate import require_int


def _driven(path: str | os.PathLike[str]) -> tuple[Layout, RunRecord]:
    layout = Layout.at(path)
    with snapshot(layout) as reader:
        run = reader.run()
    if run is None or run.kind == "Tuner" or not lock.is_held(layout):
        raise BudwoodError(f"no driver is running the run at {layout.root}")
    return layout, run


def resize(path: str | os.PathLike[str], workers: int) -> None:
    """Ask the job of `bw.train` that is running in `path` to go on with this many workers.

    It returns at once, and the workers come or go between two batches. The number must lie in the
    range that the job was given, and holds until its driver ends.
    """
    workers, (layout, run) = require_int("workers", workers), _driven(path)
    if run.kind != "train":
        raise ValueError(f"the run at {layout.root} is a search, which sizes its trials itself")
    if not run.workers[0] <= workers <= run.workers[1]:
        raise ValueError(
            f"the run at {layout.root} has room for {run.workers[0]} to {run.workers[1]} workers, "
            f"not {workers}"
        )
    temporary = layout.resize.with_name(f".resize-{os.urandom(4).hex()}")
    with storage_errors(layout, "write to"), write_atomically(layout.resize, temporary):
        temporary.write_text(str(workers))


def stop_run(path: str | os.PathLike[str], wait: bool) -> None:
    """Have the driver save its trials and end."""
    layout, _ = _driven(path)
    with storage_errors(layout, "write to"):
        layout.stop.touch()
        while wait and lock.is_held(layout):
            layout.stop.touch()  # A driver that is just starting clears it away.
            time.sleep(0.05)
        if wait:
            layout.stop.unlink(missing_ok=True)
