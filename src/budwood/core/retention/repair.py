"""Bringing the record's trials in line with the checkpoints that are really on the disk.

After a power cut, the record may name a checkpoint whose files never reached the disk. The
checkpoint before it is then still there, although the record has released it.
"""

from __future__ import annotations

from collections.abc import Sequence

from msgspec import Struct

from budwood.core.outbox import Outbox
from budwood.core.trials.trial_state import TrialState
from budwood.protocol.commands import Discard, WriteDecision
from budwood.protocol.records import CheckpointRecord, Position, attempt_of, author_of


class Findings(Struct, frozen=True):
    """How the checkpoints on the disk differ from the record."""

    damaged: frozenset[str] = frozenset()
    """The record names these, but a part is missing or fails its checksum."""
    whole: tuple[CheckpointRecord, ...] = ()
    """These are whole, although their trials have them as pending or have let go of them."""
    released: frozenset[str] = frozenset()
    """The record has released these, but its driver ended before it could remove them."""


def repair(trials: Sequence[TrialState], findings: Findings, outbox: Outbox) -> None:
    """Mend the trials. Call this before `RunState` and `Retention` index them."""
    changed: dict[int, TrialState] = {}
    for trial in trials:
        damaged = [each for each in trial.own_checkpoints if each.id in findings.damaged]
        if damaged:
            _forget_damaged(trial, damaged, outbox)
            changed[trial.id] = trial
    for checkpoint in findings.whole:
        author = trials[author_of(checkpoint.id)]
        if _can_adopt(author, checkpoint):
            author.remove_checkpoints(
                each for each in author.checkpoints if each.id == checkpoint.id
            )
            author.add_checkpoint(checkpoint)
            changed[author.id] = author
    for checkpoint in findings.whole:
        author = trials[author_of(checkpoint.id)]
        if author.id in changed and _has_no_successor(author, checkpoint):
            author.add_skipped(checkpoint)
    for trial in changed.values():
        if trial.offered is None:
            trial.set_offer(None)
        if trial.restart_point is None:
            _restore_origin(trial, trials, findings)

    needed = {checkpoint.id for trial in trials for checkpoint in trial.named_checkpoints}
    for checkpoint_id in sorted((findings.damaged | findings.released) - needed):
        outbox.emit(Discard(checkpoint_id))


def _forget_damaged(trial: TrialState, damaged: list[CheckpointRecord], outbox: Outbox) -> None:
    for checkpoint in damaged:
        text = f"its checkpoint {checkpoint.id}, of step {checkpoint.step}, is damaged or missing"
        outbox.emit(WriteDecision(trial.id, checkpoint.step, "repair", text))
        outbox.warn(trial, text)
    trial.remove_checkpoints(damaged)
    trial.note_missing_checkpoint()


def _can_adopt(trial: TrialState, checkpoint: CheckpointRecord) -> bool:
    """Returns True if the checkpoint fills a gap among those of the trial's present history."""
    if checkpoint.step > trial.step:
        return False
    # A later attempt that went back to an earlier step has done the checkpoint's step again.
    later_attempts = trial.attempts[attempt_of(checkpoint.id) :]
    if any(attempt.from_step < checkpoint.step for attempt in later_attempts):
        return False
    taken = [each.position for each in trial.checkpoints if each.committed]
    return checkpoint.position not in taken


def _has_no_successor(trial: TrialState, checkpoint: CheckpointRecord) -> bool:
    """Returns True for a released checkpoint that is further on than any that the trial has left.

    Such a checkpoint is from a history that the trial gave up, and so cannot be adopted. It stays
    as a skipped checkpoint, until the trial has caught up with it again.
    """
    if any(each.id == checkpoint.id for each in trial.own_checkpoints):
        return False
    return trial.latest is None or trial.latest.position < checkpoint.position


def _restore_origin(trial: TrialState, trials: Sequence[TrialState], findings: Findings) -> None:
    """A copy that has lost its own checkpoints needs its parent's checkpoint again."""
    if trial.origin is not None or trial.parent is None or trial.heritage is None:
        return
    if trial.heritage.what != "state":
        return
    # The parent may have gone back to an earlier step, and then has not adopted the checkpoint.
    found = [each for each in findings.whole if author_of(each.id) == trial.parent]
    for checkpoint in [*trials[trial.parent].checkpoints, *found]:
        if checkpoint.committed and checkpoint.position == Position(trial.first_step):
            trial.set_origin(checkpoint)
            return
