"""The trials of a run and the indexes over them. Every change to a trial's status passes here."""

from __future__ import annotations

import math
from bisect import bisect_left, insort
from collections.abc import Iterable
from typing import Any

from budwood.core.plan import Plan
from budwood.core.ranking.curves import Curve, Ranking, StepRankings, pareto_ranking
from budwood.core.ranking.seen_configs import SeenConfigs
from budwood.core.trials.pause_cost import PauseCost
from budwood.protocol import causes
from budwood.protocol.commands import Command, Supersede, WriteDecision, WriteTrial
from budwood.protocol.records import FINISHED, MOVES, Resources, Scalar, Scores, Status, TrialRecord

PastReport = tuple[int, int, dict[str, Scalar]]
"""A trial's id, a step, and metrics."""


class RunState:
    def __init__(
        self, plan: Plan, trials: Iterable[TrialRecord] = (), reports: Iterable[PastReport] = ()
    ) -> None:
        self.plan = plan
        self.trials: list[TrialRecord] = []
        self.curves: list[Curve] = []
        self.metrics: list[dict[str, Scalar]] = []
        """Each trial's newest value of every metric."""
        self.tried = SeenConfigs(plan.space, open_ended=not plan.space and plan.has_budget)
        self.counts = dict.fromkeys(MOVES, 0)
        self.steps_done = 0
        self.configurations = 0
        self.max_steps: int | None = None
        """The longest `bw.steps` loop so far."""

        self.ranking = Ranking(plan.goal)
        """Trials that have a score and have not failed."""
        self.finished = Ranking(plan.goal)
        """Completed and stopped trials, whose scores can no longer change."""
        self.pareto = pareto_ranking(plan.goal) if plan.goal.has_front else None
        self.finished_pareto = pareto_ranking(plan.goal) if plan.goal.has_front else None
        """The same two by all the objectives, if there are several."""
        self.by_step = StepRankings(plan.goal, self.curves)
        self.scoreless: list[int] = []
        self.failed: list[int] = []
        self.paused: dict[int, TrialRecord] = {}
        """Trials that wait for the scheduler's word."""
        self.queue: dict[int, TrialRecord] = {}
        """Trials that are due to run and wait for resources, in turn."""
        self.seated: dict[int, TrialRecord] = {}
        """Trials that hold resources, in turn."""
        self.members: dict[int, TrialRecord] = {}
        """If the run has a population: the trials that no other has replaced."""
        self.donors: dict[int, TrialRecord] = {}
        """Trials that have an offer."""
        self.seconds = plan.seconds_spent
        self.pause_cost = PauseCost()

        self._commands: list[Command] = []
        self._changed: dict[int, TrialRecord] = {}
        self._turns = 0
        self._load(list(trials), reports)

    def _load(self, trials: list[TrialRecord], reports: Iterable[PastReport]) -> None:
        for trial in trials:
            self.add(trial, self.key(trial))
            self.steps_done += max(trial.reached - trial.first_step, 0)
            self.note_max_steps(trial, trial.max_steps)
        for trial_id, step, metrics in reports:
            self._extend_curve(trial_id, step, metrics)
        due = [trial for trial in trials if trial.turn is not None]
        for trial in sorted(due, key=lambda trial: (not trial.seated, trial.turn)):
            self.queue[trial.id] = trial
            self._turns = max(self._turns, trial.turn or 0)
        self._changed.clear()
        if self.plan.code_changed:
            self.tried.note_code_change()

    def config(self, trial: TrialRecord) -> dict[str, Any]:
        config: dict[str, Any] = self.plan.space.codec.loads(trial.config)
        return config

    def key(self, trial: TrialRecord) -> str:
        """What tells its configuration from others, before any call of `bw.suggest`."""
        config = self.config(trial)
        for suggested in trial.suggested:
            del config[suggested.name]
        return self.plan.space.codec.key(config)

    def need(self, trial: TrialRecord) -> Resources:
        """What each of the trial's workers needs."""
        need = self.plan.resources
        return need(self.config(trial)) if callable(need) else need

    def loss(self, trial: TrialRecord) -> float:
        return self.plan.goal.loss(trial.scores)

    def emit(self, command: Command) -> None:
        self._commands.append(command)

    def touch(self, trial: TrialRecord) -> None:
        """Have the trial written to the record."""
        self._changed[trial.id] = trial

    def decided(self, trial: TrialRecord | None, action: str, reason: str) -> None:
        trial_id, step = (trial.id, trial.step) if trial else (None, None)
        self.emit(WriteDecision(trial_id, step, action, reason))

    def drain(self) -> list[Command]:
        commands, self._commands = self._commands, []
        while self._changed:
            commands.append(WriteTrial(self._changed.popitem()[1]))
        return commands

    def add(self, trial: TrialRecord, key: str) -> None:
        assert trial.id == len(self.trials)
        self.trials.append(trial)
        self.curves.append(Curve())
        self.metrics.append({})
        self.counts[trial.status] += 1
        if trial.repeat_of is None:
            self.configurations += trial.picked is None
            self.tried.add(trial.id, key, trial.suggested)
        if self.plan.population:
            self.members[trial.id] = trial
            if trial.replaces is not None:
                self.members.pop(trial.replaces, None)
        if trial.offer:
            self.donors[trial.id] = trial
        self._index(trial)

    def move(self, trial: TrialRecord, status: Status, reason: str | None = None) -> None:
        if status != trial.status and status not in MOVES[trial.status]:
            raise AssertionError(f"a {trial.status} trial cannot become {status}: {trial}")
        if trial.status in FINISHED:
            _remove(self.scoreless, trial.id)
            _remove(self.failed, trial.id)
            self._rank_finished(trial, None)
        self.counts[trial.status] -= 1
        self.counts[status] += 1
        trial.status, trial.reason = status, reason
        trial.cause = None if reason is None else causes.cause_of_old_reason(reason)
        self._index(trial)

    def _index(self, trial: TrialRecord) -> None:
        self._rank(trial)
        self.paused.pop(trial.id, None)
        if trial.status == "paused" and trial.turn is None:
            self.paused[trial.id] = trial
        elif trial.status in FINISHED:
            self.tried.finish(trial.id)
            if trial.id not in self.ranking.losses and (
                trial.needs_score or trial.status == "failed"
            ):
                insort(self.scoreless, trial.id)
            if trial.status == "failed":
                insort(self.failed, trial.id)
            else:
                self._rank_finished(trial, trial.scores or (math.inf,))

    def _rank(self, trial: TrialRecord) -> None:
        scores = None if trial.status == "failed" else trial.scores
        self.ranking.set(trial.id, scores)
        if self.pareto is not None:
            self.pareto.set(trial.id, scores)
        self.touch(trial)

    def _rank_finished(self, trial: TrialRecord, scores: Scores | None) -> None:
        self.finished.set(trial.id, scores)
        if self.finished_pareto is not None:
            self.finished_pareto.set(trial.id, scores)

    def enqueue(self, trial: TrialRecord) -> None:
        """Make the trial due to run."""
        self._place(trial, self.queue)

    def seat(self, trial: TrialRecord) -> None:
        """Put the trial last among those that hold resources."""
        self._place(trial, self.seated)

    def dismiss(self, trial: TrialRecord) -> None:
        self._place(trial, None)

    def _place(self, trial: TrialRecord, line: dict[int, TrialRecord] | None) -> None:
        for other in (self.paused, self.queue, self.seated):
            other.pop(trial.id, None)
        self._turns += 1
        trial.turn, trial.seated = None if line is None else self._turns, line is self.seated
        if line is not None:
            line[trial.id] = trial
        self.touch(trial)

    def free_seat(self, preferred: int = 0, skip: int = 0) -> int:
        """`preferred` if that is free; or else the lowest free one, after `skip` others."""
        taken = {trial.seat for trial in self.seated.values()}
        if preferred not in taken and not skip:
            return preferred
        return [seat for seat in range(len(taken) + skip + 1) if seat not in taken][skip]

    def budgets(self) -> list[tuple[float, float]]:
        """For trials, steps and seconds: how much is spent, and how much there is."""
        plan, length = self.plan, self.capped(self.max_steps)
        if plan.population and length:
            spent = sum(
                1 if t.status == "completed" else t.step / length for t in self.members.values()
            )
            trials: float = plan.population
        else:
            spent = len(self.trials) - len(self.seated) - len(self.queue)
            spent += sum(trial.step / length for trial in self.seated.values()) if length else 0
            finite = bool(plan.space) and not (self.trials and self.trials[0].suggested)
            trials = min(plan.trials, plan.space.size * plan.repeats if finite else math.inf)
        return [(spent, trials), (self.steps_done, plan.total_steps), (self.seconds, plan.seconds)]

    def share_spent(self, by_the_clock: bool) -> float:
        return min(max(spent / size for spent, size in self.budgets()[: 2 + by_the_clock]), 1)

    def note_max_steps(self, trial: TrialRecord, max_steps: int | None) -> None:
        if max_steps is not None:
            trial.max_steps = max_steps
            self.max_steps = max(self.max_steps or 0, max_steps)

    def capped(self, max_steps: int | None) -> int | None:
        """The end of a `bw.steps` loop or the run's `max_steps`, whichever comes first."""
        cap = self.plan.max_steps
        return min(max_steps, cap) if max_steps and cap else max_steps or cap

    def add_step(self, trial: TrialRecord, step: int, metrics: dict[str, Scalar]) -> bool:
        """Take in a report. Returns whether it holds the objective."""
        trial.step = step
        if step > trial.reached:
            self.steps_done += step - trial.reached
            trial.reached = step
        self.touch(trial)
        scored = self._extend_curve(trial.id, step, metrics)
        if scored:
            curve = self.curves[trial.id]
            self.by_step.refresh(trial.id, curve.steps[-2] if len(curve.steps) > 1 else -1, step)
            self._rescore(trial)
        return scored

    def _extend_curve(self, trial_id: int, step: int, metrics: dict[str, Scalar]) -> bool:
        self.metrics[trial_id].update(metrics)
        goal, curve = self.plan.goal, self.curves[trial_id]
        is_simple = goal.is_plain or not goal.objectives
        scores = goal.scores(metrics) if is_simple else curve.assemble(goal, step, metrics)
        if scores is not None:
            curve.put(step, scores, goal.loss(scores))
        return scores is not None

    def roll_back(
        self, trial: TrialRecord, step: int | None, before_attempt: int | None = None
    ) -> None:
        """Forget what the trial reported after `step`, or with None all of it."""
        from_step = 0 if step is None else step + 1
        trial.step, trial.returned = trial.first_step if step is None else step, False
        self.touch(trial)
        self.emit(Supersede(trial.id, from_step, before_attempt=before_attempt))
        self.curves[trial.id].roll_back(from_step)
        self.by_step.refresh(trial.id)
        self._rescore(trial)

    def _rescore(self, trial: TrialRecord) -> None:
        curve = self.curves[trial.id]
        index = -1 if trial.returned or self.plan.goal.score == "last" else curve.best
        before = trial.scores
        if curve.steps and curve.losses[index] < math.inf:
            trial.scores, trial.score_step = curve.scores[index], curve.steps[index]
        else:
            trial.scores, trial.score_step = None, 0
        if trial.scores != before:
            self._rank(trial)


def _remove(ids: list[int], trial_id: int) -> None:
    index = bisect_left(ids, trial_id)
    if ids[index : index + 1] == [trial_id]:
        del ids[index]
