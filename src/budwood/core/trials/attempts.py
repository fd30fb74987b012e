"""What the core knows about an attempt while it has processes. None of this is recorded."""

from __future__ import annotations

import math

from msgspec import Struct, field

from budwood.core.trials.trial_state import TrialState
from budwood.protocol.events import (
    UNORDERED,
    AttemptEvent,
    CallbackNoted,
    FunctionNoted,
    StepReported,
)
from budwood.protocol.records import CheckpointRecord

KILL_AFTER = 2.0
"""The seconds from asking a process to end in mid-step until it is killed."""


class LiveAttempt(Struct):
    """An attempt that has been launched and has not yet ended.

    A method that changes the attempt's deadline, or whether it is ending, touches the trial. So the
    indexes that follow the trials learn of such a change too.
    """

    trial: TrialState
    number: int
    start: CheckpointRecord | None
    """The trial's own checkpoint from which the attempt began, if it began from one."""
    is_retraining: bool = False
    last_sequence: int = -1
    inexact: str | None = None
    """Why this very attempt has gone on inexactly, if it has."""

    must_rewind: bool = False
    """The attempt began before the trial's latest checkpoint, and has made no progress yet."""
    set_up_reports: list[StepReported] = field(default_factory=list)
    """While the attempt must rewind: the reports that show no progress, and are not recorded."""
    waiting_notes: list[FunctionNoted | CallbackNoted] | None = None
    """The notes that wait for the attempt's first progress. It is None if notes need not wait."""

    began_at: float = math.inf
    """When the attempt began, moved later by any time that counts against no limit."""
    last_heard_at: float = math.inf
    """When the current step began, moved in the same way."""

    held_event: AttemptEvent | None = None
    """In an ordered run: the event that waits for the trial's turn."""
    held_since: float = 0

    is_ending: bool = False
    """The attempt has been told to end, and takes no more steps."""
    ends_by_decision: bool = False
    """The attempt was told to end because of the trial's pending decision."""
    is_aborted: bool = False
    """The attempt has been told to end in mid-step."""
    kill_at: float = math.inf
    broken_limit: str | None = None
    """If the attempt was aborted for taking too long: which limit it broke, for the user."""

    @property
    def first_step(self) -> int:
        """The number of steps that were done when the attempt began."""
        return self.start.step if self.start else self.trial.first_step

    @property
    def continues_from(self) -> CheckpointRecord | None:
        """The checkpoint whose whole state the attempt takes up. A warm start has none."""
        if self.start is not None:
            return self.start
        heritage = self.trial.heritage
        return None if heritage is not None and heritage.what == "weights" else self.trial.origin

    @property
    def earlier_seconds(self) -> float:
        """The seconds that earlier attempts took to get to where this attempt began."""
        return self.start.seconds if self.start else 0

    @property
    def is_redoing_steps(self) -> bool:
        """True while the attempt does steps again on which the decisions are already made."""
        step = self.first_step if self.must_rewind else self.trial.step
        return step < self.trial.furthest_step

    @property
    def is_suspended(self) -> bool:
        """True if the attempt was told to end although its trial is to keep its slot."""
        return self.is_ending and not self.ends_by_decision

    @property
    def is_saving_for_a_pause(self) -> bool:
        """True from the order to pause until the core has heard of the step's checkpoint."""
        decision = self.trial.decision
        if not self.ends_by_decision or decision is None or decision.status != "paused":
            return False
        return self.trial.at_last_step is None

    def accepts(self, event: AttemptEvent) -> bool:
        """Returns False for an event of an older attempt, and for a duplicate."""
        if event.attempt != self.number:
            return False
        if event.sequence == UNORDERED:
            return True
        if event.sequence <= self.last_sequence:
            return False
        self.last_sequence = event.sequence
        return True

    def note_started(self, now: float) -> None:
        self.began_at = now
        self.last_heard_at = now
        self.trial.touch()

    def note_inexact(self, reason: str) -> None:
        if self.inexact is None:
            self.inexact = reason

    def note_heard(self, now: float) -> None:
        self.last_heard_at = now
        self.trial.touch()

    def excuse(self, seconds: float, now: float) -> None:
        """Let so many of the past seconds count against no limit."""
        if self.began_at < math.inf:
            self.began_at = min(self.began_at + seconds, now)
            self.last_heard_at = min(self.last_heard_at + seconds, now)
            self.trial.touch()

    def defer_report(self, event: StepReported) -> None:
        self.set_up_reports.append(event)

    def note_rewound(self) -> None:
        self.must_rewind = False

    def hold(self, event: AttemptEvent, now: float) -> None:
        """Keep the event until the trial's turn."""
        self.held_event = event
        self.held_since = now
        self.trial.touch()

    def take_held_event(self) -> AttemptEvent | None:
        event = self.held_event
        self.held_event = None
        self.trial.touch()
        return event

    def excuse_wait_for_turn(self, now: float) -> None:
        self.began_at += now - self.held_since
        self.trial.touch()

    def note_told_to_go_on(self) -> None:
        if self.is_ending:
            self.is_ending = False
            self.trial.touch()

    def note_told_to_end(self, *, by_decision: bool = False) -> None:
        self.is_ending = True
        if by_decision:
            self.ends_by_decision = True
        self.trial.touch()

    def note_pause_called_off(self) -> None:
        self.is_ending = False
        self.ends_by_decision = False
        self.trial.touch()

    def note_suspended(self) -> None:
        self.is_ending = True
        self.ends_by_decision = False
        self.trial.touch()

    def note_aborted(self, now: float, broken_limit: str | None) -> None:
        """The first abort starts the wait for the kill, and the second abort is the kill."""
        self.kill_at = math.inf if self.is_aborted else now + KILL_AFTER
        self.is_ending = True
        self.is_aborted = True
        if self.broken_limit is None:
            self.broken_limit = broken_limit
        self.trial.touch()
