"""Limiting the size of trials' logs, and quoting the logs in errors."""

from __future__ import annotations

import os
from contextlib import suppress

from budwood import limits
from budwood.layout import Layout
from budwood.protocol.events import AttemptEnded

KEPT_BYTES = 1_000_000
"""How much of its beginning, and how much of its end, a log keeps when it is cut."""
_QUOTED_BYTES = 4000
_QUOTED_LINES = 20


def add_tail(ended: AttemptEnded, layout: Layout) -> None:
    """Quote the end of the process's log in its error, and add the error to the log."""
    tail = layout.read_log(ended.trial, -_QUOTED_BYTES, ended.process_number)
    lines = tail.rstrip().split("\n")[-_QUOTED_LINES:]
    _append_error(ended, layout.log(ended.trial, ended.process_number))
    if any(lines):
        quotation = "\n".join(["The end of its log:", *(f"  {line}" for line in lines)])
        ended.error = f"{ended.error}\n\n{quotation}" if ended.error else quotation


def _append_error(ended: AttemptEnded, path: str) -> None:
    with suppress(OSError), open(path, "a", encoding="utf-8", errors="replace", newline="") as log:
        # A plain kill is left out, or the error of each kill would quote all the earlier kills.
        if ended.error or ended.outcome != "lost":
            print(ended.error or ended.reason, file=log)


def limit_size(path: str) -> None:
    """Cut the middle out of a log that is over the limit.

    A worker only ever appends to its log, so it can go on writing meanwhile.
    """
    with suppress(OSError):
        size = os.stat(path).st_size
        if size <= limits.LOG_BYTES:
            return
        with open(path, "a+b") as log:
            log.seek(size - KEPT_BYTES)
            tail = log.read()[-KEPT_BYTES:]
            log.truncate(KEPT_BYTES)
            note = f"\n[Budwood cut this log here: it grew past {limits.LOG_BYTES:,} bytes]\n"
            log.write(note.encode() + tail)
