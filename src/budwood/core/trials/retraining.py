"""Training a winner up to its best step again, if that step has no checkpoint.

The step was not saved because saving would have held training up, or its checkpoint was damaged.
Retraining comes after the rest of the run, and only adds the checkpoint. The trial keeps its
status, its history and its score, so a kill or an error during the retraining loses nothing.
"""

from __future__ import annotations

import math
from collections import deque

from msgspec import Struct, field

from budwood.core.ending import Ending
from budwood.core.ranking.final import FinalRanking
from budwood.core.resources.pool import Pool, why_it_cannot_fit
from budwood.core.retention.policy import Retention
from budwood.core.state import RunState
from budwood.core.trials.attempts import LiveAttempt
from budwood.core.trials.exactness import why_start_is_inexact
from budwood.core.trials.launcher import Launcher
from budwood.core.trials.starting_points import READS_OF_ONE_CHECKPOINT
from budwood.core.trials.trial_state import TrialState
from budwood.protocol.commands import Discard, HeartbeatReply, StepReply, SuggestReply
from budwood.protocol.events import (
    AttemptEnded,
    AttemptEvent,
    CheckpointSaved,
    Heartbeat,
    StepReported,
    SuggestRequest,
    WentOnInexactly,
)
from budwood.protocol.hosts import Demand
from budwood.protocol.records import CheckpointRecord, Position, Report, Scalar

_ROUNDING = 1e-6
"""Scores that differ by less than this share count as the same."""
_EXPLANATION = (
    "Its checkpoint was lost, or saving it would have held training up (checkpoint_every=0 saves "
    "every step). What those steps write outside bw.context().dir is written again"
)
_WORTH_ANOTHER_TRY = ("lost", "obeyed", "damaged checkpoint")


class _Task(Struct):
    """One checkpoint to train for."""

    trial: TrialState
    step: int
    tries: int = 0
    failed_reads: int = 0
    """So many of the tries met an I/O error on their checkpoint, which uses up no restart."""
    reported: dict[str, Scalar] = field(default_factory=dict)
    """What the step has reported in the current try."""
    inexact: str | None = None
    """Why the current try lacks some of the state that the first training had, if it does."""
    workers_caveat: str | None = None
    """The caveat that the step's checkpoint came with."""
    is_hopeless: bool = False
    """The function does not behave as it did the first time."""


