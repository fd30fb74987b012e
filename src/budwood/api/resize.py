"""Resizing a job from outside."""

from __future__ import annotations

import os
from pathlib import Path

from budwood.errors import BudwoodError, whole
from budwood.layout import Layout
from budwood.store import lock
from budwood.store.reader import snapshot
from budwood.store.schema import storage_errors


def resize(path: str | os.PathLike[str], workers: int) -> None:
    """Ask the job of `bw.train` that is running in `path` to go on with this many workers.

    It returns at once, and the workers come or go between two batches. The number must lie in the
    range that the job was given, and holds until its driver ends.
    """
    layout, workers = Layout(Path(path).expanduser().absolute()), whole("workers", workers)
    with snapshot(layout) as reader:
        run = reader.run()
    if run is None or not lock.is_held(layout):
        raise BudwoodError(f"no driver is running the run at {layout.root}")
    if run.kind != "train":
        raise ValueError(f"the run at {layout.root} is a search, which sizes its trials itself")
    if not run.workers[0] <= workers <= run.workers[1]:
        raise ValueError(
            f"the run at {layout.root} has room for {run.workers[0]} to {run.workers[1]} workers, "
            f"not {workers}"
        )
    aside = layout.resize.with_name(f".resize-{os.urandom(4).hex()}")
    with storage_errors(layout, "write to"):
        aside.write_text(str(workers))
        aside.replace(layout.resize)
