"""Answering the workers' messages, until they have ended a step or the function."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from budwood.strategies.parameter_server.coordinator.dispatcher import Dispatcher
from budwood.strategies.parameter_server.coordinator.mid_step import UnfinishedStep
from budwood.strategies.parameter_server.coordinator.monitors import Monitors
from budwood.strategies.parameter_server.coordinator.registry import WorkerRegistry, WorkerState
from budwood.strategies.parameter_server.coordinator.scoring_work import ScoringWork
from budwood.strategies.parameter_server.coordinator.versioned_model import VersionedModel
from budwood.strategies.parameter_server.coordinator.worker_losses import WorkerLosses
from budwood.strategies.parameter_server.local_state import LocalState
from budwood.strategies.parameter_server.messages import (
    AFTER_LOOP,
    BEFORE_LOOP,
    FunctionEnd,
    Instruction,
    LoopLeft,
    Proceed,
    Reply,
    Request,
    StepEnd,
    WorkerAdmitted,
    WorkerArrived,
    WorkerFailed,
    WorkerLeaving,
)
from budwood.strategies.parameter_server.shard.gradient_checks import Rejected
from budwood.strategies.parameter_server.shard_client import ShardCall
from budwood.strategies.settings import ParameterServer
from budwood.transport.connections import ClientConnection, Server
from budwood.trial.checkpointing.mid_step import MidStepState
from budwood.trial.parts import AttemptParts
from budwood.trial.state import rng
from budwood.trial.stopwatch import Activity

T = TypeVar("T")
_LONGEST_WAIT_SECONDS = 0.1
"""While no message comes, the coordinator still looks for hung workers this often."""


class WorkerService:
    """The coordinator's loop over messages. It keeps all workers in the same step."""

    def __init__(
        self,
        *,
        parts: AttemptParts,
        settings: ParameterServer,
        server: Server,
        workers: WorkerRegistry,
        model: VersionedModel,
        monitors: Monitors,
        local_state: LocalState,
    ) -> None:
        assert settings.hang_timeout is not None
        self._parts = parts
        self._settings = settings
        self._server = server
        self._workers = workers
        self._model = model
        self._monitors = monitors
        self._local_state = local_state
        self._dispatcher = Dispatcher(
            settings=settings,
            driver=parts.driver,
            data_position=parts.data_position,
            model=model,
            monitors=monitors,
            workers=workers,
            on_new_version=self._save_version_if_due,
        )
        self._call_log = self._dispatcher.call_log
        self._losses = WorkerLosses(parts, workers, self._dispatcher, settings.hang_timeout)
        self.has_broken_off = False
        """A worker has left the loop over steps early, so the current step is the last."""

    def serve_step(self, unfinished: UnfinishedStep | None) -> None:
        """Serve the current step, and give its metrics to the step loop."""
        began = self._now()
        self._begin(self._parts.loop.step)
        if unfinished is not None:
            self._dispatcher.resume_step(unfinished)
        end = self._serve_until(self._find_end_of_step)
        if end.local_state is not None:
            rng.restore(self._local_state.restore(end.local_state))
        self._parts.finder.unsaved = end.unsaved
        own_metrics = self._dispatcher.take_step_metrics(self._now() - began)
        self._parts.loop.add_metrics(own_metrics | end.metrics)

    def serve_rest_of_function(self) -> FunctionEnd:
        """Serve the code below the loop."""
        self._begin(AFTER_LOOP)
        return self._serve_until(self._find_end_of_function)

    def _now(self) -> float:
        """This clock stands still while a save or the driver holds all workers up."""
        self._parts.stopwatch.lap(Activity.TRAINING)
        return self._parts.stopwatch.training

    def _begin(self, step: int) -> None:
        steps_in_use = {BEFORE_LOOP, *(worker.step for worker in self._workers)}
        self._call_log.begin_step(step, steps_in_use)
        self._losses.begin_step()

    def _serve_until(self, find_end: Callable[[], T | None]) -> T:
        while True:
            if self._call_log.open_training is not None and self._call_log.step != AFTER_LOOP:
                self._check_in_with_driver()
            self._answer_waiting_workers()
            self._model.local_shard.tables.apply_deferred_updates()
            if (end := find_end()) is not None:
                return end
            for connection, message in self._server.wait(_LONGEST_WAIT_SECONDS):
                self._receive(connection, message)
            if self._model.has_terminated_server:
                self._parts.exit_state.note_sigterm()
            self._losses.give_up_hung_workers(self._now())

    # Saving in the middle of a step.

    def _check_in_with_driver(self) -> None:
        driver = self._parts.driver
        reporter = self._parts.reporter
        reporter.leave_if_terminated(self._mid_step_state)
        reporter.check_in(
            self._mid_step_state, lambda: driver.send_heartbeat(is_elastic=False, is_in_step=True)
        )

    def _save_version_if_due(self) -> None:
        every = self._settings.save_every
        if every and self._model.version % every == 0 and self._call_log.open_training:
            self._parts.reporter.save_mid_step(self._mid_step_state(), may_defer=True)

    def _mid_step_state(self) -> MidStepState:
        return self._dispatcher.unfinished_step().to_mid_step_state()

    # Receiving.

    def _receive(self, connection: ClientConnection, message: Any) -> None:
        worker = self._workers.find(connection)
        if isinstance(message, ShardCall):
            connection.send(message.on(self._model.local_shard))
        elif isinstance(message, WorkerArrived):
            self._workers.add(WorkerState(message.process_number, connection, self._now()))
            self._parts.driver.report_workers(self._workers.process_numbers(), hung=())
            connection.send(WorkerAdmitted())
        elif worker is None:
            return  # The sender has been given up as hung, or died before it arrived.
        elif isinstance(message, Request):
            self._receive_request(worker, message)
        elif isinstance(message, WorkerFailed | WorkerLeaving):
            worker.last_message = message
        elif isinstance(message, LoopLeft):
            worker.left_loop = message
        else:
            self._losses.give_up(worker, "the death of its worker", is_hung=False)

    def _receive_request(self, worker: WorkerState, request: Request) -> None:
        call = request.call
        worker.last_contact = self._now()
        if isinstance(call, FunctionEnd) and call.stop_reason is not None:
            self._parts.loop.add_metrics(call.metrics)
            self._parts.exit_state.give_up(call.stop_reason)
        if request.job_result is not None:
            try:
                self._dispatcher.take_result(worker, request, worker.last_contact)
            except Rejected as rejection:
                worker.rejection = str(rejection)
                worker.connection.send(rejection)
                return
        if request.is_ahead:
            self._reply(worker, request, self._dispatcher.job_ahead(worker, self._now()))
            return
        worker.request = request

        # The function has gone on, so it left its loop by `break`. After the loop over steps,
        # that counts only once the worker has ended the step.
        if worker.left_loop and (isinstance(call, StepEnd) or not worker.left_loop.is_step_loop):
            worker.left_loop = None
        if isinstance(call, StepEnd) and call.broke_off:
            self.has_broken_off = True

    # Answering.

    def _answer_waiting_workers(self) -> None:
        """An answer to one worker may free a job for another, so go round until none is given."""
        has_answered = True
        while has_answered and self._workers.has_waiting_worker:
            has_answered = False
            for worker in self._workers:
                request = worker.request
                if request is None:
                    continue
                if (instruction := self._instruction_for(worker, request)) is not None:
                    self._reply(worker, request, instruction)
                    has_answered = True

    def _instruction_for(self, worker: WorkerState, request: Request) -> Instruction | None:
        """Returns None if the worker must wait."""
        if isinstance(request.call, FunctionEnd):
            return None
        if self.has_broken_off and self._call_log.is_late(request):
            return None
        now = self._now()
        if (job := self._dispatcher.monitor_job(worker, now)) is not None:
            return job
        if isinstance(request.call, StepEnd):
            return self._send_to_current_step(worker, request, request.call)
        return self._dispatcher.answer_call(worker, request, now)

    def _send_to_current_step(
        self, worker: WorkerState, request: Request, end: StepEnd
    ) -> Proceed | None:
        """The worker has ended its step. It goes on once the coordinator is in a later one."""
        step = self._call_log.step
        if not end.broke_off:
            self._call_log.find(request)  # This raises if the other workers made more calls.
        if worker.is_evaluator or request.step == step or (end.broke_off and step != AFTER_LOOP):
            return None

        loop = self._parts.loop
        worker.step = step
        local_state = None
        if request.step == BEFORE_LOOP or request.step < loop.steps_done:
            local_state = self._local_state.capture()
        if step == AFTER_LOOP:
            return Proceed(step=step, index=loop.step, local_state=local_state)
        return Proceed(
            step=step, index=loop.index, steps_left=loop.steps_left + 1, local_state=local_state
        )

    def _reply(self, worker: WorkerState, request: Request, instruction: Instruction) -> None:
        held_version = None
        if isinstance(worker.work, ScoringWork) and worker.work.monitor is not None:
            held_version = worker.work.version
        version, tensors = self._model.local_shard.pull(request.known_version, held_version)
        reply = Reply(
            instruction=instruction,
            rank=self._workers.rank_of(worker),
            world_size=len(self._workers),
            version=version,
            is_held=held_version is not None,
            tensors=tensors,
            settings=self._model.partition.settings(),
            scheduler_states=self._model.partition.scheduler_states(),
        )
        worker.request = None
        worker.last_contact = self._now()
        worker.connection.send(reply)

    # Telling when the workers are done.

    def _find_end_of_step(self) -> StepEnd | None:
        """The step ends with the leader's. The last step also waits for the monitors."""
        leader = self._workers.leader
        if leader is None or not leader.waits_at(StepEnd, self._call_log.step):
            return None
        is_last_step = self._parts.loop.is_at_last_step or self.has_broken_off
        if self._call_log.open_work or (is_last_step and self._monitors.pending):
            return None
        if any(worker.left_loop for worker in self._workers):
            return None
        request = leader.request
        assert request is not None and isinstance(request.call, StepEnd)
        self._model.partition.set_settings(request.changed_settings)
        return request.call

    def _find_end_of_function(self) -> FunctionEnd | None:
        """The trial waits for all workers in the code below the loop, which may write files."""
        leader = self._workers.leader
        if leader is None or leader.request is None:
            return None
        end = leader.request.call
        if not isinstance(end, FunctionEnd):
            return None
        for worker in self._workers:
            is_below_the_loop = worker.step == AFTER_LOOP and worker.work is None
            if is_below_the_loop and not worker.waits_at(FunctionEnd, AFTER_LOOP):
                return None

        # A `return` inside the loop may have been reached by one worker alone.
        for worker in self._workers:
            call = worker.request.call if worker.request else None
            if isinstance(call, FunctionEnd) and call.returned:
                return replace(end, returned=call.returned)
        return end
