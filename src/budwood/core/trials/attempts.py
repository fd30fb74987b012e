"""What the core knows about an attempt while it has processes. None of it is recorded."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from budwood.core.plan import Plan
from budwood.core.trials.stall_detector import StallDetector
from budwood.protocol.events import UNORDERED, AttemptEvent, StepReported
from budwood.protocol.records import Attempt, CheckpointRecord, TrialRecord

KILL_AFTER = 2.0
"""Seconds from asking an attempt to end in mid-step until it is killed."""


@dataclass(slots=True)
class LiveAttempt:
    trial: TrialRecord
    attempt: Attempt
    start: CheckpointRecord | None
    """The trial's own checkpoint from which it began, if it began from one."""
    pace: StallDetector
    must_rewind: bool = False
    """It began before the trial's latest checkpoint, and has made no progress yet."""
    set_up_reports: list[StepReported] = field(default_factory=list)
    """While it must rewind: the reports that show no progress, and so are not yet recorded."""
    sequence: int = -1
    began: float = math.inf
    heard: float = math.inf
    held: AttemptEvent | None = None
    """An event that waits for the trial's turn."""
    held_since: float = 0
    ending: bool = False
    """It has been told to end, and takes no more steps."""
    ruled: bool = False
    """The reason is the trial's ruling."""
    breach: str | None = None
    """The limit that it broke."""
    kill_at: float = math.inf
    aborted: bool = False

    @property
    def first_step(self) -> int:
        return self.start.step if self.start else self.trial.first_step

    @property
    def spent(self) -> float:
        """Seconds that earlier attempts took to get this far."""
        return self.start.seconds if self.start else 0

    @property
    def behind(self) -> bool:
        """It is redoing steps on which the decisions are already made."""
        step = self.first_step if self.must_rewind else self.trial.step
        return step < self.trial.reached

    @property
    def suspended(self) -> bool:
        """It was told to end only because the run cannot go on; the trial keeps its seat."""
        return self.ending and not self.ruled

    def accepts(self, event: AttemptEvent) -> bool:
        if event.attempt != self.attempt.number or UNORDERED < event.sequence <= self.sequence:
            return False
        self.sequence = max(event.sequence, self.sequence)
        return True

    def excuse(self, seconds: float, now: float) -> None:
        """These count against no limit."""
        if self.began < math.inf:
            self.began, self.heard = min(self.began + seconds, now), min(self.heard + seconds, now)

    @property
    def _paced(self) -> float:
        is_after_the_loop = self.trial.step in (self.trial.max_steps, self.trial.cap)
        return math.inf if is_after_the_loop else self.pace.limit(self.trial.step)

    def deadline(self, plan: Plan) -> float:
        if self.held is not None:
            return math.inf
        if self.aborted:
            return self.kill_at
        for_a_step = min(plan.step_timeout, self._paced)
        return min(self.began + plan.timeout - self.spent, self.heard + for_a_step)

    def broken_limit(self, plan: Plan, now: float) -> str:
        if now >= self.heard + plan.step_timeout:
            return f"no step ended for {plan.step_timeout:g} s (step_timeout)"
        if now >= self.heard + (limit := self._paced):
            return (
                f"no step ended for {limit:.0f} s, far longer than any other member has needed; "
                "if that is as it should be, set a higher step_timeout"
            )
        return f"timed out after {plan.timeout:g} s (timeout)"
