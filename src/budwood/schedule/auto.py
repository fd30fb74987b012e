"""What `scheduler="auto"` does: successive halving, with a fixed share for each rung.

ASHA lets a trial pass if it ranks well among all earlier ones. Under a searcher that learns,
nearly every new trial does, and few configurations get tried. Here only so many may pass, and the
places go to those that wait at the rung with the best forecast.
"""

from __future__ import annotations

import math
from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass

from budwood.core.algorithms import Decision, Scheduler
from budwood.core.view import RunView, TrialView
from budwood.protocol.goal import INFEASIBLE

_FIRST_RUNG = 1 / 64
"""Of a trial's length, at least. The rungs are powers of two."""
_FIRST_SHARE, _SHARE = 0.4, 0.5
_HOPEFUL = 0.7
"""The share of a rung that is worth a checkpoint."""
_ENOUGH = 12
"""So many must have reached a rung before its worst are stopped. From twice as many trials on,
the best of a rung passes out of turn."""
_LIKELY, _AT_BEST = 0.5, 2
"""What each doubling of the steps will gain, as a multiple of what the last one did."""
_LAST_CALL = "it is in the lead as the budget runs out"


@dataclass(frozen=True)
class _Ladder:
    first: int
    top: int
    length: int

    @classmethod
    def of(cls, run: RunView) -> _Ladder | None:
        """With no length there is no telling how early a step is, and nothing is stopped."""
        if (length := run.max_steps) is None or length < 2:
            return None
        first = 1 << (math.ceil(length * _FIRST_RUNG) - 1).bit_length()
        return cls(first, 1 << (length * 3 // 4).bit_length() - 1, length)

    def rung(self, step: int) -> int | None:
        """The highest one at or below `step`."""
        return min(1 << step.bit_length() - 1, self.top) if step >= self.first else None

    def after(self, rung: int) -> int:
        return 2 * rung if rung < self.top else self.length

    def share(self, run: RunView, rung: int) -> float:
        """How many may pass. If only trials are scarce, their cube root get to the end."""
        usual = _FIRST_SHARE if rung == self.first else _SHARE
        if run.steps_left < math.inf:
            return usual
        rungs, trials = (self.top // self.first).bit_length(), len(run.trials) + run.trials_left
        return max(usual, float(trials ** (-2 / 3 / rungs)))


def _forecast(trial: TrialView, factor: float, length: int) -> float:
    """Its loss at its end. The most to hope of an infeasible trial is that it becomes feasible."""
    step = trial.steps[-1]
    half = min(trial.losses[: (count := bisect_right(trial.steps, step // 2))], default=math.inf)
    if trial.loss < INFEASIBLE <= half < math.inf:
        half = trial.points[count - 1][0]
    gain = max(half - trial.loss, 0) if half < math.inf else 0
    forecast = trial.loss - factor * gain * math.log2(max((trial.max_steps or length) / step, 1))
    return forecast if trial.loss < INFEASIBLE else max(forecast, INFEASIBLE)


class _Rung:
    """One rung, as it is now."""

    def __init__(self, run: RunView, ladder: _Ladder, step: int) -> None:
        self._run, self._ladder, self.step = run, ladder, step
        self.ranking, self.share = run.ranking(step), ladder.share(run, step)
        self._has_front = len(run.directions) > 1

    def standing(self, trial: TrialView) -> str:
        return f"ranked {self.ranking.place(trial) + 1} of {len(self.ranking)} at step {self.step}"

    def is_among(self, share: float, trial: TrialView) -> bool:
        return self.ranking.place(trial) < share * len(self.ranking)

    def passed(self, asking: TrialView | None) -> int:
        """How many have been let through."""
        rung, own = self._ladder.rung, asking.id if asking else None
        on_the_way = (t.steps for t in self._run.running if t.id != own)
        arrived = len(self._run.ranking(self._ladder.after(self.step)))
        return arrived + sum(bool(steps) and rung(steps[-1]) == self.step for steps in on_the_way)

    def may_win(self, trial: TrialView) -> bool:
        """Unless its curve is too flat to reach the leader's score, and is behind the leader's."""
        overall = self._run.ranking()
        if self._has_front or self.step < 4 * self._ladder.first or not overall:
            return True
        best, leader = overall[0][0], self._run.trials[overall[0][1]]
        hope = _forecast(trial, _AT_BEST, self._ladder.length)
        if hope <= best or hope == INFEASIBLE:
            return True
        index = bisect_right(leader.steps, trial.steps[-1])
        return 0 < index < len(leader.steps) and trial.losses[-1] <= leader.losses[index - 1]

    def next_up(
        self, waiting: list[TrialView], asking: TrialView | None = None
    ) -> TrialView | None:
        """The one of these that may pass now."""
        run, passed = self._run, self.passed(asking)
        hopefuls = [trial for trial in waiting if not passed or self.may_win(trial)]
        if not hopefuls:
            return None
        is_closing = not run.trials_left
        if is_closing or len(run.trials) >= 2 * _ENOUGH:
            for trial in hopefuls:
                if not self.ranking.place(trial):
                    return trial
        places = self.share * len(self.ranking)
        if passed >= (math.ceil(places) if is_closing else math.floor(places)):
            return None
        if self._has_front:
            return min(hopefuls, key=self.ranking.place)
        return min(hopefuls, key=lambda trial: _forecast(trial, _LIKELY, self._ladder.length))

    def admits(self, trial: TrialView) -> bool:
        """For a trial that cannot wait. The bar rises when more than the share have passed."""
        if not (passed := self.passed(trial)):
            return self.is_among(self.share, trial)
        room = min(self.share * len(self.ranking) / passed, 1)
        return self.is_among(self.share * room**4, trial) and self.may_win(trial)


def _waiting(run: RunView, ladder: _Ladder) -> dict[int, list[TrialView]]:
    by_rung = defaultdict(list)
    for trial in run.paused:
        if trial.steps and (rung := ladder.rung(trial.steps[-1])):
            by_rung[rung].append(trial)
    return by_rung


def _is_last_call(run: RunView, trial: TrialView, length: int) -> bool:
    """It is in the lead, and the budget leaves it just enough steps to get to its end.

    If they are too few for that in any case, half of the budget still goes to searching.
    """
    needed, left = (trial.max_steps or length) - trial.step, run.steps_left
    is_tight = left <= 1.2 * needed * max(len(run.running), 1)
    if not is_tight or trial.score is None or run.ranking().place(trial):
        return False
    return left >= needed or run.share_spent >= 0.5


def _owner_of_the_rest(run: RunView, length: int) -> TrialView | None:
    """The leader, if other trials would take the steps that it needs. Seconds they cannot take."""
    left = run.total_steps - run.steps_done
    if left > 3 * length or len(run.directions) > 1 or not run.ranking():
        return None
    leader = run.trials[run.ranking()[0][1]]
    needed = (leader.max_steps or length) - leader.step
    is_open = needed > 0 and leader.status in ("running", "pending", "paused")
    is_due = left < 1.2 * needed + len(run.running) and (left >= needed or run.share_spent >= 0.5)
    return leader if is_open and is_due else None


def _affords_all(run: RunView, trial: TrialView, length: int) -> bool:
    """The budget has the steps to train every configuration of a finite space to its end."""
    needed = run.space.size * run.repeats * length if run.space else math.inf
    return needed <= run.steps_done + run.steps_left < math.inf and not trial.suggested


class AutoScheduler(Scheduler):
    def after_step(self, run: RunView, trial: TrialView) -> Decision | None:
        if not (ladder := _Ladder.of(run)):
            return None
        if (owner := _owner_of_the_rest(run, ladder.length)) and owner.id != trial.id:
            return Decision.pause(f"the rest of the budget is for the leader, trial {owner.id}")
        if not (step := ladder.rung(trial.step)) or trial.previous_step >= step:
            return None
        if trial.losses[-1] == math.inf:
            return Decision.stop(f"its score at step {trial.step} was not finite")
        if owner or _is_last_call(run, trial, ladder.length):
            return None
        if _affords_all(run, trial, ladder.length):
            return None
        rung = _Rung(run, ladder, step)
        if trial.pause_steps > ladder.after(step) - step:  # Dearer than getting to the next rung.
            return None if rung.admits(trial) else Decision.stop(rung.standing(trial))
        if len(rung.ranking) >= _ENOUGH and not rung.is_among(_HOPEFUL, trial):
            return Decision.stop(rung.standing(trial))
        chosen = rung.next_up([trial, *_waiting(run, ladder).get(step, ())], asking=trial)
        reason = f"{rung.standing(trial)}, with no place for it"
        return None if chosen is trial else Decision.pause(reason)

    def next_look(self, run: RunView, trial: TrialView) -> float:
        if not (ladder := _Ladder.of(run)):
            return math.inf
        passed = ladder.rung(trial.steps[-1]) if trial.steps else None
        return ladder.first if passed is None else ladder.after(passed)

    def on_room(self, run: RunView) -> Decision | None:
        if not (ladder := _Ladder.of(run)):
            return None
        if owner := _owner_of_the_rest(run, ladder.length):
            if owner.status == "paused":
                return Decision.resume(owner, _LAST_CALL)
            return Decision.wait(f"the rest of the budget is for trial {owner.id}")
        waiting = sorted(_waiting(run, ladder).items(), reverse=True)
        for trial in (trial for _, trials in waiting for trial in trials):
            if _is_last_call(run, trial, ladder.length):
                return Decision.resume(trial, _LAST_CALL)
        for step, trials in waiting:
            rung = _Rung(run, ladder, step)
            if chosen := rung.next_up(trials):
                return Decision.resume(chosen, rung.standing(chosen))
        if waiting and not run.trials_left and run.steps_left < math.inf and not run.untried():
            paused = (trial for _, trials in waiting for trial in trials)
            chosen = min(paused, key=lambda trial: _forecast(trial, _LIKELY, ladder.length))
            return Decision.resume(chosen, "the space is used up, but the budget is not")
        return None
