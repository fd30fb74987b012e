"""The first server. It holds shard 0, hands out the work, and reports and saves for the trial."""

from __future__ import annotations

import pickle
from dataclasses import dataclass

from budwood.protocol.records import Report, Scalar
from budwood.strategies.parameter_server.coordinator.mid_step import UnfinishedStep
from budwood.strategies.parameter_server.coordinator.monitors import Monitors
from budwood.strategies.parameter_server.coordinator.registry import WorkerRegistry, WorkerState
from budwood.strategies.parameter_server.coordinator.service import WorkerService
from budwood.strategies.parameter_server.coordinator.versioned_model import VersionedModel
from budwood.strategies.parameter_server.local_state import LocalState
from budwood.strategies.parameter_server.messages import (
    ModelSpec,
    ModelWanted,
    WorkerAdmitted,
    WorkerArrived,
)
from budwood.strategies.parameter_server.network import Network
from budwood.strategies.settings import ParameterServer
from budwood.transport.connections import Server
from budwood.trial.checkpointing.snapshot import Notes
from budwood.trial.ending import run_to_end
from budwood.trial.parts import AttemptParts
from budwood.trial.process import AttemptResult
from budwood.trial.state import rng
from budwood.trial.stopwatch import Activity

_LONGEST_WAIT_SECONDS = 60


@dataclass
class _ServedModel:
    """The `ShardedModel` that the checkpointer saves."""

    model: VersionedModel
    monitors: Monitors

    @property
    def version(self) -> int:
        return self.model.version

    def gather(self) -> Notes:
        self.model.gather()
        if self.monitors.pending:
            return Notes(monitors=self.monitors.state())
        return Notes()


class Coordinator:
    """The `AttemptProcess` that goes through the trial's steps, while workers run the function."""

    def __init__(self, parts: AttemptParts, settings: ParameterServer, network: Network) -> None:
        self.exit_state = parts.exit_state
        self._parts = parts
        self._settings = settings
        self._network = network
        self._workers = WorkerRegistry(settings.evaluators)

    @property
    def outlives_sigterm(self) -> bool:
        return self._parts.checkpointer.is_resumable

    def run(self, passes: tuple[type[BaseException], ...] = ()) -> AttemptResult:
        """Any exception ends the attempt, except for the types in `passes`."""
        return run_to_end(self._parts, self._coordinate, self, passes)

    def _coordinate(self) -> dict[str, Scalar]:
        """Returns the metrics that the function returned."""
        parts = self._parts
        server = self._network.listen()
        service, unfinished = self._set_up(server, self._wait_for_model(server))
        for worker in self._workers:
            worker.connection.send(WorkerAdmitted())
        parts.driver.report_workers(self._workers.process_numbers(), hung=())

        self._run_steps(service, unfinished)
        end = service.serve_rest_of_function()
        parts.exit_state.require_running()
        parts.loop.add_metrics(end.metrics | end.returned)
        parts.finish_as_leader(has_returned_metrics=bool(end.returned))
        return end.returned

    def _wait_for_model(self, server: Server) -> ModelSpec:
        """Ask the first worker for the model, and the next worker if that one dies."""
        asked = None
        while True:
            spec = None
            for connection, message in server.wait(_LONGEST_WAIT_SECONDS):
                if isinstance(message, WorkerArrived):
                    self._workers.add(WorkerState(message.process_number, connection, 0))
                elif isinstance(message, ModelSpec):
                    spec = message
                elif message is None and (worker := self._workers.find(connection)) is not None:
                    self._workers.remove(worker)
            if spec is not None:
                return spec
            if self._workers and asked not in list(self._workers):
                asked = next(iter(self._workers))
                asked.connection.send(ModelWanted())

    def _set_up(
        self, server: Server, spec: ModelSpec
    ) -> tuple[WorkerService, UnfinishedStep | None]:
        """Build the model on all servers, and restore it. Returns any step to go on with too."""
        parts = self._parts
        launch = parts.launch
        model = VersionedModel(spec.objects, self._network.connect(first_server=1), self._settings)
        local_state = LocalState(model.objects, model.partition)
        parts.config.update(pickle.loads(spec.suggested))
        rng.restore(spec.rng_state)

        parts.loop.enter()
        parts.checkpointer.track(model.objects)
        notes = parts.checkpointer.restore()
        mid_step = parts.plan_loop(spec.steps, notes, has_servers=True)
        model.start(launch.continues_from.version if launch.continues_from else 0)
        monitors = Monitors(spec.monitors, model)
        parts.checkpointer.track_sharded_model(_ServedModel(model, monitors))

        # Another trial's unfinished work is not taken over: this trial begins that step anew.
        unfinished = None
        if launch.own_checkpoint and "monitors" in notes:
            monitors.restore(notes["monitors"])
        if launch.own_checkpoint and mid_step is not None:
            unfinished = UnfinishedStep.from_mid_step_state(mid_step)
        service = WorkerService(
            parts=parts,
            settings=self._settings,
            server=server,
            workers=self._workers,
            model=model,
            monitors=monitors,
            local_state=local_state,
        )
        return service, unfinished

    def _run_steps(self, service: WorkerService, unfinished: UnfinishedStep | None) -> None:
        parts = self._parts
        parts.stopwatch.lap(Activity.TRAINING)
        while parts.loop.steps_left > 0:
            parts.open_step(parts.loop.step + 1)
            service.serve_step(unfinished)
            unfinished = None
            parts.exit_state.require_running()
            if service.has_broken_off:
                self.leave_loop()
                return
            parts.loop.close_step()
            parts.reporter.obey(parts.reporter.submit(parts.loop.take_metrics()))
        parts.complete_loop()

    # The hooks of `run_to_end`.

    def leave_loop(self) -> None:
        self._parts.leave_loop(saves=True)

    def excuse(self, error: BaseException, reason: str, traceback: str) -> None:
        """The trial outlives no error of its coordinator."""

    def last_report(self, ended_well: bool) -> Report | None:
        return self._parts.loop.last_report(ended_well)

    def close(self) -> None:
        self._network.close()
