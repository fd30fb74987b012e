"""Training a winner up to its best step again, if that step has no checkpoint.

The step was not saved because saving would have held training up, or its checkpoint was damaged.
Retraining comes after the rest of the run, and only adds the checkpoint. The trial keeps its
status, its history and its score, so a kill or an error during the retraining loses nothing.
"""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass, field

from budwood.core.resources.pool import why_it_cannot_fit
from budwood.core.state import RunState
from budwood.core.trials.attempts import LiveAttempt
from budwood.core.trials.lifecycle import Lifecycle
from budwood.protocol.commands import (
    Announce,
    Command,
    Discard,
    HeartbeatReply,
    StepReply,
    SuggestReply,
    WriteReport,
)
from budwood.protocol.events import (
    AttemptEnded,
    AttemptEvent,
    CheckpointSaved,
    Heartbeat,
    StepReported,
    SuggestRequest,
)
from budwood.protocol.records import CheckpointRecord, Position, Resources, Scalar, TrialRecord

_ROUNDING = 1e-6
"""Scores that differ by less than this share count as the same."""
_WHY = (
    "Its checkpoint was lost, or saving it would have held training up (checkpoint_every=0 saves "
    "every step). What those steps write outside bw.context().dir is written again"
)
_WORTH_ANOTHER_TRY = ("lost", "obeyed", "damaged checkpoint", "unreadable checkpoint")


@dataclass
class _Task:
    """One checkpoint to train for."""

    trial: TrialRecord
    step: int
    returned_values: tuple[tuple[int, str], ...]
    """What the ranks of a group returned the first time."""
    tries: int = 0
    reported: dict[str, Scalar] = field(default_factory=dict)
    """What the step has reported this time."""
    is_hopeless: bool = False


