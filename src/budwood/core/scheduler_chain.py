"""Putting questions to a run's schedulers, and making one answer of theirs."""

from __future__ import annotations

import math

from budwood.core.algorithms import Decision, Scheduler
from budwood.core.state import RunState
from budwood.core.view import RunView, TrialView
from budwood.protocol.records import TrialRecord


def _says_when_it_looks(scheduler: Scheduler) -> bool:
    """A subclass with an `after_step` of its own is not bound by its base's `next_look`."""
    owner = next(c for c in type(scheduler).__mro__ if {"after_step", "next_look"} & vars(c).keys())
    return owner is not Scheduler and "next_look" in vars(owner)


class SchedulerChain:
    def __init__(self, state: RunState, view: RunView) -> None:
        self._state, self._view, plan = state, view, state.plan
        self._all = plan.schedulers
        self._every_step = [scheduler for scheduler in self._all if not scheduler.needs_score]
        self._enders = [s for s in self._all if type(s).end_reason is not Scheduler.end_reason]
        counts_each_step = plan.ordered or plan.total_steps < math.inf or self._enders
        self._looks_ahead = not counts_each_step and all(map(_says_when_it_looks, self._all))

    def after_step(self, trial: TrialRecord, scored: bool) -> Decision | None:
        """A stop wins over a pause."""
        run, chosen = self._view._for("step", trial.id, trial.step), None
        for scheduler in self._all if scored else self._every_step:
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

    def next_look(self, trial: TrialRecord) -> float:
        """The first step at which the trial could be told anything but to go on."""
        if not self._looks_ahead:
            return 0
        run, view = self._view._for("look", trial.id), TrialView(self._state, trial)
        looks = [scheduler.next_look(run, view) for scheduler in self._all]
        return min([*looks, self._state.plan.max_steps or math.inf])

    def on_room(self, is_dry: bool = False) -> Decision | None:
        """The first scheduler that has an answer decides."""
        state = self._state
        for scheduler in self._all:
            decision = scheduler.on_room(
                self._view._for("room", len(state.trials), state.steps_done, is_dry=is_dry)
            )
            if decision is None:
                continue
            if not self._can_be_done(decision):
                raise TypeError(
                    f"{type(scheduler).__name__}.on_room must return None, bw.Decision.wait(...), "
                    "bw.Decision.resume(...) of one of run.paused, or bw.Decision.start(...), "
                    "which can replace one of run.members that is paused or has ended; "
                    f"not {decision!r}"
                )
            return decision
        return None

    def _can_be_done(self, decision: object) -> bool:
        match decision:
            case Decision("resume", _, trial):
                return trial in self._state.paused
            case Decision("start", _, int(trial)):
                return trial in self._state.members and self._state.members[trial].turn is None
            case Decision(action):
                return action in ("start", "wait")
        return False

    def end_reason(self) -> str | None:
        for scheduler in self._enders:
            if reason := scheduler.end_reason(self._view._for("end", self._state.steps_done)):
                return reason
        return None
