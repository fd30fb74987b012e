"""Starting attempts, and telling them to end."""

from __future__ import annotations

import math

from budwood.core.resources.pool import Pool
from budwood.core.retention.policy import Retention
from budwood.core.state import RunState
from budwood.core.trials.attempts import LiveAttempt
from budwood.core.trials.exactness import (
    forget_mark_if_begun_anew,
    mark_inexact,
    why_start_is_inexact,
)
from budwood.core.trials.failures import FailureWatch
from budwood.core.trials.notes import begin_notes
from budwood.core.trials.starting_points import StartingPoints
from budwood.core.trials.trial_state import TrialState
from budwood.protocol.commands import Abort, Announce, Discard, Launch, StepReply, SuggestReply
from budwood.protocol.events import AttemptEnded, AttemptEvent, StepReported, SuggestRequest
from budwood.protocol.records import CheckpointRecord, Heritage


class Launcher:
    """Launches attempts for trials that hold resources, and knows which attempts are live."""

    def __init__(
        self,
        state: RunState,
        pool: Pool,
        retention: Retention,
        starting_points: StartingPoints,
        failures: FailureWatch,
    ) -> None:
        self._state = state
        self._outbox = state.outbox
        self._pool = pool
        self._retention = retention
        self._starting_points = starting_points
        self._failures = failures
        self.live: dict[int, LiveAttempt] = {}
        """The attempts that have not ended, by their trial's id."""

    def launch(self, trial: TrialState) -> None:
        """Start the trial's next attempt."""
        start = self._starting_points.next_for(trial)
        must_rewind = start != trial.latest
        if trial.attempts and not must_rewind:
            self._starting_points.roll_back(trial, start, attempt=len(trial.attempts) + 1)
        self._state.note_revision(trial, adds_work=False)
        trial.set_cap(self._state.settings.max_steps)
        self._state.set_status(trial, "running")
        self._failures.note_start(trial)
        # The threshold of a trial that must rewind would rest on scores that it will give up.
        save_threshold = math.inf if must_rewind else self._retention.save_threshold(trial)
        live = LiveAttempt(trial, trial.begin_attempt(), start, must_rewind=must_rewind)
        begin_notes(live)
        if (reason := why_start_is_inexact(live.continues_from)) is not None:
            mark_inexact(live, reason, self._outbox)
        if not must_rewind:
            forget_mark_if_begun_anew(live)
        self._send_launch(live, save_threshold, self._retention.next_offer_from(trial))
        self._outbox.emit(Announce("start", trial))

    def launch_retraining(self, trial: TrialState, start: CheckpointRecord | None) -> None:
        """Start an attempt that saves only when it is asked to, and leaves the status as it is."""
        live = LiveAttempt(
            trial, trial.begin_attempt(is_retraining=True), start, is_retraining=True
        )
        self._send_launch(live, save_threshold=-math.inf, offer_from=math.inf)

    def _send_launch(self, live: LiveAttempt, save_threshold: float, offer_from: float) -> None:
        trial = live.trial
        self.live[trial.id] = live
        self._state.pause_cost.launched(trial.id, self._state.seconds)
        allocation = self._pool.allocation_of(trial.id)
        first_worker = allocation.workers[0]
        self._outbox.emit(
            Launch(
                trial.id,
                live.number,
                config=trial.config,
                suggested=trial.suggested,
                seed=trial.seed,
                resources=allocation.need,
                gpus=first_worker.gpus,
                slot=trial.slot,
                checkpoint=live.start or trial.origin,
                inherited=trial.origin is not None or trial.parent is not None,
                own_checkpoint=live.start is not None,
                heritage=None if live.start else self._heritage_of(trial),
                offers=trial.offers,
                save_threshold=save_threshold,
                offer_from=offer_from,
                host=first_worker.host,
                is_retraining=live.is_retraining,
                steps_are_epochs=self._state.settings.steps_are_epochs,
                unchecked_names=self._unchecked_names(trial),
            )
        )

    def _heritage_of(self, trial: TrialState) -> Heritage | None:
        """A repeat must not draw the random numbers that the checkpoint of `start_from` holds."""
        if trial.heritage is None and trial.origin is not None and trial.repeat_of is not None:
            return Heritage("state", self._state.settings.derive_seed("trial", trial.id))
        return trial.heritage

    def _unchecked_names(self, trial: TrialState) -> tuple[str, ...]:
        if trial.hand_picked is None or self._state.settings.space:
            return ()
        drawn = {suggested.name for suggested in trial.suggested}
        return tuple(name for name in self._state.config(trial) if name not in drawn)

    def turn_away(self, live: LiveAttempt, event: AttemptEvent) -> None:
        """Tell the attempt to end, and take in nothing of its event."""
        live.note_told_to_end()
        self.discard_checkpoint_of(event)
        if isinstance(event, StepReported) and event.waits:
            self._outbox.emit(StepReply(event.trial, event.attempt, go_on=False))
        elif isinstance(event, SuggestRequest):
            self._outbox.emit(SuggestReply(event.trial, event.attempt, value=None))

    def abort(self, live: LiveAttempt, now: float, broken_limit: str | None = None) -> None:
        """Ask the attempt to end in mid-step. A second call kills it."""
        self.drop_held_event(live)
        self._outbox.emit(Abort(live.trial.id, live.number, kill=live.is_aborted))
        live.note_aborted(now, broken_limit)

    def drop_held_event(self, live: LiveAttempt) -> None:
        if (event := live.take_held_event()) is not None:
            self.discard_checkpoint_of(event)

    def discard_checkpoint_of(self, event: AttemptEvent) -> None:
        """Remove the checkpoint that came with an event that is not taken in."""
        if isinstance(event, StepReported | AttemptEnded) and event.checkpoint is not None:
            self._outbox.emit(Discard(event.checkpoint.id))

    def close(self, live: LiveAttempt, outcome: str, now: float) -> None:
        """Record that the attempt has ended."""
        trial = live.trial
        del self.live[trial.id]
        trial.end_attempt(now, outcome)
        was_paused = trial.decision is not None and trial.decision.status == "paused"
        self._state.pause_cost.ended(trial.id, self._state.seconds, was_paused)
