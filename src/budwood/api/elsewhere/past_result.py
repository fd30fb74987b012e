"""One result from elsewhere, in a form that is the same for every kind of source."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from budwood.protocol.goal import Goal
from budwood.protocol.records import Scalar, Suggested


@dataclass(frozen=True, kw_only=True)
class PastResult:
    """A trial of a study or of another run, or a row of a table."""

    label: str
    """How the user finds the result in its source, as in "row 3 of old.csv"."""
    status: Literal["completed", "stopped"] | None
    """None if the trial has failed, or has not ended."""
    parameters: dict[str, Any]
    """The values that the source marks as parameters, by their dotted names."""
    other_values: dict[str, Any] = field(default_factory=dict)
    """The unmarked cells of a row. Any of them may be a parameter, a metric or a note."""
    keeps_types: bool = True
    """False if the source may have turned 1 into 1.0, as the columns of a table do."""
    suggested: tuple[Suggested, ...] = ()
    """The parameters whose distributions are known, as if `bw.suggest` had given them."""
    was_asked_for: bool = False
    """All the parameters in `suggested` really came from `bw.suggest`."""
    scores: dict[str, float] = field(default_factory=dict)
    """The objectives and the constrained metrics. It is empty if there is no whole score."""
    metrics: dict[str, Scalar] = field(default_factory=dict)
    notes: dict[str, Any] = field(default_factory=dict)
    breaks_a_constraint: bool = False
    """The result breaks one of the source's own constraints."""
    began_from_a_checkpoint: bool = False
    max_steps: int | None = None
    """The source's `max_steps` when it last started this trial, if that is known."""

    @property
    def values(self) -> dict[str, Any]:
        """All the values that may be parameters."""
        return self.other_values | self.parameters


def ranked_scores(goal: Goal, rank: float) -> dict[str, float]:
    """Returns stand-in scores that are worse for a higher rank, whatever the objectives are."""
    return {objective.metric: objective.loss(rank) for objective in goal.objectives}
