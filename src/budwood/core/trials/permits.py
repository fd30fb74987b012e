"""Letting trials go on without asking, and recalling them once the core has something to say.

A step reply may be a *permit*: it names the later steps that need no reply, because the core would
only say to go on. A `Recall` takes the permit back. The worker then asks at its next step or batch,
so every order to pause, to stop or to halt is still the reply to a question.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

from budwood.core.scheduler_chain import SchedulerChain
from budwood.core.state import RunState
from budwood.core.trials.attempts import LiveAttempt
from budwood.protocol.commands import MOST_UNANSWERED_STEPS, NO_PERMIT, Permit, Recall

_TRIALS_AT_THE_END = 3
"""Every step asks once `total_steps` has only so many whole trials left.

From then on, the default scheduler may pause a trial at any step, to leave the rest to the leader.
"""
_GROWTH_OF_REACH = 4
"""A trial's rank is looked up for this many times the steps that its last permit was used for."""


class Permits:
    """Grants the permits, and knows which attempts hold one."""

    def __init__(
        self, state: RunState, schedulers: SchedulerChain, live: Mapping[int, LiveAttempt]
    ) -> None:
        self._state = state
        self._settings = settings = state.settings
        self._schedulers = schedulers
        self._live = live
        # If a leader's host is lost, an elastic group goes on without the reports that were there.
        may_change_leader = settings.least_workers < settings.most_workers and not settings.servers
        self._every_step_asks = settings.ordered or may_change_leader
        self._granted_at: dict[int, int] = {}
        """The step at which each holder of a permit got it, by the id of the trial."""
        self._overrun: set[int] = set()
        """The ids of the trials whose attempts have gone on after they should have ended."""
        self._premises = self._current_premises()
        self._has_told_of_ending = False

    def grant(self, live: LiveAttempt) -> Permit:
        """Returns the permit for an attempt that has asked, and is told to go on."""
        trial = live.trial
        steps_used = trial.step - self._granted_at.pop(trial.id, trial.step - 1)
        self.recall_outdated()
        may_end_soon = trial.decision is not None or self._state.ending is not None
        if self._every_step_asks or may_end_soon:
            return NO_PERMIT
        first_to_ask = min(
            trial.step + self._steps_for_each(), self._settings.max_steps or math.inf
        )
        if first_to_ask <= trial.step + 1:
            return NO_PERMIT

        reach = min(_GROWTH_OF_REACH * steps_used, MOST_UNANSWERED_STEPS)
        self._granted_at[trial.id] = trial.step
        return Permit(
            until=min(first_to_ask, self._schedulers.next_look(trial, reach)),
            unscored_until=min(first_to_ask, self._schedulers.next_unscored_look(trial)),
        )

    def _steps_for_each(self) -> float:
        """Returns the steps of `total_steps` that a trial may take for each reply.

        All the trials together get half of the spare steps, so that a recall reaches them in time.
        """
        state = self._state
        settings = self._settings
        if settings.total_steps == math.inf:
            return math.inf
        is_searching = state.steps_done < settings.search_steps
        budget = settings.search_steps if is_searching else settings.total_steps
        trial_length = state.last_step(state.max_steps) or 0
        spare_steps = budget - state.steps_done - _TRIALS_AT_THE_END * trial_length
        return spare_steps // (2 * max(len(state.allocated), 1))

    # Recalling.

    def recall_outdated(self) -> None:
        """Call this after every event. It recalls the attempts for which the run has changed."""
        if self._state.ending is not None and not self._has_told_of_ending:
            self._has_told_of_ending = True
            self._recall(self._live)  # An attempt with no permit may be halted in mid-step too.
        premises = self._current_premises()
        if premises != self._premises or (self._granted_at and self._steps_for_each() <= 1):
            self._premises = premises
            self._recall(self._granted_at)

    def _current_premises(self) -> tuple[object, ...]:
        """The length of a trial places the rungs, and the terms may raise the save threshold."""
        return self._state.max_steps, self._state.scoreboard.terms

    def note_attempt_started(self) -> None:
        """A permit that rests on a trial's rank has allowed only for the rivals of its time."""
        if self._schedulers.looks_by_rank:
            self._recall(self._granted_at)

    def recall(self, live: LiveAttempt) -> None:
        if live.trial.id in self._granted_at:
            self._recall([live.trial.id])

    def _recall(self, trial_ids: Iterable[int]) -> None:
        for trial_id in list(trial_ids):
            self._granted_at.pop(trial_id, None)
            self._state.outbox.emit(Recall(trial_id, self._live[trial_id].number))

    def forget(self, live: LiveAttempt) -> None:
        """The attempt is over, or has been told to end."""
        self._granted_at.pop(live.trial.id, None)

    # A recall that comes too late.

    def note_overrun(self, live: LiveAttempt) -> None:
        """The attempt was to end, but has gone on under its permit. Its later steps are void."""
        self._overrun.add(live.trial.id)
        self.recall(live)

    def take_overrun(self, live: LiveAttempt) -> bool:
        """Call this as the attempt ends. Returns True if the attempt has overrun."""
        has_overrun = live.trial.id in self._overrun
        self._overrun.discard(live.trial.id)
        return has_overrun
