"""Whether a trial still gives the numbers of an unbroken one, and the words for why it may not."""

from __future__ import annotations

from collections.abc import Sequence

from budwood.core.outbox import Outbox
from budwood.core.trials.attempts import LiveAttempt
from budwood.protocol.records import CheckpointRecord, TrialRecord
from budwood.wording import quoted


def mark_inexact(live: LiveAttempt, reason: str, outbox: Outbox) -> None:
    """Note that the attempt is inexact. Its trial keeps its first reason, which is the cause."""
    live.note_inexact(reason)
    if live.trial.inexact is None:
        live.trial.set_inexact(reason)
        outbox.log_decision(live.trial, "inexact", reason)


def forget_mark_if_begun_anew(live: LiveAttempt) -> None:
    """Call this once the trial has given up all that came after the attempt's start."""
    trial = live.trial
    if live.start is None and trial.parent is None and trial.inexact != live.inexact:
        trial.set_inexact(live.inexact)


def why_start_is_inexact(start: CheckpointRecord | None) -> str | None:
    """Returns what an attempt lacks if it goes on from this checkpoint, if it lacks anything."""
    if start is None or not start.unsaved:
        return None
    where = f"in step {start.step + 1}" if start.position.is_mid_step else f"at step {start.step}"
    return f"{could_not_save(start.unsaved)}, and training resumed from the checkpoint {where}"


def why_copy_is_inexact(donor: TrialRecord, trials: Sequence[TrialRecord]) -> str | None:
    """Returns why a trial that takes the donor's whole state is inexact, if the donor is."""
    if donor.inexact is None:
        return None
    # A long line of copies names only the ancestor in which the fault began.
    is_a_copy = donor.heritage is not None and donor.heritage.what == "state"
    if is_a_copy and donor.parent is not None and trials[donor.parent].inexact is not None:
        return donor.inexact
    return f"{donor.inexact} (in its ancestor, trial {donor.id})"


def could_not_save(names: Sequence[str]) -> str:
    """Returns the clause that names the variables which a checkpoint lacks.

    >>> could_not_save(["stream", "env"])
    "'stream', 'env' could not be saved"
    """
    return f"{quoted(names)} could not be saved"
