"""Which checkpoint a trial's next attempt starts from, and what the trial gives up for that.

An attempt normally starts from the latest checkpoint. If that cannot be read, or the function
raises while it takes the checkpoint up, the next attempt starts from an earlier one. The trial
*rewinds* to that earlier point only once the attempt has made progress. So an attempt that fails
first, as one with a typo does, leaves the trial's history and checkpoints as they were.
"""

from __future__ import annotations

from collections import Counter

from budwood.core.retention.policy import Retention
from budwood.core.state import RunState
from budwood.core.trials.attempts import LiveAttempt
from budwood.protocol.commands import Supersede
from budwood.protocol.events import StepReported
from budwood.protocol.records import CheckpointRecord, Position, TrialRecord

_READS_OF_ONE_CHECKPOINT = 3
_MOST_SET_UP_REPORTS = 3


class StartingPoints:
    """Remembers which checkpoints were of no use to each trial. The next call tries them again."""

    def __init__(self, state: RunState, retention: Retention) -> None:
        self._state = state
        self._retention = retention
        self._start_before: dict[int, Position] = {}
        self._failed_reads: Counter[int] = Counter()

    def next_for(self, trial: TrialRecord) -> CheckpointRecord | None:
        """A checkpoint of the trial's own. With None, the trial starts as it did at first."""
        if trial.id in self._start_before:
            return trial.checkpoint_before(self._start_before[trial.id])
        return trial.restart_point

    def can_start_earlier(self, live: LiveAttempt) -> bool:
        trial = live.trial
        if live.start is None:
            return False
        needs_parent = trial.heritage is not None and trial.heritage.what == "state"
        has_earlier = trial.checkpoint_before(live.start.position) is not None
        return has_earlier or trial.origin is not None or not needs_parent

    def start_earlier(self, live: LiveAttempt) -> None:
        assert live.start is not None
        self._start_before[live.trial.id] = live.start.position

    def note_failed_read(self, live: LiveAttempt) -> bool:
        """After a few tries, an earlier checkpoint is tried. Returns False if there is none."""
        trial = live.trial
        self._failed_reads[trial.id] += 1
        if self._failed_reads[trial.id] < _READS_OF_ONE_CHECKPOINT:
            return True
        del self._failed_reads[trial.id]
        if live.start is None or trial.checkpoint_before(live.start.position) is None:
            return False
        self.start_earlier(live)
        return True

    def forget(self, trial: TrialRecord) -> None:
        """The trial has made progress, or has ended."""
        self._start_before.pop(trial.id, None)
        self._failed_reads.pop(trial.id, None)

    def is_set_up_report(self, live: LiveAttempt, event: StepReported) -> bool:
        """Whether the report may come from above the function's own loop, and so is no progress."""
        report = event.report
        has_score = not report.metrics.keys().isdisjoint(self._state.plan.goal.metrics)
        if has_score or event.checkpoint or event.max_steps is not None:
            return False
        is_a_new_step = report.step > max(live.trial.reached, live.first_step)
        return not is_a_new_step and len(live.set_up_reports) < _MOST_SET_UP_REPORTS

    def roll_back(self, trial: TrialRecord, start: CheckpointRecord | None, attempt: int) -> None:
        """Take all that came after `start` out of the history. `attempt` begins there."""
        state = self._state
        self._retention.skip_later_than(trial, start)
        if start is None or start.step < trial.step:
            state.roll_back(trial, start.step if start else None, attempt)
        first_version = start.version + 1 if start else 0
        state.emit(Supersede(trial.id, first_version, evaluations=True, before_attempt=attempt))
