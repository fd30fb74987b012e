"""The turns of a run with `ordered=True`, which make its results independent of timing.

The trials that hold a slot stand in a line, and an event waits until its trial is first in line.
The line is part of the record. After a crash, trials first redo the steps since their checkpoints,
out of turn and with no algorithm asked. The run then goes on exactly as it would have.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from budwood.core.ending import EndKind
from budwood.core.resources.allocator import Allocator
from budwood.core.state import RunState
from budwood.core.trials.attempts import LiveAttempt
from budwood.core.trials.launcher import Launcher
from budwood.core.trials.lifecycle import Lifecycle, RunAgain
from budwood.core.trials.settlement import Settlement
from budwood.core.trials.trial_state import TrialState
from budwood.protocol.events import AttemptEnded, AttemptEvent


class Turn(NamedTuple):
    """An event whose turn has come, with the attempt that sent it."""

    live: LiveAttempt
    event: AttemptEvent


class TurnOrder:
    """Decides which events of an ordered run must wait, and which of them is handled next."""

    def __init__(
        self,
        state: RunState,
        launcher: Launcher,
        lifecycle: Lifecycle,
        settlement: Settlement,
        allocator: Allocator,
    ) -> None:
        self._state = state
        self._live = launcher.live
        self._launcher = launcher
        self._lifecycle = lifecycle
        self._settlement = settlement
        self._allocator = allocator
        self._feed = state.new_feed()
        self._irregular: dict[int, TrialState] = {}

    def needs_turn(self, live: LiveAttempt, event: AttemptEvent) -> bool:
        """Returns False for an event that an unbroken run would not have had."""
        if isinstance(event, AttemptEnded):
            transition = self._lifecycle.transition_for(live, event)
            if isinstance(transition, RunAgain):
                return False
        return not live.is_redoing_steps

    @property
    def is_out_of_step(self) -> bool:
        """True if the run is ordered, and its state is not yet what an unbroken run would have."""
        if not self._state.settings.ordered:
            return False
        if self._any_is_catching_up or self._allocator.lacks_slots_for_order:
            return True
        if self._state.ending is None:
            return False
        # No attempt is launched any more, so a trial that is behind will stay behind.
        return any(trial.step < trial.furthest_step for trial in self._irregular_trials())

    @property
    def awaits_a_pause(self) -> bool:
        """True if the run is ordered, and a checkpoint that is to come may yet call a pause off.

        Had the checkpoint come with its report, the algorithms would never have seen this state.
        """
        if not self._state.settings.ordered or self._state.settings.population:
            return False
        return any(live.is_saving_for_a_pause for live in self._irregular_attempts())

    @property
    def _any_is_catching_up(self) -> bool:
        """True if an attempt is redoing steps, or is about to end and may lose steps by that."""
        return any(
            live.is_redoing_steps or (live.is_suspended and live.held_event is None)
            for live in self._irregular_attempts()
        )

    def _irregular_trials(self) -> Collection[TrialState]:
        """Returns the few trials with a slot that are behind, or whose attempts are ending."""
        for trial in self._feed.take():
            live = self._live.get(trial.id)
            is_behind = trial.id in self._state.allocated and trial.step < trial.furthest_step
            if is_behind or (live is not None and (live.is_ending or live.is_redoing_steps)):
                self._irregular[trial.id] = trial
            else:
                self._irregular.pop(trial.id, None)
        return self._irregular.values()

    def _irregular_attempts(self) -> list[LiveAttempt]:
        return [self._live[each.id] for each in self._irregular_trials() if each.id in self._live]

    def next_turn(self, now: float) -> Turn | None:
        """Returns the event whose turn it is, if that event has come."""
        first = self._first_in_line()
        is_ending = self._state.ending is not None
        if first is None or (is_ending and self.is_out_of_step and not self._any_is_catching_up):
            self._turn_away_held_events(now)
            return None
        if first.held_event is None or self.is_out_of_step:
            return None
        event = first.take_held_event()
        assert event is not None
        first.excuse_wait_for_turn(now)
        return Turn(first, event)

    def _first_in_line(self) -> LiveAttempt | None:
        """Returns None if no more turns can be taken."""
        ending = self._state.ending
        if ending is None:
            # A trial that has no attempt lacks a step of the budget, and holds nobody up.
            for trial_id in self._state.allocated:
                if trial_id in self._live:
                    return self._live[trial_id]
        elif ending.kind in (EndKind.INTERRUPTED, EndKind.OUT_OF_TIME):
            # A later call goes on with the same line, so no trial may pass one that has ended.
            if self._state.allocated:
                return self._live.get(next(iter(self._state.allocated)))
        else:
            # The run ends at a point of its own order. Only what was decided by then is completed.
            for live in self._live.values():
                if live.ends_by_decision:
                    return live
        return None

    def _turn_away_held_events(self, now: float) -> None:
        """Drop the events that wait for a turn, as those turns will never come.

        A later call redoes the steps, and has the same events.
        """
        for live in list(self._live.values()):
            event = live.take_held_event()
            if event is not None:
                self._launcher.turn_away(live, event)
            if isinstance(event, AttemptEnded):
                # The real outcome must not count out of turn, so the attempt counts as cut short.
                self._launcher.close(live, "obeyed", now)
                self._settlement.await_next_attempt(live.trial, self._state.halt_reason)
