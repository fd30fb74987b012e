"""Sending requests to a run whose driver is in another process."""

from __future__ import annotations

import os
import time

from budwood.errors import BudwoodError
from budwood.files import AnyPath, write_atomically
from budwood.layout import Layout
from budwood.store import lock
from budwood.store.reader import snapshot
from budwood.store.schema import RunRecord, storage_errors
from budwood.validate import require_int

_POLL_SECONDS = 0.05


def resize(path: AnyPath, workers: int) -> None:
    """Ask a running job of `bw.train` to change to another number of workers.

    The call returns at once, and the workers join or leave between two batches. The request holds
    until the job's call of `bw.train` ends.

    Args:
        path: The job's run folder.
        workers: The new number of workers, which must lie in the range that the job was given.
    """
    workers = require_int("workers", workers)
    layout = Layout.at(path)
    run = _require_running(layout)
    if run.kind != "train":
        raise ValueError(f"the run at {layout.root} is a search, which sizes its trials itself")
    least, most = run.workers
    if not least <= workers <= most:
        raise ValueError(
            f"the run at {layout.root} has room for {least} to {most} workers, not {workers}"
        )
    # Several processes may ask at once, so each writes under a name of its own.
    temporary = layout.resize.with_name(f".resize-{os.urandom(4).hex()}")
    with storage_errors(layout, "write to"), write_atomically(layout.resize, temporary):
        temporary.write_text(str(workers))


def stop_run(path: AnyPath, wait: bool) -> None:
    """Ask the driver to save its trials and end. With `wait`, return only once it has ended."""
    layout = Layout.at(path)
    _require_running(layout)
    with storage_errors(layout, "write to"):
        layout.stop.touch()
        if not wait:
            return
        while lock.is_held(layout):
            layout.stop.touch()  # A driver that is just starting removes the file.
            time.sleep(_POLL_SECONDS)
        layout.stop.unlink(missing_ok=True)


def _require_running(layout: Layout) -> RunRecord:
    """Returns the record of a run, if a driver is running it."""
    with snapshot(layout) as reader:
        run = reader.run()
    if run is None or not lock.is_held(layout):
        raise BudwoodError(f"the run at {layout.root} is not running")
    if run.kind == "Tuner":
        raise BudwoodError(
            f"the run at {layout.root} belongs to a bw.Tuner, whose trials Budwood does not run. "
            "To stop the run, end the processes that ask for its trials: no told result is lost"
        )
    return run
