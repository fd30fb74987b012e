"""An attempt's dealings with the driver: what it tells, when it saves, and obeying verdicts."""

from __future__ import annotations

import math
import time
from typing import Any, NoReturn

from budwood.errors import TrialEnded
from budwood.protocol.commands import HeartbeatReply, Launch, StepReply, SuggestReply
from budwood.protocol.events import (
    UNORDERED,
    CheckpointSaved,
    Heartbeat,
    MonitorReported,
    StepReported,
    SuggestRequest,
    WarningIssued,
    WeightsInherited,
)
from budwood.protocol.records import CheckpointRecord, Position, Report, Scalar
from budwood.space.values import WorkerConfigCodec
from budwood.strategies.settings import ParameterServer
from budwood.transport.communicator import Communicator
from budwood.trial.checkpointing.restorer import Restorer
from budwood.trial.checkpointing.storage import Allowance, Saver, SaveTooCostly
from budwood.trial.job import Job, Link
from budwood.trial.step_replay import MidStepState, StepReplay
from budwood.trial.stopwatch import SAVING, TRAINING, WAITING, Stopwatch

_RUN_AHEAD = 0.01
"""The most seconds between verdicts, so that a run which is ending is still heard at once."""
_PULSE_SHARE, _SLOWEST_PULSE = 0.02, 2
"""A driver that is far or busy gets fewer pulses, so that they take this share of the time."""
_SAVING_SHARE = 0.05
"""Saves that a trial could do without may hold it up for this share of its training time."""
_FREE_SECONDS = 0.25
"""They may take this much on top, so that a short trial is not denied a cheap save."""


