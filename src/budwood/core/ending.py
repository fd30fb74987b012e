"""Why a run ends."""

from __future__ import annotations

from enum import Enum, StrEnum, auto

from msgspec import Struct

from budwood.protocol.events import Interrupted
from budwood.protocol.records import TrialRecord


class EndKind(StrEnum):
    """The ways in which a run can end. These values are the format on disk."""

    FINISHED = "finished"
    """No work is left, or a budget of trials or steps is spent."""
    OUT_OF_TIME = "seconds"
    SCHEDULER = "scheduler"
    """A scheduler ended the whole run, as `bw.Target` does."""
    INTERRUPTED = "interrupted"
    BROKEN = "broken"
    """The function seems to fail whatever it is given."""
    STORAGE = "storage"
    """The run folder or a checkpoint cannot be used."""


class EndCause(Enum):
    """The finer causes of an ending that some code tells apart."""

    SPACE_USED_UP = auto()
    ASKED_TO_STOP = auto()
    POPULATION_STRANDED = auto()
    OTHER = auto()


_PRIORITIES = {EndKind.SCHEDULER: 1, EndKind.BROKEN: 2, EndKind.STORAGE: 3}
"""The kinds that override an earlier ending. All other kinds have priority 0."""


class Ending(Struct, frozen=True):
    """Why a run ends: a kind and a cause for the code, and a text for the user."""

    kind: EndKind
    reason: str
    culprit: TrialRecord | None = None
    """If the function is broken: the trial whose error is shown to the user."""
    cause: EndCause = EndCause.OTHER

    @classmethod
    def space_used_up(cls) -> Ending:
        return cls(EndKind.FINISHED, "the space is used up", cause=EndCause.SPACE_USED_UP)

    @classmethod
    def trials_spent(cls, budget: float) -> Ending:
        if budget == 1:
            return cls(EndKind.FINISHED, "its one trial is over")
        return cls(EndKind.FINISHED, f"the budget of {budget} trials is spent")

    @classmethod
    def population_stranded(cls, culprit: TrialRecord) -> Ending:
        return cls(
            EndKind.BROKEN, "no member could continue", culprit, EndCause.POPULATION_STRANDED
        )

    @classmethod
    def interrupted(cls, event: Interrupted) -> Ending:
        kind = EndKind.STORAGE if event.by_storage else EndKind.INTERRUPTED
        cause = EndCause.ASKED_TO_STOP if event.by_request else EndCause.OTHER
        return cls(kind, event.reason, cause=cause)

    @classmethod
    def storage_error(cls, reason: str | None) -> Ending:
        return cls(EndKind.STORAGE, reason or "the run folder cannot be used")

    def outranks(self, earlier: Ending) -> bool:
        """Returns True if this ending takes the place of one that came earlier."""
        return _PRIORITIES.get(self.kind, 0) > _PRIORITIES.get(earlier.kind, 0)

    @property
    def is_final(self) -> bool:
        """True if the run has done what it was asked to, so that no later call is expected."""
        return self.kind in (EndKind.FINISHED, EndKind.OUT_OF_TIME, EndKind.SCHEDULER)
