"""Which checkpoint a trial's next attempt starts from, and what the trial gives up for that.

An attempt normally starts from the latest checkpoint. If that checkpoint cannot be read, or the
function raises while it loads the checkpoint, the next attempt starts from an earlier checkpoint.
The trial *rewinds* to that earlier point only once the attempt has made progress. So an attempt
that fails first, as one with a typo does, leaves the trial's history and checkpoints as they were.
"""

from __future__ import annotations

from collections import Counter

from budwood.core.retention.policy import Retention
from budwood.core.state import RunState
from budwood.core.trials.attempts import LiveAttempt
from budwood.core.trials.trial_state import TrialState
from budwood.protocol.commands import Supersede
from budwood.protocol.events import StepReported
from budwood.protocol.records import CheckpointRecord, Position

READS_OF_ONE_CHECKPOINT = 3
_MOST_SET_UP_REPORTS = 3


class StartingPoints:
    """Remembers which checkpoints were of no use to each trial. The next call tries them again."""

    def __init__(self, state: RunState, retention: Retention) -> None:
        self._state = state
        self._retention = retention
        self._start_before: dict[int, Position] = {}
        self._failed_reads: Counter[int] = Counter()

    def next_for(self, trial: TrialState) -> CheckpointRecord | None:
        """Returns a checkpoint of the trial's own, or None if it starts as it did at first."""
        if trial.id in self._start_before:
            return trial.checkpoint_before(self._start_before[trial.id])
        return trial.restart_point

    def ensure_start(self, trial: TrialState) -> bool:
        """Returns True if the trial has anything to start from.

        A trial that has lost its donor's weights is made to start from scratch. A trial that has
        lost its donor's whole state cannot start at all.
        """
        if trial.heritage is None or trial.origin or trial.restart_point:
            return True
        if trial.heritage.what == "weights":
            trial.forget_donor()
            return True
        return False

    def can_start_earlier(self, live: LiveAttempt) -> bool:
        """Returns True if the next attempt could start before the checkpoint that this one had."""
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
        """Returns True if another attempt is worthwhile after an I/O error.

        The same checkpoint is tried a few times, and then an earlier checkpoint if there is one.
        """
        trial = live.trial
        self._failed_reads[trial.id] += 1
        if self._failed_reads[trial.id] < READS_OF_ONE_CHECKPOINT:
            return True
        del self._failed_reads[trial.id]
        if live.start is None or trial.checkpoint_before(live.start.position) is None:
            return False
        self.start_earlier(live)
        return True

    def forget(self, trial: TrialState) -> None:
        """Call this when the trial has made progress, or has ended."""
        self._start_before.pop(trial.id, None)
        self._failed_reads.pop(trial.id, None)

    def is_set_up_report(self, live: LiveAttempt, event: StepReported) -> bool:
        """Returns True if the report may come from above the training loop, as no progress."""
        report = event.report
        has_score = not report.metrics.keys().isdisjoint(self._state.settings.goal.metrics)
        if has_score or event.checkpoint or event.max_steps is not None:
            return False
        is_a_new_step = report.step > max(live.trial.furthest_step, live.first_step)
        return not is_a_new_step and len(live.set_up_reports) < _MOST_SET_UP_REPORTS

    def roll_back(self, trial: TrialState, start: CheckpointRecord | None, attempt: int) -> None:
        """Take all that came after `start` out of the history. `attempt` begins at `start`."""
        state = self._state
        self._retention.skip_later_than(trial, start)
        if start is None:
            state.histories.roll_back(trial, None, before_attempt=attempt)
        elif start.step < trial.step:
            state.histories.roll_back(trial, start.step, before_attempt=attempt)
        first_version = start.version + 1 if start else 0
        state.outbox.emit(
            Supersede(trial.id, first_version, evaluations=True, before_attempt=attempt)
        )