class Retraining:
    """The last phase of a run. It takes the winners that lack a checkpoint one after another."""

    def __init__(
        self, state: RunState, pool: Pool, retention: Retention, launcher: Launcher
    ) -> None:
        self._state = state
        self._settings = state.settings
        self._outbox = state.outbox
        self._pool = pool
        self._retention = retention
        self._launcher = launcher
        self._tasks: deque[_Task] = deque()
        self._current: _Task | None = None
        self.has_begun = False

    @property
    def is_waiting(self) -> bool:
        """True if a trial is due to be retrained and has no process."""
        return bool(self._tasks) and not self._launcher.live

    # Finding what to retrain.

    def begin(self) -> None:
        """Call this when the run is over and no attempt is left."""
        self._tasks.extend(self._find_tasks())
        self.has_begun = bool(self._tasks)
        if self.has_begun:
            for trial_id in self._state.allocated:  # None of these starts again under this driver.
                self._pool.release(trial_id)

    def leave_for_the_next_call(self) -> None:
        """Call this in place of `begin` if the run must end now."""
        for task in self._find_tasks():
            text = f"step {task.step} has no checkpoint; the next call trains for it"
            self._tell_user(task.trial, text)

    def _find_tasks(self) -> list[_Task]:
        tasks = []
        winner_ids = self._winner_ids() | self._final_winner_ids()
        self._retention.keep_for_winners(winner_ids)
        for trial_id in sorted(winner_ids):
            trial = self._state.trials[trial_id]
            if trial.may_lack_checkpoint:
                tasks += [_Task(trial, step) for step in self._unsaved_steps(trial)]
        return tasks

    def _winner_ids(self) -> set[int]:
        """Returns the trials whose best step the run would have kept."""
        state = self._state
        if self._settings.is_a_job and state.trials:  # Even a job that failed is its run's result.
            return {state.trials[-1].id}
        whole = state.scoreboard.whole().entries
        ids = set()
        if not self._settings.population:
            best_finished = state.rankings.finished.entries[: self._settings.keep_checkpoints]
            ids |= {trial_id for loss, trial_id in best_finished if loss < math.inf}
        if state.scoreboard.has_repeats:
            return ids
        if self._settings.goal.has_front:
            return ids | {trial_id for beaten_by, trial_id in whole if not beaten_by}
        return ids | {trial_id for _, trial_id in whole[:1]}

    def _final_winner_ids(self) -> set[int]:
        """Returns the winners of a run in which a trial may come to lead after it has ended.

        That happens when another configuration's mean falls, or when others' scores turn out to be
        partial. The winner's checkpoint may have been removed by then.
        """
        state = self._state
        if not (state.scoreboard.has_repeats or state.scoreboard.terms.needs_the_end):
            return set()
        ids = FinalRanking(state.trials, self._settings.goal).winners
        for trial_id in ids:
            trial = state.trials[trial_id]
            if trial.resumable and not trial.checkpoints:
                trial.note_missing_checkpoint()
        return set(ids)

    def _unsaved_steps(self, trial: TrialState) -> list[int]:
        """Returns which lack a checkpoint: the step of the score, and a job's last step."""
        steps = set()
        if trial.scores is not None:
            steps.add(trial.score_step)
        if self._settings.is_a_job and trial.status == "completed" and trial.resumable:
            steps.add(trial.step)
        return sorted(step for step in steps if trial.at_step(step) is None)

    # Launching.

    def demand(self) -> Demand:
        """Returns what the next attempt needs. Call this only while `is_waiting` holds."""
        need = self._state.need(self._tasks[0].trial)
        wanted = self._pool.needs_of_one_trial(need, self._settings.least_workers)
        return Demand(wanted, self._pool.free)

    def launch_next(self) -> None:
        """Launch an attempt for the next task, unless one is running or there is no room yet."""
        while self.is_waiting:
            task = self._tasks[0]
            trial = task.trial
            start = trial.checkpoint_before(Position(task.step))
            need = self._state.need(trial)
            workers = self._settings.least_workers
            misfit = why_it_cannot_fit(need, self._settings.hosts, workers, self._settings.servers)
            if start is None and trial.heritage is not None and trial.origin is None:
                self._give_up(f"the checkpoint of its parent, trial {trial.parent}, is gone")
            elif misfit is not None:
                self._give_up(misfit)
            elif self._pool.take(trial.id, need, workers):
                self._launch(task, start)
            else:
                return

    def _launch(self, task: _Task, start: CheckpointRecord | None) -> None:
        if task.tries == 0:
            from_step = start.step if start else task.trial.first_step
            self._tell_user(
                task.trial,
                f"step {task.step} has no checkpoint, so it is trained again from step "
                f"{from_step}. {_EXPLANATION}",
            )
        task.tries += 1
        task.reported = {}
        self._current = task
        self._launcher.launch_retraining(task.trial, start)
        task.inexact = why_start_is_inexact(self._launcher.live[task.trial.id].continues_from)

    def cancel(self, now: float) -> None:
        """End the retraining at once. The next call takes it up again."""
        self._tasks.clear()
        for live in self._launcher.live.values():
            if not live.is_aborted:
                self._launcher.abort(live, now)

    # The events of a retraining attempt.

    def receive(self, live: LiveAttempt, event: AttemptEvent, now: float) -> None:
        """Warnings and results of monitors are dropped, as the run had them the first time."""
        task = self._current
        assert task is not None
        live.note_heard(now)
        match event:
            case StepReported():
                self._take_in(task, event.report, event.checkpoint)
                if event.waits:
                    self._outbox.emit(self._reply(task, live, event))
            case CheckpointSaved():
                self._take_in(task, None, event.checkpoint)
            case AttemptEnded():
                self._take_in(task, event.report, event.checkpoint)
                self._attempt_ended(task, live, event, now)
            case WentOnInexactly():
                task.inexact = task.inexact or event.reason
            case Heartbeat():
                self._outbox.emit(HeartbeatReply(event.trial, event.attempt, halt=False))
            case SuggestRequest():  # The first time, the function did not ask for this value.
                task.is_hopeless = True
                self._outbox.emit(SuggestReply(event.trial, event.attempt, value=None))

    def _take_in(
        self, task: _Task, report: Report | None, checkpoint: CheckpointRecord | None
    ) -> None:
        if report is not None and report.step == task.step:
            task.reported |= report.metrics
        if checkpoint is not None and checkpoint.position == Position(task.step):
            task.workers_caveat = checkpoint.caveat or task.workers_caveat
        # The worker tells of a pending checkpoint again when it is written.
        if checkpoint is not None and checkpoint.committed:
            if checkpoint.position == Position(task.step):
                self._retention.add(task.trial, checkpoint)
            else:
                self._outbox.emit(Discard(checkpoint.id))
        # The checkpoint and its caveat go into the record in one commit.
        if (saved := task.trial.at_step(task.step)) is not None:
            task.trial.set_caveat(saved, self._caveat(task))

    def _reply(self, task: _Task, live: LiveAttempt, event: StepReported) -> StepReply:
        step = event.report.step
        if step > task.step:
            task.is_hopeless = True
        is_saved_here = step == task.step and event.can_save
        # The score of the last step may come from the code after the loop.
        ends_by_itself = task.step == task.trial.step and _ran_to_its_end(task.trial)
        awaits_score = bool(self._original_scores(task)) and not self._new_scores(task)
        is_done = is_saved_here and not (ends_by_itself or awaits_score)
        go_on = not (live.is_ending or task.is_hopeless or is_done)
        return StepReply(
            event.trial, event.attempt, go_on, save=is_saved_here, save_threshold=-math.inf
        )

    def _attempt_ended(
        self, task: _Task, live: LiveAttempt, event: AttemptEnded, now: float
    ) -> None:
        trial = task.trial
        self._launcher.close(live, event.outcome, now)
        self._pool.release(trial.id)
        self._retention.drop_pending(trial)
        if event.outcome == "damaged checkpoint":
            self._retention.drop_damaged(trial, live.start)
        elif event.outcome == "storage":
            self._state.end_run(Ending.storage_error(event.reason))
            self._tasks.clear()

        checkpoint = trial.at_step(task.step)
        if checkpoint is not None and checkpoint.caveat is not None:
            self._tell_user(trial, checkpoint.caveat)
        if not self._tasks:  # The retraining was cancelled.
            return
        if checkpoint is not None:
            self._tasks.popleft()
            return
        if event.outcome == "unreadable checkpoint":
            task.failed_reads += 1
        if not self._may_try_again(task, live, event):
            self._give_up(live.broken_limit or event.reason or "it did not save that step")

    def _may_try_again(self, task: _Task, live: LiveAttempt, event: AttemptEnded) -> bool:
        if task.is_hopeless or live.broken_limit is not None:
            return False
        if event.outcome == "unreadable checkpoint":
            return task.failed_reads < READS_OF_ONE_CHECKPOINT
        has_restart_left = task.tries - task.failed_reads <= self._settings.restarts
        return event.outcome in _WORTH_ANOTHER_TRY and has_restart_left

    # Comparing the two trainings, and telling the user.

    def _original_scores(self, task: _Task) -> dict[str, float]:
        """Returns what the step scored the first time, which is nothing if it had no score."""
        curve = self._state.curves[task.trial.id]
        if task.step not in curve.steps:
            return {}
        scores = curve.scores[curve.steps.index(task.step)]
        return dict(zip(self._settings.goal.metrics, scores, strict=True))

    def _new_scores(self, task: _Task) -> dict[str, float]:
        """Returns the goal's metrics that the step has reported in the current try."""
        values = {name: task.reported.get(name) for name in self._settings.goal.metrics}
        return {name: value for name, value in values.items() if isinstance(value, int | float)}

    def _caveat(self, task: _Task) -> str | None:
        """Returns a warning if the new checkpoint may not be the state that gave the score."""
        flaws = []
        if task.inexact is not None:
            flaws.append(f"was inexact ({task.inexact})")
        if (difference := self._difference_in_scores(task)) is not None:
            flaws.append(difference)
        if not flaws:
            return task.workers_caveat
        return (
            f"the checkpoint of step {task.step} comes from training that step again, which "
            f"{' and '.join(flaws)}. With checkpoint_every=0, every step is saved the first time"
        )

    def _difference_in_scores(self, task: _Task) -> str | None:
        old = self._original_scores(task)
        new = self._new_scores(task)
        if not old:
            return None
        if new and all(_is_the_same(new[name], old[name]) for name in new):
            return None
        outcome = f"gave {_in_words(new)}" if new else "was not seen to give a score"
        return f"{outcome}; the first time it gave {_in_words(old)}"

    def _give_up(self, reason: str) -> None:
        task = self._tasks.popleft()
        text = f"step {task.step} has no checkpoint, and could not be trained again: {reason}"
        self._tell_user(task.trial, text)

    def _tell_user(self, trial: TrialState, text: str) -> None:
        self._outbox.log_decision(trial, "retrain", text)
        self._outbox.warn(trial, text)


def _ran_to_its_end(trial: TrialState) -> bool:
    """Returns True if the trial's function ended by itself, and was not told to end."""
    attempts = [attempt for attempt in trial.attempts if not attempt.is_retraining]
    return attempts[-1].outcome in ("returned", "gave up")


def _is_the_same(new: float, old: float) -> bool:
    return math.isclose(new, old, rel_tol=_ROUNDING) or (math.isnan(new) and math.isnan(old))


def _in_words(scores: dict[str, float]) -> str:
    return ", ".join(f"{name}={value:.8g}" for name, value in scores.items())
