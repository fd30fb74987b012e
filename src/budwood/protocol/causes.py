"""Why a trial has its status: a typed cause for the code, and a text for the user.

Code that depends on why a trial ended tests its `Cause`, and never the text.
"""

from __future__ import annotations

from enum import StrEnum
from typing import NamedTuple

_REACHED_MAX_STEPS = "reached max_steps"
_REPLACED = "replaced by trial"
_STEPS_SPENT = " steps is spent"
_OUT_OF_TIME = "the run's time is up"
_THEN = "; then "
_LEAST_PROMISING = "the least promising of more than max_paused="


class Cause(StrEnum):
    """The causes that some code tells apart. These values are the format on disk."""

    REACHED_MAX_STEPS = "max_steps"
    """The run's `max_steps` cut the trial short, so a higher `max_steps` reopens the trial."""
    REPLACED = "replaced"
    """A scheduler gave the trial's place in the population to a new trial."""
    TOO_MANY_PAUSED = "max_paused"
    """The trial was the least promising when more than `max_paused` trials were paused."""
    BUDGET_SPENT = "budget"
    """The trial has no state, and the run's steps or seconds ran out. More of them reopen it."""
    OTHER = "other"
    """No code depends on this cause. The text may be a scheduler's, or that of an error."""


class Reason(NamedTuple):
    """A cause, together with the text that the user sees."""

    text: str
    cause: Cause = Cause.OTHER


def reached_max_steps() -> Reason:
    return Reason(_REACHED_MAX_STEPS, Cause.REACHED_MAX_STEPS)


def could_not_go_on(why: str) -> Reason:
    """Returns the reason of a trial that failed as soon as a higher `max_steps` reopened it."""
    return Reason(f"it could not resume: {why}", Cause.REACHED_MAX_STEPS)


def steps_spent(total_steps: float) -> Reason:
    return Reason(f"the budget of {total_steps}{_STEPS_SPENT}", Cause.BUDGET_SPENT)


def out_of_time() -> Reason:
    return Reason(_OUT_OF_TIME, Cause.BUDGET_SPENT)


def replaced(by_trial: int, scheduler_reason: str) -> Reason:
    return Reason(f"{_REPLACED} {by_trial}: {scheduler_reason}", Cause.REPLACED)


def least_promising(max_paused: int) -> str:
    """Returns the text of the decision to stop one of too many paused trials."""
    return f"{_LEAST_PROMISING}{max_paused}"


def too_many_paused(pause_reason: str | None, max_paused: int) -> Reason:
    return Reason(f"{pause_reason}{_THEN}{least_promising(max_paused)}", Cause.TOO_MANY_PAUSED)


def pause_reason_in(text: str) -> str:
    """Returns why a trial was paused, given the text that `too_many_paused` made for the trial."""
    return text.rpartition(_THEN)[0]


def cause_of_old_reason(text: str) -> Cause:
    """Returns the cause for a record of a release that wrote only the text."""
    if text == _REACHED_MAX_STEPS:
        return Cause.REACHED_MAX_STEPS
    if text.startswith(_REPLACED):
        return Cause.REPLACED
    if _THEN + _LEAST_PROMISING in text:
        return Cause.TOO_MANY_PAUSED
    if text == _OUT_OF_TIME or text.endswith(_STEPS_SPENT):
        return Cause.BUDGET_SPENT
    return Cause.OTHER
