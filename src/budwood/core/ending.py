"""Why a run ends."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from budwood.protocol.records import TrialRecord

_WEIGHTS = {"scheduler": 1, "broken": 2, "storage": 3}


@dataclass(frozen=True)
class Ending:
    kind: Literal["finished", "seconds", "scheduler", "interrupted", "broken", "storage"]
    reason: str
    culprit: TrialRecord | None = None

    def outranks(self, other: Ending) -> bool:
        """Whether this replaces a reason that came earlier."""
        return _WEIGHTS.get(self.kind, 0) > _WEIGHTS.get(other.kind, 0)

    @property
    def is_final(self) -> bool:
        """The run has done what it was asked to, so a trial with no state has no future."""
        return self.kind in ("finished", "seconds", "scheduler")
