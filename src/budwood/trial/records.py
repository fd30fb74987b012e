"""`bw.records`, which inside a trial also tells the driver which files the trial reads."""

from __future__ import annotations

import os
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from weakref import WeakKeyDictionary

from budwood.data.files import records as record_files
from budwood.files import AnyPath
from budwood.trial import calls
from budwood.trial.session import Session

_told: WeakKeyDictionary[Session, dict[tuple[str, ...], str]] = WeakKeyDictionary()
"""For each attempt, the checksum that the driver has been told for each list of paths."""


def records(
    path: AnyPath | Iterable[AnyPath],
    *,
    columns: record_files.Columns | None = None,
) -> record_files.Records:
    """Open CSV, Parquet or `.npy` files as a data set that need not fit into memory.

    A batch of the records is a dict of columns, or an array for a plain `.npy` file. Numbers come
    as tensors if torch has been imported, and text comes as a list. A column of bags, which has any
    number of values in each record, comes as a list of lists.

    Args:
        path: A file, a folder of files, or a list of files and folders.
        columns: The names of the columns to read, or a dict that gives each name the type `int`,
            `float` or `str`. The type of a column of bags is `list[str]` or `list[int]`. For cells
            such as "Action|Comedy", give the separator too: `(list[str], "|")`.

    >>> import budwood as bw, pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = pathlib.Path(folder, "a.csv").write_text("name;size\\nAsh;1,5\\nElm;2\\n")
    ...     batch = bw.records(folder)[:]
    >>> batch["name"], batch["size"].tolist()
    (['Ash', 'Elm'], [1.5, 2.0])
    """
    paths = record_files.as_paths(path)
    data = record_files.records(paths, columns=columns)
    session = calls.current()
    if session is None or session.parts.is_in_forked_child:
        return data
    # Files in the run folder are something that a trial has made, and not its input.
    # A trial that works in its own folder reaches its input through links.
    run_folder = session.parts.job.layout.root.resolve()
    if not any(Path(each).resolve().is_relative_to(run_folder) for each in paths):
        _tell_driver(session, tuple(map(os.fspath, paths)), data.checksum())
    return data


def _tell_driver(session: Session, paths: tuple[str, ...], checksum: str) -> None:
    """A data set may open its files for each sample, and on a thread that the trial waits for."""
    told = _told.setdefault(session, {})
    if told.get(paths) == checksum:
        return
    told[paths] = checksum
    report = partial(session.parts.driver.report_records, paths, checksum)
    if not session.lock.acquire(blocking=False):
        session.at_return.append(report)
        return
    try:
        report()
    finally:
        session.lock.release()
