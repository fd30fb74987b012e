"""Which worker gets which job, and what becomes of the job's result."""

from __future__ import annotations

import itertools
import math
import pickle
from collections.abc import Callable

from budwood.data.position import Cursor, DataPosition
from budwood.errors import RemoteError
from budwood.protocol.records import Scalar
from budwood.strategies.parameter_server.coordinator.call_log import CallLog, LoggedCall, Work
from budwood.strategies.parameter_server.coordinator.failed_records import (
    describe_scoring_job,
    describe_training_job,
)
from budwood.strategies.parameter_server.coordinator.mid_step import UnfinishedStep
from budwood.strategies.parameter_server.coordinator.monitors import Monitors
from budwood.strategies.parameter_server.coordinator.registry import WorkerRegistry, WorkerState
from budwood.strategies.parameter_server.coordinator.scoring_work import ScoringWork
from budwood.strategies.parameter_server.coordinator.step_counts import StepCounts
from budwood.strategies.parameter_server.coordinator.task_queue import Lease
from budwood.strategies.parameter_server.coordinator.training_work import (
    TrainingProgress,
    TrainingWork,
    Update,
)
from budwood.strategies.parameter_server.coordinator.versioned_model import VersionedModel
from budwood.strategies.parameter_server.messages import (
    BatchesCall,
    BatchJob,
    BatchResult,
    EvaluateCall,
    Instruction,
    NoJobAhead,
    Proceed,
    Request,
    SchedulerStep,
    ScoreJob,
    SharedCall,
    WorkerLeaving,
)
from budwood.strategies.settings import ParameterServer
from budwood.trial.driver_client import DriverClient

_MOST_SKIPPED_IN_A_ROW = 10
"""If this many batches in a row fail, it is the function that is broken, and not the records."""
_SET_BY_HAND = (
    "the loop over bw.batches changes an optimizer's settings, and in async mode a worker's may be "
    "stale. Compute them from batch.index and not from their old values, or use a scheduler"
)


