"""Putting the death of a worker into words."""

from __future__ import annotations

import linecache
import re
import signal

from budwood.protocol.events import Outcome
from budwood.trial.tracebacks import PACKAGE

_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')


def cause(code: int) -> tuple[Outcome, str]:
    """`code` is an exit status, or a signal's number with a minus."""
    if code >= 0:
        return "error", f"its process exited with status {code} in mid-trial"
    name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
    if -code == signal.SIGKILL:
        return "lost", f"its process was killed by {name}, as happens when memory runs out"
    if -code in _FROM_OUTSIDE:
        return "lost", f"its process was killed by {name}"
    return "error", f"its process crashed with {name}"


def readable_stacks(dump: str) -> str | None:
    """A dump by faulthandler, turned into tracebacks of the user's own code."""
    stacks = []
    for block in dump.split("\n\n"):
        lines: list[str] = []
        for file, number, function in _FRAME.findall(block):
            if file.startswith(PACKAGE):
                if (
                    function == "_call"
                ):  # Above it is only the worker, or the driver it forked from.
                    break
                continue
            source = linecache.getline(file, int(number)).strip()
            lines.insert(0, f'  File "{file}", line {number}, in {function}\n    {source}'.rstrip())
        if lines:
            stacks.append("\n".join(["Stack (most recent call last):", *lines]))
    return "\n\n".join(reversed(stacks)) or None
