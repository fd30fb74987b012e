"""Noticing that a worker hangs, and dealing with the loss of one."""

from __future__ import annotations

from budwood.strategies.parameter_server.coordinator.dispatcher import Dispatcher
from budwood.strategies.parameter_server.coordinator.registry import WorkerRegistry, WorkerState
from budwood.strategies.parameter_server.messages import FunctionEnd, StepEnd, WorkerFailed
from budwood.trial.parts import AttemptParts

_MOST_LOSSES_WITHOUT_PROGRESS = 10
"""This many workers may be lost outside a job, with no job done in the meantime."""


class WorkerLosses:
    """Gives up workers that die or hang, and ends the attempt if their successors do no better."""

    def __init__(
        self,
        parts: AttemptParts,
        workers: WorkerRegistry,
        dispatcher: Dispatcher,
        hang_timeout: float,
    ) -> None:
        self._parts = parts
        self._workers = workers
        self._dispatcher = dispatcher
        self._hang_timeout = hang_timeout
        self._others_waiting_since: float | None = None
        """Since when some worker has waited at the end of the step, or of the function."""
        self._losses_without_progress = 0
        self._jobs_done_at_last_loss = 0

    def begin_step(self) -> None:
        self._others_waiting_since = None

    def give_up_hung_workers(self, now: float) -> None:
        """A worker hangs if it holds a job for too long, or keeps the others waiting too long."""
        step = self._dispatcher.call_log.step
        leader = self._workers.leader
        has_leader_returned = leader is not None and leader.waits_at(FunctionEnd, step)
        if has_leader_returned or any(worker.waits_at(StepEnd, step) for worker in self._workers):
            if self._others_waiting_since is None:
                self._others_waiting_since = now
        else:
            self._others_waiting_since = None

        for worker in self._workers:
            since = self._awaited_since(worker, is_needed=has_leader_returned or worker is leader)
            if since is not None and now > since + self._hang_timeout:
                cause = f"taking over {self._hang_timeout:g} s (hang_timeout)"
                self.give_up(worker, cause, is_hung=True)

    def give_up(self, worker: WorkerState, cause: str, *, is_hung: bool) -> None:
        self._workers.remove(worker)
        hung = (worker.process_number,) if is_hung else ()
        self._parts.driver.report_workers(self._workers.process_numbers(), hung)
        failure = worker.last_message if isinstance(worker.last_message, WorkerFailed) else None
        traceback = None
        if worker.rejection is not None:
            cause = worker.rejection  # Any other failure belongs to the batch after that one.
        elif failure is not None:
            cause = failure.reason
            traceback = failure.traceback
        if not self._dispatcher.release_jobs(worker, cause, traceback):
            self._count_loss(cause, had_no_batch=failure is not None and failure.had_no_batch)

    def _awaited_since(self, worker: WorkerState, is_needed: bool) -> float | None:
        """Since when the worker has held others up. `is_needed` says that they cannot end alone."""
        if worker.request is not None:
            return None
        if worker.left_loop is not None and worker.left_loop.is_step_loop:
            return None  # The code below the loop may take any time.
        if worker.work is not None:
            return worker.last_contact
        if is_needed and self._others_waiting_since is not None:
            return max(worker.last_contact, self._others_waiting_since)
        return None

    def _count_loss(self, cause: str, had_no_batch: bool) -> None:
        """No job's retries bound a loss outside a job, so such losses are counted here."""
        jobs_done = self._dispatcher.jobs_done
        if jobs_done != self._jobs_done_at_last_loss:
            self._jobs_done_at_last_loss = jobs_done
            self._losses_without_progress = 0
        self._losses_without_progress += 1
        if self._losses_without_progress < _MOST_LOSSES_WITHOUT_PROGRESS + len(self._workers):
            return
        exit_state = self._parts.exit_state
        if had_no_batch and jobs_done == 0 and self._parts.launch.own_checkpoint:
            exit_state.fail("unusable checkpoint", f"its step needs a batch to end ({cause})")
        exit_state.fail("lost", f"one worker after another was lost, by: {cause}")
