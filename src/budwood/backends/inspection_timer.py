"""Timing the periodic checks of a backend."""

from __future__ import annotations

import time

INSPECTION_INTERVAL = 0.2
"""The seconds between two inspections."""
_STALL_SECONDS = 0.5
"""An inspection that is later than this shows that the process itself was held up."""


class InspectionTimer:
    """Says when to check the things that no socket reports, such as memory use and silence."""

    def __init__(self) -> None:
        self._next_due: float | None = None
        self.stalled_seconds = 0.0
        """How long this process was held up before the current inspection, as by Ctrl-Z."""

    def is_due(self) -> bool:
        """Returns whether it is time to inspect. If so, the next interval begins."""
        now = time.monotonic()
        due = self._next_due
        if due is not None and now < due:
            return False
        if due is not None and now > due + _STALL_SECONDS:
            self.stalled_seconds = now - due + INSPECTION_INTERVAL
        else:
            self.stalled_seconds = 0
        self._next_due = now + INSPECTION_INTERVAL
        return True