class Retraining:
    """The last phase of a run. It takes the winners that lack a checkpoint one after another."""

    def __init__(self, state: RunState, life: Lifecycle) -> None:
        self._state = state
        self._life = life
        self._plan = state.plan
        self._least_workers = state.plan.workers[0] if state.plan.workers else 1
        self._tasks: deque[_Task] = deque()
        self._current: _Task | None = None
        self.has_begun = False

    @property
    def is_waiting(self) -> bool:
        """Whether a trial is due to be retrained and has no process."""
        return bool(self._tasks) and not self._life.live

    def begin(self) -> None:
        """Call this when the run is over and no attempt is left."""
        for trial in self._winners():
            for step in self._unsaved_steps(trial):
                self._tasks.append(_Task(trial, step, trial.values))
        self.has_begun = bool(self._tasks)
        if self.has_begun:
            for trial_id in self._state.seated:  # None of these will start again in this run.
                self._life.pool.release(trial_id)

    def leave_for_the_next_call(self) -> None:
        """Call this in place of `begin` if the run must end now."""
        for trial in self._winners():
            for step in self._unsaved_steps(trial):
                self._tell(trial, f"step {step} has no checkpoint; the next call trains for it")

    @property
    def _is_a_job(self) -> bool:
        return self._plan.trials == 1 or self._plan.population == 1

    def _winners(self) -> list[TrialRecord]:
        """The trials whose best step the run would have kept, and that may lack its checkpoint."""
        state = self._state
        ids = {trial_id for _, trial_id in state.ranking.entries[:1]}
        if not self._plan.population:
            leaders = state.finished.entries[: self._plan.keep_checkpoints]
            ids |= {trial_id for _, trial_id in leaders}
        if state.pareto is not None:
            ids |= {trial_id for beaten_by, trial_id in state.pareto.entries if not beaten_by}
        if self._is_a_job and state.trials:  # Even a job that failed is its run's result.
            ids = {state.trials[-1].id}
        trials = (state.trials[trial_id] for trial_id in sorted(ids))
        return [trial for trial in trials if trial.may_lack_checkpoint]

    def _unsaved_steps(self, trial: TrialRecord) -> list[int]:
        steps = {trial.score_step} if trial.scores is not None else set()
        if self._is_a_job and trial.status == "completed" and trial.resumable:
            steps.add(trial.step)
        return sorted(step for step in steps if trial.at_step(step) is None)

    def wanted(self) -> list[Resources]:
        """The processes that the next attempt needs."""
        need = self._state.need(self._tasks[0].trial)
        return [need] * self._least_workers + [Resources(need.cpus)] * self._plan.servers

    def launch_next(self) -> None:
        while self.is_waiting:
            task = self._tasks[0]
            trial = task.trial
            need = self._state.need(trial)
            start = trial.checkpoint_before(Position(task.step))
            if start is None and trial.heritage is not None and trial.origin is None:
                self._give_up(f"the checkpoint of its parent, trial {trial.parent}, is gone")
            elif reason := why_it_cannot_fit(
                need, self._plan.hosts, self._least_workers, self._plan.servers
            ):
                self._give_up(reason)
            elif self._life.pool.take(trial.id, need, self._least_workers):
                self._launch(task, start)
            else:
                return

    def _launch(self, task: _Task, start: CheckpointRecord | None) -> None:
        if task.tries == 0:
            from_step = start.step if start else task.trial.first_step
            self._tell(
                task.trial,
                f"step {task.step} has no checkpoint, so it is trained again from step "
                f"{from_step}. {_WHY}",
            )
        task.tries += 1
        task.reported = {}
        self._current = task
        self._life.start_attempt(task.trial, start, save_threshold=-math.inf, is_retraining=True)

    def cancel(self, now: float) -> None:
        """The next call takes the retraining up again."""
        self._tasks.clear()
        for live in self._life.live.values():
            if not live.aborted:
                self._life.abort(live, now)

    def receive(self, live: LiveAttempt, event: AttemptEvent, now: float) -> None:
        task = self._current
        assert task is not None
        live.heard = now
        if (
            isinstance(event, StepReported | AttemptEnded)
            and event.report
            and event.report.step == task.step
        ):
            task.reported |= event.report.metrics
        if (
            isinstance(event, StepReported | CheckpointSaved | AttemptEnded)
            and event.checkpoint is not None
        ):
            self._take_checkpoint(task, event.checkpoint)
        if checkpoint := task.trial.at_step(task.step):  # Both go into the record in one commit.
            checkpoint.caveat = self._caveat(task)
            self._state.touch(task.trial)
        if isinstance(event, StepReported) and event.waits:
            self._state.emit(self._verdict(task, live, event))
        elif isinstance(event, Heartbeat):
            self._state.emit(HeartbeatReply(event.trial, event.attempt, halt=False))
        elif isinstance(event, SuggestRequest):  # The first time, it did not ask for this value.
            task.is_hopeless = True
            self._state.emit(SuggestReply(event.trial, event.attempt, None))
        elif isinstance(event, AttemptEnded):
            self._ended(task, live, event, now)

    def without_reports(self, commands: list[Command]) -> list[Command]:
        """Drop what a group notes by itself of its ranks' reports and returned values."""
        if self._current is not None:
            self._current.trial.values = self._current.returned_values
        return [command for command in commands if not isinstance(command, WriteReport)]

    def _take_checkpoint(self, task: _Task, checkpoint: CheckpointRecord) -> None:
        if not checkpoint.committed:
            return  # The worker tells of it again when it is written.
        if checkpoint.position == Position(task.step):
            self._life.retention.add(task.trial, checkpoint)
        else:
            self._state.emit(Discard(checkpoint.id))

    def _verdict(self, task: _Task, live: LiveAttempt, event: StepReported) -> StepReply:
        step = event.report.step
        task.is_hopeless |= step > task.step
        is_saved_here = step == task.step and event.can_save
        # The score of the last step may come from the code after the loop.
        ends_by_itself = task.step == task.trial.step and _ran_to_its_end(task.trial)
        awaits_score = bool(self._first_scores(task)) and not self._scores_again(task)
        has_arrived = is_saved_here and not (ends_by_itself or awaits_score)
        go_on = not (live.ending or task.is_hopeless or has_arrived)
        return StepReply(
            event.trial, event.attempt, go_on, save=is_saved_here, save_threshold=-math.inf
        )

    def _ended(self, task: _Task, live: LiveAttempt, event: AttemptEnded, now: float) -> None:
        life = self._life
        trial = task.trial
        life.close(live, event.outcome, now)
        life.pool.release(trial.id)
        life.retention.drop_pending(trial)
        self._state.touch(trial)
        if event.outcome == "damaged checkpoint":
            life.retention.drop_damaged(trial, live.start)
        if event.outcome == "storage":
            life.end_with_storage_error(event.reason)
            self._tasks.clear()
        if checkpoint := trial.at_step(task.step):
            if checkpoint.caveat is not None:
                self._tell(trial, checkpoint.caveat)
            if self._tasks:
                self._tasks.popleft()
        elif self._tasks and not self._may_try_again(task, live, event):
            self._give_up(live.breach or event.reason or "it did not save that step")

    def _may_try_again(self, task: _Task, live: LiveAttempt, event: AttemptEnded) -> bool:
        if task.is_hopeless or live.breach is not None:
            return False
        return event.outcome in _WORTH_ANOTHER_TRY and task.tries <= self._plan.restarts

    def _first_scores(self, task: _Task) -> dict[str, float]:
        """What the step scored the first time; nothing, if it had no score."""
        curve = self._state.curves[task.trial.id]
        if task.step not in curve.steps:
            return {}
        scores = curve.scores[curve.steps.index(task.step)]
        return dict(zip(self._plan.goal.metrics, scores, strict=True))

    def _scores_again(self, task: _Task) -> dict[str, float]:
        """Those of the goal's metrics that the step has reported this time."""
        values = {name: task.reported.get(name) for name in self._plan.goal.metrics}
        return {name: value for name, value in values.items() if isinstance(value, int | float)}

    def _caveat(self, task: _Task) -> str | None:
        old = self._first_scores(task)
        new = self._scores_again(task)
        if not old or (new and all(_is_the_same(new[name], old[name]) for name in new)):
            return None
        outcome = f"gave {_in_words(new)}" if new else "was not seen to give a score"
        return (
            f"the checkpoint of step {task.step} comes from training that step again, which "
            f"{outcome}; the first time it gave {_in_words(old)}. With checkpoint_every=0, every "
            "step is saved the first time"
        )

    def _give_up(self, cause: str) -> None:
        task = self._tasks.popleft()
        text = f"step {task.step} has no checkpoint, and could not be trained again: {cause}"
        self._tell(task.trial, text)

    def _tell(self, trial: TrialRecord, text: str) -> None:
        self._state.decided(trial, "retrain", text)
        self._state.emit(Announce("warning", trial, text=text))


def _ran_to_its_end(trial: TrialRecord) -> bool:
    attempts = [attempt for attempt in trial.attempts if not attempt.is_retraining]
    return attempts[-1].outcome in ("returned", "gave up")


def _is_the_same(new: float, old: float) -> bool:
    return math.isclose(new, old, rel_tol=_ROUNDING) or (math.isnan(new) and math.isnan(old))


def _in_words(scores: dict[str, float]) -> str:
    return ", ".join(f"{name}={value:.8g}" for name, value in scores.items())
