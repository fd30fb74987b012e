"""Finding work for the slots that are free."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator

from budwood.core.algorithms import Decision
from budwood.core.budgets import StepBudget
from budwood.core.ending import Ending, EndKind
from budwood.core.ranking.curves import Ranking
from budwood.core.resources.allocator import Allocator
from budwood.core.resources.claimants import Claimants
from budwood.core.retention.policy import Retention
from budwood.core.scheduler_chain import SchedulerChain
from budwood.core.state import RunState
from budwood.core.trials.factory import TrialFactory
from budwood.core.trials.failures import FailureWatch
from budwood.core.trials.launcher import Launcher
from budwood.core.trials.ordering import TurnOrder
from budwood.core.trials.settlement import Settlement
from budwood.core.trials.trial_state import TrialState
from budwood.protocol import causes


class SlotFiller:
    """Starts the trials that are due, then those that a scheduler picks, and then new trials."""

    def __init__(
        self,
        state: RunState,
        schedulers: SchedulerChain,
        step_budget: StepBudget,
        retention: Retention,
        failures: FailureWatch,
        launcher: Launcher,
        settlement: Settlement,
        factory: TrialFactory,
        allocator: Allocator,
        turns: TurnOrder,
    ) -> None:
        self._state = state
        self._settings = state.settings
        self._schedulers = schedulers
        self._step_budget = step_budget
        self._retention = retention
        self._failures = failures
        self._launcher = launcher
        self._settlement = settlement
        self._factory = factory
        self._allocator = allocator
        self._turns = turns
        self._claimants = Claimants(state, launcher.live, step_budget)
        self.why_idle = factory.why_no_trial
        """Why the last free slot got no work. The run ends for this reason if nothing runs."""

    def fill(self) -> None:
        """Start all the work that there is room for."""
        while self._may_allocate:
            self._allocator.allocate_queue()
            self._launch_allocated()
            if self._turns.is_out_of_step or self._turns.awaits_a_pause:
                return
            if not self._may_ask_algorithms:
                return
            self._stop_excess_paused_trials()
            free_slots = self._usable_slots()
            if not free_slots or not self._queue_more_work(free_slots):
                return

    @property
    def _may_allocate(self) -> bool:
        ending = self._state.ending
        if ending is None:
            return True
        # An ordered run that is cut short still gives out slots, as its later turns depend on them.
        return self._settings.ordered and ending.kind is not EndKind.BROKEN

    @property
    def _may_ask_algorithms(self) -> bool:
        ending = self._state.ending
        return ending is None or ending.kind not in (EndKind.SCHEDULER, EndKind.STORAGE)

    def _launch_allocated(self) -> None:
        """Launch an attempt for each trial that has a slot and no attempt, if it may run."""
        live = self._launcher.live
        for trial in self._claimants.take():
            # A trial with a pending decision only redoes steps, which the budget has counted.
            may_run = trial.decision is not None or self._step_budget.reserve_step(trial)
            is_ready = trial.id not in live and not self._allocator.is_displaced(trial)
            if may_run and is_ready and self._state.ending is None:
                self._launcher.launch(trial)

    def _stop_excess_paused_trials(self) -> None:
        state = self._state
        max_paused = self._settings.max_paused
        while len(state.paused) > max_paused:
            trial = max(self._candidates_to_stop(), key=self._hopelessness)
            state.outbox.log_decision(trial, "stop", causes.least_promising(max_paused))
            reason = causes.too_many_paused(trial.reason, max_paused)
            self._settlement.settle(trial, "stopped", reason)

    def _candidates_to_stop(self) -> Iterator[TrialState]:
        """Yields some of the paused trials, one of which is the least promising.

        A trial's place is slow to look up. If one loss ranks the trials, only the worst trial of
        each step can be the least promising.
        """
        trials_by_step = defaultdict(list)
        for trial in self._state.paused.values():
            trials_by_step[self._last_scored_step(trial)].append(trial)
        for step, trials in trials_by_step.items():
            ranking = self._state.by_step.at(step)
            if isinstance(ranking, Ranking) and self._settings.repeats == 1:
                losses = ranking.losses
                yield max(trials, key=lambda t: (losses.get(t.id, math.inf), -t.step, t.id))
            else:
                yield from trials

    def _last_scored_step(self, trial: TrialState) -> int:
        scored_steps = self._state.curves[trial.id].steps
        return scored_steps[-1] if scored_steps else trial.step

    def _hopelessness(self, trial: TrialState) -> tuple[float, int, int]:
        """Returns a sort key. It is highest for the trial that the largest share of others beat.

        Among equals it is highest for the trial with the fewest steps, and then for the newest.
        """
        step = self._last_scored_step(trial)
        if self._settings.repeats > 1:
            ranking = self._state.by_step.means_at(step)
            place = ranking.place(trial.first_repeat)
        else:
            ranking = self._state.by_step.at(step)
            place = ranking.place(trial.id)
        share_better = place / max(len(ranking), 1)
        return share_better, -trial.step, trial.id

    def _usable_slots(self) -> int:
        """Returns how many more trials could start now."""
        slots = self._allocator.trials_to_ask_for()
        if not slots or not self._step_budget.has_free_step():
            return 0
        if self._launcher.live and self._failures.is_in_doubt:
            return 0  # The running trials will show whether the function works at all.
        return slots

    def _queue_more_work(self, free_slots: int) -> bool:
        """Ask the schedulers, and else the searcher. Returns True if a trial was queued."""
        if (culprit := self._failures.failure_of_stranded_population()) is not None:
            self._state.end_run(Ending.population_stranded(culprit))
            return False
        if self._factory.create_urgent_confirmation():
            return True
        if (decision := self._schedulers.on_room()) is not None:
            return self._carry_out(decision)
        if self._factory.create(free_slots):
            return True
        if self._factory.suggestions.is_waiting:
            return False
        self.why_idle = self._factory.why_no_trial
        if self._state.paused and not self._settings.population:
            decision = self._schedulers.on_room(searcher_has_nothing=True)
        return decision is not None and self._carry_out(decision)

    def _carry_out(self, decision: Decision) -> bool:
        """Returns True if the scheduler's decision has queued a trial."""
        state = self._state
        paused = None if decision.trial is None else state.paused.get(decision.trial)
        if decision.suggestion is not None:
            new_trial = self._factory.create_one(decision.suggestion, replaces=decision.trial)
            if new_trial is None:
                self.why_idle = self._factory.why_no_trial
            elif paused is not None:
                reason = causes.replaced(new_trial.id, decision.reason)
                self._settlement.settle(paused, "stopped", reason)
            self._retention.sweep()
            return new_trial is not None
        if paused is not None:
            state.outbox.log_decision(paused, "resume", decision.reason)
            state.enqueue(paused)
            return True
        self.why_idle = Ending(EndKind.FINISHED, decision.reason)
        return False
