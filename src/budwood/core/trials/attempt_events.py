"""Routing each event of a live attempt to the part of the core that deals with it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from budwood.core.resources.allocator import Allocator
from budwood.core.state import RunState
from budwood.core.trials.attempts import LiveAttempt
from budwood.core.trials.exactness import mark_inexact
from budwood.core.trials.factory import TrialFactory
from budwood.core.trials.launcher import Launcher
from budwood.core.trials.lifecycle import Lifecycle
from budwood.core.trials.notes import release_waiting_notes, take_function_notes
from budwood.core.trials.ordering import TurnOrder
from budwood.core.trials.permits import Permits
from budwood.core.trials.retraining import Retraining
from budwood.core.trials.stall_detector import StallDetector
from budwood.core.trials.steps import StepHandler
from budwood.protocol.commands import HeartbeatReply, SuggestReply, WriteReport
from budwood.protocol.events import (
    AttemptEnded,
    AttemptEvent,
    AttemptStarted,
    CheckpointSaved,
    Event,
    FunctionNoted,
    Heartbeat,
    MonitorReported,
    StepReported,
    SuggestRequest,
    TransferDelayed,
    WarningIssued,
    WeightsInherited,
    WentOnInexactly,
)
from budwood.protocol.records import EVALUATIONS

_Handler = Callable[[LiveAttempt, Any, float], None]


def unhandled(event: Event) -> TypeError:
    """Returns the error to raise for an event that the core has no handler for."""
    return TypeError(f"the core has no handler for {type(event).__name__}: {event!r}")


class AttemptEventHandler:
    """Handles the events of attempts. A new kind of event needs an entry in `_handlers`."""

    def __init__(
        self,
        state: RunState,
        launcher: Launcher,
        steps: StepHandler,
        lifecycle: Lifecycle,
        factory: TrialFactory,
        allocator: Allocator,
        turns: TurnOrder,
        retraining: Retraining,
        stall_detector: StallDetector,
        permits: Permits,
    ) -> None:
        self._state = state
        self._settings = state.settings
        self._outbox = state.outbox
        self._launcher = launcher
        self._steps = steps
        self._lifecycle = lifecycle
        self._factory = factory
        self._allocator = allocator
        self._turns = turns
        self._retraining = retraining
        self._stall_detector = stall_detector
        self._permits = permits
        self._warnings_shown: set[str] = set()
        self._handlers: dict[type[Event], _Handler] = {
            AttemptStarted: self._started,
            StepReported: self._step_reported,
            SuggestRequest: self._apply_in_turn,
            AttemptEnded: self._ended,
            CheckpointSaved: self._checkpoint_saved,
            FunctionNoted: self._function_noted,
            Heartbeat: self._heartbeat,
            TransferDelayed: self._transfer_delayed,
            WeightsInherited: self._weights_inherited,
            WentOnInexactly: self._went_on_inexactly,
            WarningIssued: self._warning_issued,
            MonitorReported: self._monitor_reported,
        }

    def receive(self, event: AttemptEvent, now: float) -> None:
        """Handle the event, unless it is a duplicate or its attempt is over."""
        handler = self._handlers.get(type(event))
        if handler is None:
            raise unhandled(event)
        live = self._launcher.live.get(event.trial)
        if live is None or not live.accepts(event):
            return
        if live.is_retraining and not isinstance(event, AttemptStarted | TransferDelayed):
            self._retraining.receive(live, event, now)
        else:
            handler(live, event, now)

    # Events that the algorithms learn nothing from are handled at once, even in an ordered run.

    def _started(self, live: LiveAttempt, event: AttemptStarted, now: float) -> None:
        live.note_started(now)
        live.trial.note_attempt_started(now, event.members)
        self._permits.note_attempt_started()

    def _checkpoint_saved(self, live: LiveAttempt, event: CheckpointSaved, now: float) -> None:
        if live.must_rewind:
            self._steps.rewind(live)
        release_waiting_notes(live)
        self._steps.checkpoint_saved(live.trial, event.checkpoint)
        if event.waits:
            live.note_heard(now)
            self._steps.reply_again(live)

    def _function_noted(self, live: LiveAttempt, event: FunctionNoted, now: float) -> None:
        take_function_notes(live, event)

    def _heartbeat(self, live: LiveAttempt, event: Heartbeat, now: float) -> None:
        """A run that is ending need not wait for the end of a long step."""
        is_run_ending = self._state.ending is not None
        if event.in_step and is_run_ending and not live.is_redoing_steps:
            live.note_told_to_end()
        self._outbox.emit(
            HeartbeatReply(event.trial, event.attempt, halt=live.is_ending, again=is_run_ending)
        )

    def _transfer_delayed(self, live: LiveAttempt, event: TransferDelayed, now: float) -> None:
        # The wait for a turn is excused as a whole, so a delay within it must not be excused too.
        if live.held_event is None:
            live.excuse(event.seconds, now)

    def _weights_inherited(self, live: LiveAttempt, event: WeightsInherited, now: float) -> None:
        live.trial.note_inherited_weights(event.taken)

    def _went_on_inexactly(self, live: LiveAttempt, event: WentOnInexactly, now: float) -> None:
        mark_inexact(live, event.reason, self._outbox)

    def _warning_issued(self, live: LiveAttempt, event: WarningIssued, now: float) -> None:
        if event.text not in self._warnings_shown:
            self._warnings_shown.add(event.text)
            self._outbox.warn(live.trial, event.text)

    def _monitor_reported(self, live: LiveAttempt, event: MonitorReported, now: float) -> None:
        self._outbox.emit(
            WriteReport(event.trial, event.attempt, event.sequence, event.report, EVALUATIONS)
        )

    # Steps, requests of `bw.suggest` and ends wait for the trial's turn in an ordered run.

    def _step_reported(self, live: LiveAttempt, event: StepReported, now: float) -> None:
        if live.is_ending and not event.waits:
            self._permits.note_overrun(live)
        if live.must_rewind and not live.is_ending:
            if self._steps.put_off_rewinding(live, event):
                live.note_heard(now)
                return
            self._steps.rewind(live)
        self._apply_in_turn(live, event, now)

    def _ended(self, live: LiveAttempt, event: AttemptEnded, now: float) -> None:
        self._permits.forget(live)
        if self._permits.take_overrun(live) and event.outcome in ("returned", "gave up", "error"):
            # The steps that led to this end are not recorded, so the end cannot count either.
            self._launcher.discard_checkpoint_of(event)
            event = replace(
                event, outcome="obeyed", report=None, checkpoint=None, returned_score=False
            )
        self._apply_in_turn(live, event, now)

    def _apply_in_turn(self, live: LiveAttempt, event: AttemptEvent, now: float) -> None:
        if live.held_event is not None:  # The worker died while it waited for its turn.
            self._launcher.drop_held_event(live)
        if live.is_ending and not isinstance(event, AttemptEnded):
            self._launcher.turn_away(live, event)
        elif self._settings.ordered and self._turns.needs_turn(live, event):
            live.hold(event, now)
        else:
            self.apply(live, event, now)

    def apply(self, live: LiveAttempt, event: AttemptEvent, now: float) -> None:
        """Handle an event whose turn has come, or that needs no turn."""
        seconds_silent = now - live.last_heard_at
        live.note_heard(now)
        if isinstance(event, StepReported) and self._steps.is_beyond_max_steps(live.trial, event):
            self._steps.complete_at_max_steps(live)
            self._launcher.turn_away(live, event)
        elif isinstance(event, StepReported):
            if self._settings.watches_pace:
                self._stall_detector.note_step(live.trial.step, seconds_silent)
            self._steps.step_reported(live, event)
        elif isinstance(event, AttemptEnded):
            self._lifecycle.attempt_ended(live, event, now)
            self._allocator.note_attempt_ended()
        elif isinstance(event, SuggestRequest):
            self._suggest(live, event)
        else:
            raise unhandled(event)

    def _suggest(self, live: LiveAttempt, event: SuggestRequest) -> None:
        trial = live.trial
        answers_before = len(trial.suggested)
        value = self._factory.answer(trial, event.name, event.distribution)
        self._outbox.emit(SuggestReply(event.trial, event.attempt, value))
        # Only a new choice uses up a turn, because a later attempt does not ask for known values.
        if self._settings.ordered and len(trial.suggested) > answers_before:
            self._state.put_last_among_allocated(trial)