class Reporter:
    team = Communicator()
    pulse_every = 0.25

    def __init__(self, job: Job, launch: Launch, link: Link, host: str) -> None:
        self.job, self.launch, self._link = job, launch, link
        self.config: dict[str, Any] = WorkerConfigCodec(job.objects).loads(launch.config)
        self.restorer = Restorer(job.layout, launch, self.config, self._inherited)
        self.saver = Saver(job.layout, launch, host, self.config, self.restorer)
        self.watch = Stopwatch()
        self.course = StepReplay(launch.seed)
        self.samples = 0

        start = self._start = self.restorer.start
        self.step = start.step if start else 0
        """The step that reports belong to."""
        self.resumable = False
        self.metrics: dict[str, Scalar] = {}
        """What has been reported of the current step, and not yet sent."""
        self.told_to_end = False
        self.leave_soon = False
        """The worker has been asked to exit: save at the next step, and go."""
        self.gave_up: str | None = None
        self.deferred: BaseException | None = None

        self._sequence = 0
        self._newest: dict[str, Scalar] = {}
        self._bar, self._offer_from = launch.save_threshold, launch.offer_from
        self._holds_until = self._ask_by = 0.0
        self._wants_save = False
        self._needs_save = False
        """The current step must be saved, whatever that costs."""
        self._saved_step: int | None = None
        self._loop_end: int | None = None
        self._step_began = self._last_save = self._last_whole_save = self._last_pulse = now = (
            self.watch.mark
        )
        self._origin_of_time = now - (start.seconds if start and launch.own_checkpoint else 0)

    @property
    def leads(self) -> bool:
        """Only rank 0 makes the history, and saves."""
        return True

    @property
    def rank_and_size(self) -> tuple[int, int]:
        return 0, 1

    @property
    def local_rank(self) -> int:
        return self.launch.place.local_rank if self.launch.place else 0

    def stamp(self) -> tuple[int, int, int, int]:
        self._sequence += 1
        return self.launch.trial, self.launch.attempt, self.launch.process_number, self._sequence

    def _inherited(self, taken: tuple[str, ...], warning: str | None) -> None:
        if taken:
            self._link.send(WeightsInherited(*self.stamp(), taken))
        if warning:
            self.warn(warning)

    def warn(self, text: str) -> None:
        self._link.send(WarningIssued(*self.stamp(), text))

    @property
    def version(self) -> int:
        """The updates that the model has had."""
        return self.course.ledger.batches

    def evaluated(self, version: int, metrics: dict[str, Scalar] | None) -> None:
        if metrics is not None and self.leads:
            report = Report(
                version, metrics, 0, time.monotonic() - self._origin_of_time, time.time()
            )
            self._link.send(MonitorReported(*self.stamp(), report))

    def require_running(self) -> None:
        if self.told_to_end or self.gave_up is not None or self.saver.fault:
            raise TrialEnded  # The function swallowed the first one.
        if self.deferred is not None:
            raise self.deferred

    def _begin_step(self, step: int) -> None:
        self.step = step
        self._step_began = self.watch.mark
        self._wants_save = self._needs_save = False
        self.saver.next_step()

    def _make_report(self, metrics: dict[str, Scalar]) -> Report:
        now = self.watch.lap(TRAINING)
        times = now - self._step_began, now - self._origin_of_time, time.time()
        return Report(self.step, metrics, *times)

    @property
    def _has_unsaved_state(self) -> bool:
        return self.saver.can_save and self._saved_step != self.step and self.leads

    def _notes(self, midway: MidStepState | None) -> dict[str, Any]:
        notes = {"ledger": self.course.ledger.state()}
        return notes | {"midway": midway.dumps()} if midway else notes

    def _save(
        self,
        may_defer: bool = False,
        midway: MidStepState | None = None,
        allowance: Allowance | None = None,
    ) -> CheckpointRecord:
        seconds = self.watch.lap(TRAINING) - self._origin_of_time
        position = Position(self.step)
        if midway is not None:
            position = Position(self.step - 1, len(midway.calls) + 1, midway.batch)
        may_defer = may_defer and self.job.defers_saves
        notes = self._notes(midway)
        record = self.saver.save(position, self.version, seconds, notes, may_defer, allowance)
        self._last_save = self.watch.lap(SAVING)
        if midway is None:
            self._saved_step = self.step
            self._wants_save = self._needs_save = False
            self._last_whole_save = self._last_save
        return record

    @property
    def _can_be_retrained(self) -> bool:
        """Whether the state of this step could be had later, by training up to it again."""
        strategy = self.job.strategy
        if isinstance(strategy, ParameterServer) and strategy.mode == "async":
            return False
        if self.launch.offers or not self.resumable:
            return False
        if self.saver.objects and self.saver.objects.paths:
            return False  # Restoring an earlier step would overwrite the user's final files.
        # A parent's checkpoint is let go, so a child needs one of its own to train from.
        return not self.launch.inherited or self._saved_step is not None

    def _allowance(self, step_seconds: float) -> Allowance:
        seconds = _SAVING_SHARE * self.watch.training + _FREE_SECONDS - self.watch.saving
        last_step = min(self._loop_end or math.inf, self.job.max_steps or math.inf)
        if last_step == math.inf:
            return Allowance(seconds)
        return Allowance(seconds, (last_step - self.step) * step_seconds)

    def _save_if_cheap(self, step_seconds: float) -> CheckpointRecord | None:
        """Save a step that may turn out the best, unless training would wait too long for that."""
        if not self._can_be_retrained:
            return self._save(may_defer=True)
        allowance = self._allowance(step_seconds)
        if not self.saver.fits_in(allowance):
            return None
        try:
            return self._save(may_defer=True, allowance=allowance)
        except SaveTooCostly:
            self.watch.lap(SAVING)
            return None

    def _save_step(self, report: Report, loss: float) -> CheckpointRecord | None:
        """The checkpoint that goes with the step's report, if the step gets one."""
        job = self.job
        is_needed_now = (
            (self.step >= self._offer_from and loss < math.inf)
            or self.step in (self._loop_end, job.max_steps)
            or self.leave_soon
        )
        is_due = self.resumable and self.watch.mark - self._last_whole_save >= job.checkpoint_every
        is_before_last = job.saves_step_before_last and self.step + 1 == self._loop_end
        self._needs_save |= is_needed_now or is_due
        self._wants_save |= self._needs_save or is_before_last or loss < self._bar
        if self.saver.must_save:  # A dict that comes with a report is stored with the report.
            return self._save()
        if not (self._wants_save and self._has_unsaved_state):
            return None
        if self._needs_save:
            return self._save(may_defer=not is_needed_now)
        return self._save_if_cheap(report.step_seconds)

    def _end_step(self, metrics: dict[str, Scalar]) -> None:
        self._obey(self._submit(metrics))

    def _loss(self, metrics: dict[str, Scalar]) -> float:
        """What the driver will make of this report, or less."""
        goal = self.job.goal
        if goal.is_plain or metrics.keys().isdisjoint(goal.metrics):
            return goal.loss(goal.scores(metrics))
        self._newest.update(metrics)
        scores = goal.scores(metrics, self._newest)
        # The driver may have the missing values from an earlier attempt.
        return -math.inf if scores is None and self._start else goal.loss(scores)

    def _submit(self, metrics: dict[str, Scalar]) -> StepReply | None:
        """Report the step, and save it if that is wanted. With no verdict, the last one holds."""
        saver = self.saver
        report = self._make_report(metrics)
        checkpoint = self._save_step(report, self._loss(metrics))
        can_save = saver.can_save or self._saved_step == self.step
        facts = can_save, self.resumable, self._loop_end, self.watch.read()
        stepped = StepReported(*self.stamp(), report, checkpoint, *facts)
        stepped.is_left_unsaved = self._wants_save and self._has_unsaved_state
        if self.step < self._holds_until and self.watch.mark < self._ask_by and not checkpoint:
            stepped.waits = False
            self._link.send(stepped)
            return None
        verdict = self._link.ask(stepped)
        assert isinstance(verdict, StepReply)
        self._ask_by = self.watch.lap(WAITING) + _RUN_AHEAD
        saver.write_deferred(self._tell_saved)
        if verdict.save and self._has_unsaved_state:
            self._link.send(CheckpointSaved(*self.stamp(), self._save()))
        if not verdict.go_on:
            saver.wait()
        return verdict

    def _obey(self, verdict: StepReply | None) -> None:
        if verdict is None:
            return
        self._bar, self._offer_from = verdict.save_threshold, verdict.offer_from
        self._holds_until = verdict.holds_until
        if not verdict.go_on:
            self.told_to_end = True
            raise TrialEnded
        if self.leave_soon and self._saved_step == self.step:
            self._leave()

    def between_batches(self, batch: int) -> None:
        """The one place in a step where the trial may be saved, or ended, or given a newcomer."""
        now = time.monotonic()
        if self.leave_soon:
            self._save_midway(batch, may_defer=False)
            self._leave()
        if not self.leads:
            return
        if now >= self._last_pulse + self.pulse_every and self._pulse(batch).halt:
            self._save_midway(batch, may_defer=False)
            self.told_to_end = True
            raise TrialEnded
        if now >= self._last_save + self.job.checkpoint_every:
            self._save_midway(batch, may_defer=True)

    def _pulse(self, batch: int | None) -> HeartbeatReply:
        self._last_pulse = self.watch.lap(TRAINING)
        facts = self.team.elastic, self.samples, self.watch.training, batch is not None
        beat = self._link.ask(Heartbeat(*self.stamp(), *facts))
        assert isinstance(beat, HeartbeatReply)
        waited = self.watch.lap(WAITING) - self._last_pulse
        self.pulse_every = max(type(self).pulse_every, min(waited / _PULSE_SHARE, _SLOWEST_PULSE))
        return beat

    def _midway(self, batch: int) -> MidStepState:
        return self.course.midway(batch, self.metrics)

    def _save_midway(self, batch: int, may_defer: bool) -> None:
        record = self._save(may_defer, self._midway(batch))
        if record.committed:
            self._link.send(CheckpointSaved(*self.stamp(), record))
        self.saver.write_deferred(self._tell_saved)

    def _tell_saved(self, record: CheckpointRecord) -> None:
        launch = self.launch
        self._link.send(
            CheckpointSaved(launch.trial, launch.attempt, launch.process_number, UNORDERED, record)
        )

    def _leave(self) -> NoReturn:
        self.saver.fault = "lost", "its worker was told to exit (SIGTERM)"
        raise TrialEnded

    def ask_value(self, name: str, distribution: str) -> str:
        self.require_running()
        answer = self._link.ask(SuggestRequest(*self.stamp(), name, distribution))
        assert isinstance(answer, SuggestReply)
        if answer.value is None:
            self.told_to_end = True
            raise TrialEnded
        return answer.value
