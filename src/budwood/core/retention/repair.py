"""Bringing the record's trials in line with the checkpoints that are really on the disk.

After a power cut, the record may name a checkpoint whose files never reached the disk. The
checkpoint before it is then still there, although the record has let go of it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from budwood.protocol.commands import Announce, Command, Discard, WriteDecision, WriteTrial
from budwood.protocol.records import CheckpointRecord, Position, TrialRecord, author_of


@dataclass(frozen=True)
class Findings:
    """How the checkpoints on the disk differ from the record."""

    damaged: frozenset[str] = frozenset()
    """The record names these, but a part is missing or fails its checksum."""
    whole: tuple[CheckpointRecord, ...] = ()
    """These are whole, although the record has them as pending or has let go of them."""
    released: frozenset[str] = frozenset()
    """The record has let go of these, but its driver ended before it could remove them."""


def repair(trials: Sequence[TrialRecord], findings: Findings) -> list[Command]:
    """Change the trials in place. Returns the commands that record and report the changes."""
    commands: list[Command] = []
    changed: dict[int, TrialRecord] = {}
    for trial in trials:
        if any(checkpoint.id in findings.damaged for checkpoint in trial.own_checkpoints):
            commands += _forget_damaged(trial, findings.damaged)
            changed[trial.id] = trial
    for checkpoint in findings.whole:
        author = trials[author_of(checkpoint.id)]
        if _adopt(author, checkpoint):
            changed[author.id] = author
    for trial in changed.values():
        if trial.offered is None:
            trial.offer = None
        if trial.restart_point is None:
            _restore_origin(trial, trials)
    named = {checkpoint.id for trial in trials for checkpoint in trial.named_checkpoints}
    commands += map(WriteTrial, changed.values())
    commands += map(Discard, sorted((findings.damaged | findings.released) - named))
    return commands


def _forget_damaged(trial: TrialRecord, damaged: frozenset[str]) -> Iterator[Command]:
    for checkpoint in trial.own_checkpoints:
        if checkpoint.id in damaged:
            text = (
                f"its checkpoint {checkpoint.id}, of step {checkpoint.step}, is damaged or missing"
            )
            yield WriteDecision(trial.id, checkpoint.step, "repair", text)
            yield Announce("warning", trial, text=text)
    trial.checkpoints = tuple(c for c in trial.checkpoints if c.id not in damaged)
    trial.skipped = tuple(c for c in trial.skipped if c.id not in damaged)
    trial.may_lack_checkpoint = True


def _adopt(trial: TrialRecord, checkpoint: CheckpointRecord) -> bool:
    if not _is_in_history(trial, checkpoint):
        return False
    if any(c.committed and c.position == checkpoint.position for c in trial.checkpoints):
        return False
    others = [c for c in trial.checkpoints if c.id != checkpoint.id]
    trial.checkpoints = tuple(sorted([*others, checkpoint], key=lambda c: c.position))
    return True


def _is_in_history(trial: TrialRecord, checkpoint: CheckpointRecord) -> bool:
    """False if a later attempt went back to an earlier step, and so did these steps again."""
    number = int(checkpoint.id.split("-")[1])
    later = trial.attempts[number:]
    return checkpoint.step <= min([trial.step, *(attempt.from_step for attempt in later)])


def _restore_origin(trial: TrialRecord, trials: Sequence[TrialRecord]) -> None:
    """A copy that has lost its own checkpoints needs its parent's checkpoint again."""
    if trial.origin or trial.parent is None or not trial.heritage:
        return
    if trial.heritage.what == "state":
        start = Position(trial.first_step)
        of_parent = trials[trial.parent].checkpoints
        trial.origin = next((c for c in of_parent if c.committed and c.position == start), None)
