"""Trials' logs: bounding them, and quoting them in errors."""

from __future__ import annotations

import os
from contextlib import suppress

from budwood import limits
from budwood.layout import Layout
from budwood.protocol.events import AttemptEnded

_TAIL_BYTES = 4000
_TAIL_LINES = 20
KEPT_BYTES = 1_000_000


def add_tail(ended: AttemptEnded, layout: Layout) -> None:
    """Quote the end of the log in the error, and then add the error to the log."""
    tail = (
        layout.read_log(ended.trial, -_TAIL_BYTES, ended.process_number)
        .rstrip()
        .split("\n")[-_TAIL_LINES:]
    )
    with (
        suppress(OSError),
        open(layout.log(ended.trial, ended.process_number), "a", errors="replace") as log,
    ):
        if ended.error or ended.outcome != "lost":  # Or each kill would quote all the earlier ones.
            print(ended.error or ended.reason, file=log)
    if any(tail):
        quoted = "\n".join(["The end of its log:", *(f"  {line}" for line in tail)])
        ended.error = f"{ended.error}\n\n{quoted}" if ended.error else quoted


def limit_size(path: str) -> None:
    """Cut the middle out of a log that is over the limit. Its writer appends, so it can go on."""
    with suppress(OSError):
        if (size := os.stat(path).st_size) > limits.LOG_BYTES:
            with open(path, "a+b") as log:
                log.seek(size - KEPT_BYTES)
                tail = log.read()[-KEPT_BYTES:]
                log.truncate(KEPT_BYTES)
                note = f"\n[Budwood cut this log here: it grew past {limits.LOG_BYTES:,} bytes]\n"
                log.write(note.encode() + tail)
