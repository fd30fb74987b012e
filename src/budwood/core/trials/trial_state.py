"""A trial's record as the core holds it, with a method for each way in which it changes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import Any, Self

from msgspec.structs import astuple, replace

from budwood.core.outbox import Outbox
from budwood.protocol.causes import Reason
from budwood.protocol.records import (
    MOVES,
    Attempt,
    CheckpointRecord,
    Note,
    Offer,
    PendingDecision,
    Position,
    ProcessRecord,
    Scores,
    Status,
    Suggested,
    TrialRecord,
)
from budwood.space.values import with_value

_set_field = TrialRecord.__setattr__
"""Does not tell the outbox, and so is quicker. It suits a field that changes with another field."""
_KEPT_WHEN_STARTING_OVER = frozenset(
    {"reason", "hand_picked", "repeat_of", "suggested", "needs_score", "offers", "keeps_offer"}
    | {"memo", "attempts", "confirms", "imported"}
)


class TrialState(TrialRecord, dict=True, gc=True):
    """A trial's record that has itself saved whenever it changes.

    Any assignment to a field tells the outbox, so no change can be left out of the next commit.
    For the same reason the methods replace nested rows, such as attempts, and never change them in
    place. Other code reads the fields, but changes a trial only through these methods.

    `RunState` keeps indexes by status, score and place in line, so it alone calls the methods
    that change those.
    """

    @classmethod
    def from_record(cls, record: TrialRecord, outbox: Outbox) -> Self:
        trial = cls(*astuple(record))
        # These are no fields, so they are not stored.
        vars(trial).update(_changes=outbox.changes, _timed_attempts=(0, 0.0))
        return trial

    def __setattr__(self, name: str, value: Any) -> None:
        _set_field(self, name, value)
        self.__dict__["_changes"].fresh[self.id] = self

    def touch(self) -> None:
        """Have the indexes look at the trial again, although its record needs no saving."""
        self.__dict__["_changes"].touch(self.id)

    def copy_from(self, record: TrialRecord) -> None:
        """Take all the fields of a newer row that is stored already, and so needs no saving."""
        for name in record.__struct_fields__:
            _set_field(self, name, getattr(record, name))
        self.touch()

    # Status and place in line.

    def set_status(self, status: Status, reason: Reason | None) -> None:
        if status != self.status and status not in MOVES[self.status]:
            raise AssertionError(f"a {self.status} trial cannot become {status}: {self}")
        self.status = status
        if reason is not None:
            self.reason = reason.text
            self.cause = reason.cause
        elif self.reason is not None or self.cause is not None:
            self.reason = None
            self.cause = None

    def set_error(self, text: str) -> None:
        self.error = text

    def set_turn(self, turn: int | None, *, has_slot: bool) -> None:
        _set_field(self, "turn", turn)
        self.has_slot = has_slot

    def set_slot(self, slot: int) -> None:
        self.slot = slot

    def set_decision(self, decision: PendingDecision | None) -> None:
        self.decision = decision

    def reserve_step(self) -> None:
        self.has_reserved_step = True

    def release_reserved_step(self) -> None:
        if self.has_reserved_step:
            self.has_reserved_step = False

    def reopen(self, step: int) -> None:
        """Make a finished trial ready to go on from this step, with its failures forgotten."""
        self.furthest_step = step
        self.error = None
        self.restarts = 0
        self.retries = 0

    def start_over(
        self, revision: int, origin: CheckpointRecord | None, turn: int, reason: str
    ) -> None:
        """Become a new trial of the same configuration, which starts from `origin` if it is given.

        The trial's checkpoints are kept as skipped, until it has got as far again.
        """
        if origin is None and self.parent is None:
            origin = self.origin
        first_step = origin.step if origin else 0
        self.set_status("pending", Reason(reason))
        fresh = TrialRecord(
            self.id,
            self.config,
            self.seed,
            origin=origin,
            first_step=first_step,
            step=first_step,
            furthest_step=first_step,
            revisions=(revision,),
            skipped=tuple(each for each in self.own_checkpoints if each.committed),
            turn=turn,
        )
        for name in fresh.__struct_fields__:
            if name not in _KEPT_WHEN_STARTING_OVER:
                setattr(self, name, getattr(fresh, name))

    def remember_completion(self) -> None:
        """Let a reopened trial fall back to being completed if it fails to get any further."""
        self.reopened_at = self.step

    # Configuration and inheritance.

    def add_suggested(self, suggested: Suggested) -> None:
        self.suggested += (suggested,)
        self.config = with_value(self.config, suggested.name, suggested.value)

    def set_origin(self, checkpoint: CheckpointRecord | None) -> None:
        self.origin = checkpoint

    def note_inherited_weights(self, names: tuple[str, ...]) -> None:
        if self.heritage is not None:
            self.heritage = replace(self.heritage, taken=names)

    def forget_donor(self) -> None:
        """Turn a warm start into a start from scratch."""
        self.parent = None
        self.heritage = None

    # Steps and scores.

    def advance_to(self, step: int) -> None:
        if step > self.furthest_step:
            _set_field(self, "furthest_step", step)
        self.step = step

    def roll_back_to(self, step: int | None) -> None:
        """Go back to the end of this step, or with None to where the trial began."""
        self.step = self.first_step if step is None else step
        self.returned = False
        if step is None:
            self.roll_back_notes(None)

    def set_revisions(self, revisions: tuple[int, ...]) -> None:
        self.revisions = revisions

    def set_score(self, scores: Scores | None, step: int) -> None:
        _set_field(self, "scores", scores)
        self.score_step = step

    def set_measurements(self, count: int) -> None:
        self.measurements = count

    def set_returned(self, has_returned_the_objective: bool) -> None:
        self.returned = has_returned_the_objective

    def set_inexact(self, reason: str | None) -> None:
        self.inexact = reason

    def set_max_steps(self, end_of_loop: int) -> None:
        self.max_steps = end_of_loop

    def set_cap(self, max_steps_of_run: int | None) -> None:
        if max_steps_of_run != self.cap:
            self.cap = max_steps_of_run

    def add_returned_value(self, rank: int, metrics_as_json: str) -> None:
        self.values += ((rank, metrics_as_json),)

    def forget_returned_values(self) -> None:
        self.values = ()

    # Notes.

    def add_notes(self, texts: Mapping[str, str], after: Position | None = None) -> None:
        """Give these names new values, as `to_notes` returns them.

        `after` is the position of the newest checkpoint from before the notes were made.
        """
        by_name: dict[str, list[Note]] = {}
        for note in self.notes:
            by_name.setdefault(note.name, []).append(note)
        for name, text in texts.items():
            versions = by_name.setdefault(name, [])
            if not versions or versions[-1].value != text:
                versions.append(Note(name, text, after))
        kept = []
        for versions in by_name.values():
            kept += [old for old, new in pairwise(versions) if self._has_saved_between(old, new)]
            kept.append(versions[-1])
        self.notes = tuple(kept)

    def _has_saved_between(self, old: Note, new: Note) -> bool:
        positions = (checkpoint.position for checkpoint in self.checkpoints)
        return any(old.is_before(each) and not new.is_before(each) for each in positions)

    def roll_back_notes(self, start: CheckpointRecord | None) -> None:
        """Give the notes the values that they had at this checkpoint. With None, drop them all."""
        if self.notes:
            self.notes = tuple(
                note for note in self.notes if start and note.is_before(start.position)
            )

    # Attempts and their processes.

    def begin_attempt(self, *, is_retraining: bool = False) -> int:
        """Add an attempt, and return its number."""
        number = len(self.attempts) + 1
        self.attempts += (Attempt(number, from_step=self.step, is_retraining=is_retraining),)
        return number

    def note_attempt_started(self, now: float, processes: tuple[ProcessRecord, ...]) -> None:
        self._update_attempt(replace(self.attempts[-1], began=now, members=processes))

    def note_attempt_rewound(self, from_step: int) -> None:
        self._update_attempt(replace(self.attempts[-1], from_step=from_step))

    def end_attempt(self, now: float, outcome: str | None) -> None:
        self._update_attempt(replace(self.attempts[-1], ended=now, outcome=outcome))

    def add_process(self, process: ProcessRecord) -> None:
        attempt = self.attempts[-1]
        self._update_attempt(replace(attempt, members=(*attempt.members, process)))

    def end_process(self, number: int, now: float, outcome: str) -> None:
        attempt = self.attempts[-1]
        processes = tuple(
            replace(process, left=now, outcome=outcome) if process.number == number else process
            for process in attempt.members
        )
        self._update_attempt(replace(attempt, members=processes))

    def note_new_generation(self) -> None:
        """Note that a worker has joined or left the current attempt's group."""
        attempt = self.attempts[-1]
        self._update_attempt(replace(attempt, membership=attempt.membership + 1))

    def _update_attempt(self, attempt: Attempt) -> None:
        self.attempts = self.attempts[:-1] + (attempt,)  # noqa: RUF005  # This copies least.

    def seconds_run(self, now: float) -> float:
        """Returns how long the trial has run, in all its attempts."""
        if not self.attempts:
            return 0.0
        # Only the last attempt can still change, so the sum of the others is remembered.
        count, seconds = self.__dict__["_timed_attempts"]
        for attempt in self.attempts[count:-1]:
            seconds += _duration(attempt.began, attempt.ended)
        self.__dict__["_timed_attempts"] = len(self.attempts) - 1, seconds
        last = self.attempts[-1]
        is_live = last.ended is None and self.status == "running"
        return float(seconds + _duration(last.began, now if is_live else last.ended))

    def count_restart(self) -> None:
        self.restarts += 1

    def count_retry(self) -> None:
        self.retries += 1

    # Checkpoints. `Retention` counts the references to each, so changes go through it.

    def set_resumable(self, resumable: bool) -> None:
        self.resumable = resumable

    def set_could_not_pause(self, could_not_pause: bool) -> None:
        self.could_not_pause = could_not_pause

    def add_checkpoint(self, checkpoint: CheckpointRecord) -> None:
        """Add the checkpoint, in order of position."""
        checkpoints = sorted([*self.checkpoints, checkpoint], key=lambda each: each.position)
        self.checkpoints = tuple(checkpoints)

    def remove_checkpoints(self, unwanted: Iterable[CheckpointRecord]) -> None:
        """Take these out of the trial's own checkpoints, be they skipped or not."""
        removed = list(unwanted)
        self.checkpoints = tuple(each for each in self.checkpoints if each not in removed)
        if self.skipped:
            self.skipped = tuple(each for each in self.skipped if each not in removed)

    def skip_checkpoints_after(self, start: CheckpointRecord | None) -> None:
        """Set aside the checkpoints that are later than `start`, or with None all of them."""
        kept = tuple(each for each in self.checkpoints if start and each.position <= start.position)
        self.skipped += self.checkpoints[len(kept) :]
        self.checkpoints = kept

    def add_skipped(self, checkpoint: CheckpointRecord) -> None:
        self.skipped += (checkpoint,)

    def set_caveat(self, checkpoint: CheckpointRecord, caveat: str | None) -> None:
        self.checkpoints = tuple(
            replace(each, caveat=caveat) if each is checkpoint else each
            for each in self.checkpoints
        )

    def note_missing_checkpoint(self) -> None:
        self.may_lack_checkpoint = True

    def forget_restarts(self) -> None:
        """Note that the trial has made lasting progress, so that it has all its restarts again."""
        if self.restarts:
            self.restarts = 0

    def set_offer(self, offer: Offer | None) -> None:
        self.offer = offer


def _duration(began: float | None, ended: float | None) -> float:
    return 0 if began is None or ended is None else max(ended - began, 0)