class Dispatcher:
    """Cuts the calls of the current step into jobs, leases them, and turns results into updates."""

    def __init__(
        self,
        *,
        settings: ParameterServer,
        driver: DriverClient,
        data_position: DataPosition,
        model: VersionedModel,
        monitors: Monitors,
        workers: WorkerRegistry,
        on_new_version: Callable[[], None],
    ) -> None:
        self._settings = settings
        self._driver = driver
        self._data_position = data_position
        self._model = model
        self._monitors = monitors
        self._workers = workers
        self._on_new_version = on_new_version
        self.call_log = CallLog()
        self.jobs_done = 0
        self._counts = StepCounts()
        self._lease_numbers = itertools.count()
        self._skipped_in_a_row = 0
        self._has_warned_of_settings = False

    def take_step_metrics(self, seconds: float) -> dict[str, Scalar]:
        counts = self._counts
        self._counts = StepCounts()
        return counts.metrics(self._model.version, seconds, may_skip=self._settings.skip_failed)

    def unfinished_step(self) -> UnfinishedStep:
        """The step as it stands, in a loop over batches."""
        training = self.call_log.open_training
        assert training is not None
        return UnfinishedStep(self.call_log.calls, training.progress_to_save(), self._counts)

    def resume_step(self, step: UnfinishedStep) -> None:
        self.call_log.calls.extend(step.calls)
        self._counts = step.counts
        self._begin_training(step.progress)

    # Handing out jobs.

    def monitor_job(self, worker: WorkerState, now: float) -> ScoreJob | None:
        """Monitors come before all other work. If there are evaluators, only those score."""
        if not self._is_needed_for_monitors(worker):
            return None
        for scoring in self._monitors.pending:
            if (lease := self._lease(scoring, worker, now)) is not None:
                return _score_job(scoring, lease)
        return None

    def _is_needed_for_monitors(self, worker: WorkerState) -> bool:
        if not self._monitors.pending:
            return False
        return worker.is_evaluator or not self._workers.evaluators

    def answer_call(self, worker: WorkerState, request: Request, now: float) -> Instruction | None:
        """Returns None if the worker must wait."""
        logged = self.call_log.find(request) or self._open_call(request)
        broke_off = isinstance(request.call, BatchesCall) and request.call.broke_off
        if broke_off and isinstance(logged.work, TrainingWork):
            self._apply(logged.work, logged.work.break_off())

        work = logged.work
        if work is None:
            return Proceed(logged.result)
        if isinstance(work, TrainingWork) and self._is_held_up(work):
            return None
        lease = self._lease(work, worker, now)
        if lease is None:
            return None
        if isinstance(work, ScoringWork):
            return _score_job(work, lease)
        return self._batch_job(work, lease)

    def job_ahead(self, worker: WorkerState, now: float) -> BatchJob | NoJobAhead:
        """Lease the batch that the worker is to do after the one that it is beginning."""
        training = self.call_log.open_training
        if training is None or training is not worker.work or self._is_held_up(training):
            return NoJobAhead()
        if self._is_needed_for_monitors(worker):
            return NoJobAhead()
        if not training.may_lease_ahead(self._workers.trainers):
            return NoJobAhead()
        lease = training.lease(worker.process_number, now, is_ahead=True)
        assert lease is not None
        self._stamp(lease, training)
        return self._batch_job(training, lease)

    def _batch_job(self, training: TrainingWork, lease: Lease) -> BatchJob:
        batches_before_call = self._data_position.batches - training.progress.batches_done
        return BatchJob(
            lease=lease.number,
            index=batches_before_call + lease.batch_index,
            share=training.place_of_newest_lease,
            epoch=training.progress.epoch,
            positions=lease.ranges,
            upcoming=training.upcoming(lease, self._workers.trainers),
            may_ask_ahead=training.may_lease_ahead(self._workers.trainers),
        )

    def _is_held_up(self, training: TrainingWork) -> bool:
        """Training waits for the monitors, and for a worker that may have ended it by `break`."""
        if self._monitors.is_behind:
            return True
        return any(worker.left_loop and worker.work is training for worker in self._workers)

    def _open_call(self, request: Request) -> LoggedCall:
        call = request.call
        assert isinstance(call, SharedCall)
        self._model.partition.set_settings(request.changed_settings)
        logged = LoggedCall(call)
        self.call_log.calls.append(logged)
        if isinstance(call, SchedulerStep):
            self._model.step_scheduler(call)
        elif isinstance(call, EvaluateCall):
            logged.work = ScoringWork(call.batches, self._model.version)
        else:
            self._begin_training(self._plan_training(call))
        return logged

    def _plan_training(self, call: BatchesCall) -> TrainingProgress:
        position = self._data_position
        key = position.open(*call.name)
        batches = call.count
        if batches is None:
            position.begin_pass(key)
            _, end = Cursor().rest_of_pass(call.batch_size, call.records, call.drop_last)
            batches = math.ceil(end / call.batch_size)
        order = position.order(call.edges, call.shuffle)
        cursor = Cursor(*position.cursors[key])
        return TrainingProgress(
            key, order, call.batch_size, batches, cursor, drop_last=call.drop_last
        )

    def _begin_training(self, progress: TrainingProgress) -> None:
        training = TrainingWork(progress, self._settings)
        self.call_log.calls[-1].work = training
        self._apply(training, None)

    def _lease(self, work: Work, worker: WorkerState, now: float) -> Lease | None:
        """If no job is free, the worker takes over one that is overdue."""
        lease = work.lease(worker.process_number, now)
        if lease is None and (stalled_worker := work.tasks.release_overdue(now)) is not None:
            self._workers.demote(stalled_worker)
            lease = work.lease(worker.process_number, now)
        if lease is None:
            return None
        worker.work = work
        self._stamp(lease, work)
        return lease

    def _stamp(self, lease: Lease, work: Work) -> None:
        lease.number = next(self._lease_numbers)
        lease.version = work.version if isinstance(work, ScoringWork) else self._model.version

    # Taking results.

    def take_result(self, worker: WorkerState, request: Request, now: float) -> None:
        """Raises `Rejected`, with nothing changed, if the gradient is no good."""
        result = request.job_result
        work = worker.work
        assert work is not None
        open_lease = work.tasks.leases.get(worker.process_number)
        if open_lease is not None and isinstance(result, BatchResult) and result.push:
            self._model.local_shard.stage(open_lease.number, result.push)
        lease = work.tasks.finish_lease(worker.process_number, now)
        if not request.is_ahead:
            worker.work = None
            work.tasks.revoke(worker.process_number)
        if isinstance(work, TrainingWork) and isinstance(result, BatchResult):
            if lease is not None:
                worker.last_training = work
            self._take_batch(work, lease, result)
        elif isinstance(work, ScoringWork) and isinstance(result, bytes) and lease is not None:
            self._take_score(work, lease, result)

    def _take_batch(self, training: TrainingWork, lease: Lease | None, result: BatchResult) -> None:
        """`lease` is None if it has been revoked."""
        if lease is None or not training.accepts(lease, self._model.version):
            if result.optimizers:
                self._counts.refused += 1
            if lease is not None:
                training.tasks.give_back(lease)
            return
        if result.optimizers:
            self._count_gradient(result, staleness=self._model.version - lease.version)
        self._counts.samples += lease.size
        self._driver.count_samples(lease.size)
        self.jobs_done += 1
        self._skipped_in_a_row = 0
        self._apply(training, training.stage(lease, result))

    def _count_gradient(self, result: BatchResult, staleness: int) -> None:
        self._counts.gradients += 1
        self._counts.staleness += staleness
        has_changed_settings = result.settings_at_step or result.settings_at_end
        if staleness and has_changed_settings and not self._has_warned_of_settings:
            self._driver.warn(_SET_BY_HAND)
            self._has_warned_of_settings = True

    def _apply(self, training: TrainingWork, update: Update | None) -> None:
        """Commit the update if there is one, and finish the call if it has no work left."""
        self._data_position.cursors[training.progress.key] = training.progress.cursor
        if update is not None:
            self._data_position.batches += 1
            if self._model.commit(update, training.open_leases):
                self._monitors.on_new_version()
                self._on_new_version()
        if training.is_over:
            self._workers.promote_those_who_trained(training)
            self.call_log.calls[-1].work = None

    def _take_score(self, scoring: ScoringWork, lease: Lease, result: bytes) -> None:
        scoring.take_result(lease, result)
        self.jobs_done += 1
        if scoring.result is None:
            return
        if scoring.monitor is not None:
            self._driver.report_monitor(scoring.version, pickle.loads(scoring.result))
            self._monitors.finish(scoring)
        else:
            logged = self.call_log.calls[-1]
            logged.work = None
            logged.result = scoring.result

    # Losing a worker.

    def release_jobs(self, worker: WorkerState, cause: str, traceback: str | None) -> bool:
        """Free the jobs of a worker that is gone. Returns whether its job counts as failed."""
        work = worker.work
        lease = None
        if work is not None and not isinstance(worker.last_message, WorkerLeaving):
            lease = work.tasks.leases.pop(worker.process_number, None)
        for open_work in (*self._monitors.pending, self.call_log.open_work):
            if open_work is not None:
                open_work.tasks.release(worker.process_number)
        if work is None or lease is None:
            return False
        self._retry_or_skip(work, lease, cause, traceback)
        return True

    def _retry_or_skip(self, work: Work, lease: Lease, cause: str, traceback: str | None) -> None:
        failures = work.tasks.count_failure(lease)
        if failures <= self._settings.batch_retries:
            work.tasks.give_back(lease)
            return
        problem = f"{self._describe_job(work, lease)} failed {failures} times, last by: {cause}"
        if isinstance(work, ScoringWork):
            raise RemoteError(problem, traceback)
        if not self._settings.skip_failed:
            advice = "To leave such records out, give skip_failed=True"
            raise RemoteError(f"{problem}. {advice}", traceback)

        self._skipped_in_a_row += 1
        if self._skipped_in_a_row >= _MOST_SKIPPED_IN_A_ROW:
            skipped = f"{self._skipped_in_a_row} batches in a row were skipped"
            raise RemoteError(f"{skipped}; {problem}", traceback)
        if not work.has_room_for(lease):
            work.tasks.give_back(lease)
            return
        self._counts.skipped += lease.size
        self._driver.warn(f"{problem}. They are skipped")
        self._apply(work, work.stage(lease, None))

    def _describe_job(self, work: Work, lease: Lease) -> str:
        if isinstance(work, ScoringWork) and work.monitor is not None:
            return describe_scoring_job(lease, self._monitors.calls[work.monitor])
        call = self.call_log.calls[-1].call
        if isinstance(work, TrainingWork):
            assert isinstance(call, BatchesCall)
            return describe_training_job(lease, work.progress, call.data)
        assert isinstance(call, EvaluateCall)
        return describe_scoring_job(lease, call)


def _score_job(scoring: ScoringWork, lease: Lease) -> ScoreJob:
    return ScoreJob(scoring.monitor, lease.first_position, scoring.scores_to_merge(lease))
