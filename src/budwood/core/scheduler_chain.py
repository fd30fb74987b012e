"""Putting questions to all of a run's schedulers, and making one answer out of theirs."""

from __future__ import annotations

import math

from budwood.core.algorithms import Decision, Scheduler, SchedulerByRank
from budwood.core.ending import Ending, EndKind
from budwood.core.plan import Plan
from budwood.core.state import RunState
from budwood.core.view import TrialView, ViewProvider
from budwood.protocol.records import TrialRecord


class SchedulerChain:
    """The schedulers of a run, which the rest of the core asks as if they were one."""

    def __init__(self, plan: Plan, state: RunState, views: ViewProvider) -> None:
        self._state = state
        self._views = views
        self._schedulers = plan.schedulers
        self._needing_no_score = [each for each in plan.schedulers if not each.needs_score]
        self._able_to_end_run = [each for each in plan.schedulers if _may_end_run(each)]
        self._judges = [each for each in plan.schedulers if _judges_steps(each)]
        all_look_ahead = all(_tells_its_next_look(each) for each in self._judges)
        self._looks_at_each_score = bool(self._able_to_end_run) or not all_look_ahead
        by_rank = any(isinstance(each, SchedulerByRank) for each in self._judges)
        self.looks_by_rank = by_rank and not self._looks_at_each_score
        """`next_look` holds only until another attempt starts."""
        self.hears_every_step = not all(_is_built_in(each) for each in self._judges)
        """A scheduler of the user's is also told of the steps before its next look."""

    def after_step(self, trial: TrialRecord, scored: bool) -> Decision | None:
        """Returns the first decision to stop the trial, or else the first decision to pause it."""
        if trial.confirms:
            return self._decide_on_confirmation(trial)
        schedulers = self._schedulers if scored else self._needing_no_score
        if not schedulers:
            return None
        run = self._views.for_question("step", trial.id, trial.step)
        chosen = None
        for scheduler in schedulers:
            decision = scheduler.after_step(run, TrialView(self._state, trial))
            if decision is None:
                continue
            if not isinstance(decision, Decision) or decision.action not in ("pause", "stop"):
                raise TypeError(
                    f"{type(scheduler).__name__}.after_step must return None, "
                    f"bw.Decision.pause(...) or bw.Decision.stop(...), not {decision!r}"
                )
            if chosen is None or (chosen.action == "pause" and decision.action == "stop"):
                chosen = decision
        return chosen

    def _decide_on_confirmation(self, trial: TrialRecord) -> Decision | None:
        """No scheduler judges a repeat of `confirm`, as it would keep only the lucky repeats."""
        if trial.step < self._last_step_of_confirmation(trial):
            return None
        return Decision.stop(f"it has got as far as trial {trial.first_repeat}")

    def _last_step_of_confirmation(self, trial: TrialRecord) -> float:
        """A configuration whose trials were all stopped is run again for just as long."""
        earlier = [each for each in self._state.scoreboard.repeats_of(trial) if not each.confirms]
        if self._state.scoreboard.terms.needs_the_end:
            return math.inf
        if any(each.status in ("completed", "paused") for each in earlier):
            return math.inf
        return max(each.step for each in earlier)

    def next_look(self, trial: TrialRecord, reach: int) -> float:
        """Returns the first step at which a score could lead to anything but going on.

        A scheduler that must work this out step by step looks `reach` steps ahead.
        """
        if self._looks_at_each_score:
            return 0
        if trial.confirms:
            return self._last_step_of_confirmation(trial)
        run = self._views.for_question("look", trial.id)
        trial_view = TrialView(self._state, trial)
        rivals = len(self._state.allocated) + len(self._state.queue) - 1
        looks = (
            scheduler.next_look_by_rank(run, trial_view, rivals, reach)
            if isinstance(scheduler, SchedulerByRank)
            else scheduler.next_look(run, trial_view)
            for scheduler in self._judges
        )
        return min(looks, default=math.inf)

    def next_unscored_look(self, trial: TrialRecord) -> float:
        """Returns the same as `next_look`, for a report that has no score."""
        if trial.confirms:
            return self._last_step_of_confirmation(trial)
        return self.next_look(trial, reach=0) if self._needing_no_score else math.inf

    def on_room(self, *, searcher_has_nothing: bool = False) -> Decision | None:
        """Returns what to do with a free slot. The first scheduler that has an answer decides."""
        state = self._state
        for scheduler in self._schedulers:
            run = self._views.for_question(
                "room",
                len(state.trials),
                state.steps_done,
                searcher_has_nothing=searcher_has_nothing,
            )
            decision = scheduler.on_room(run)
            if decision is None:
                continue
            if not self._is_valid_for_a_free_slot(decision):
                raise TypeError(
                    f"{type(scheduler).__name__}.on_room must return None, bw.Decision.wait(...), "
                    "bw.Decision.resume(...) of one of run.paused, or bw.Decision.start(...), "
                    "which can replace one of run.members that is paused or has ended; "
                    f"not {decision!r}"
                )
            return decision
        return None

    def _is_valid_for_a_free_slot(self, decision: object) -> bool:
        match decision:
            case Decision(action="resume", trial=resumed):
                return resumed in self._state.paused
            case Decision(action="start", trial=int(replaced)):
                member = self._state.members.get(replaced)
                return member is not None and member.turn is None
            case Decision(action="start" | "wait"):
                return True
        return False

    def end_reason(self) -> str | None:
        """Returns why the whole run should end now, if any scheduler thinks so."""
        for scheduler in self._able_to_end_run:
            reason = scheduler.end_reason(self._views.for_question("end", self._state.steps_done))
            if reason:
                return reason
        return None

    def end_run_if_asked(self) -> None:
        if self._able_to_end_run and (reason := self.end_reason()) is not None:
            self._state.end_run(Ending(EndKind.SCHEDULER, reason))


def _may_end_run(scheduler: Scheduler) -> bool:
    return type(scheduler).end_reason is not Scheduler.end_reason


def _judges_steps(scheduler: Scheduler) -> bool:
    return getattr(scheduler.after_step, "__func__", None) is not Scheduler.after_step


def _is_built_in(scheduler: Scheduler) -> bool:
    return type(scheduler).__module__.startswith("budwood.")


def _tells_its_next_look(scheduler: Scheduler) -> bool:
    """Returns True if the scheduler has a next look that holds for its `after_step`.

    A subclass with an `after_step` of its own is not bound by the next look of its base.
    """
    name = "next_look_by_rank" if isinstance(scheduler, SchedulerByRank) else "next_look"
    for cls in type(scheduler).__mro__:
        if name in vars(cls):
            return cls is not Scheduler
        if "after_step" in vars(cls):
            return False
    return False
