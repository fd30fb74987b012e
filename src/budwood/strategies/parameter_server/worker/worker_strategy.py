"""A worker under a parameter server. It runs the function, and the coordinator steers its calls."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple, NoReturn

from budwood.checkpoints import pickling
from budwood.errors import UnsupportedByParameterServer
from budwood.protocol.records import Scalar
from budwood.strategies.parameter_server.cpu_pickling import dump_for_shard, dumps
from budwood.strategies.parameter_server.local_state import LocalState
from budwood.strategies.parameter_server.messages import (
    AFTER_LOOP,
    BEFORE_LOOP,
    EvaluateCall,
    FunctionEnd,
    LoopLeft,
    ModelSpec,
    ModelWanted,
    Proceed,
    SchedulerStep,
    ShardSpec,
    StepEnd,
    WorkerArrived,
    WorkerFailed,
    WorkerLeaving,
)
from budwood.strategies.parameter_server.network import Network
from budwood.strategies.parameter_server.partition import ModelPartition
from budwood.strategies.parameter_server.pipeline import Pipeline
from budwood.strategies.parameter_server.shard_client import ShardClient
from budwood.strategies.parameter_server.worker.coordinator_client import CoordinatorClient
from budwood.strategies.parameter_server.worker.leased_batches import LeasedBatches
from budwood.strategies.parameter_server.worker.replica import WorkerReplica
from budwood.strategies.settings import ParameterServer
from budwood.transport.communicator import Communicator
from budwood.trial.batch_loop import Batch, BatchRequest
from budwood.trial.parts import AttemptParts
from budwood.trial.scorer import Scorer
from budwood.trial.state import rng
from budwood.trial.state.objects import Objects
from budwood.trial.step_loop import Phase
from budwood.trial.strategy import GivenState, Strategy

_DO_IT_IN_THE_LOOP = "give the model and the optimizer to bw.steps, and do this in its loop"
_SERVERS_SAVE = "the servers save what is given to bw.steps"
_NO_FIXED_RANKS = "its workers come and go freely"
_UNSUPPORTED_CALLS = {
    "bw.last_checkpoint": _SERVERS_SAVE,
    "bw.inherited_weights": "bw.steps takes them by itself",
    "prepare": "take the batches from bw.batches, and call backward",
    "bw.shard": _NO_FIXED_RANKS,
    "bw.barrier": _NO_FIXED_RANKS,
    "bw.broadcast": _NO_FIXED_RANKS,
    "backward(accumulate=True)": "a batch is one gradient. Give backward a micro_batch_size",
}


class _Joined(NamedTuple):
    """The parts that a worker has once its function has called `bw.steps`."""

    coordinator: CoordinatorClient
    batches: LeasedBatches
    local_state: LocalState


class ParameterServerStrategy(Strategy):
    """Turns the function's calls into requests to the coordinator. The worker saves nothing."""

    communicator = Communicator()
    """A worker has each of its batches to itself."""
    can_accumulate = False

    def __init__(self, parts: AttemptParts, settings: ParameterServer, network: Network) -> None:
        assert parts.launch.place is not None
        self._parts = parts
        self._place = parts.launch.place
        self._settings = settings
        self._network = network
        self._undo_patches = ExitStack()
        self._joined: _Joined | None = None
        self._next_step = Proceed()
        self._steps_ended = 0

    @property
    def rank(self) -> int:
        return self._joined.coordinator.rank if self._joined else self._place.rank

    @property
    def world_size(self) -> int:
        return self._joined.coordinator.world_size if self._joined else self._place.size

    @property
    def local_rank(self) -> int:
        return self._place.local_rank

    def require_support(self, call: str) -> None:
        if call in _UNSUPPORTED_CALLS:
            raise UnsupportedByParameterServer(f"{call} cannot work", _UNSUPPORTED_CALLS[call])

    # The loop over steps.

    def enter_loop(self, count: int, objects: Objects) -> int:
        parts = self._parts
        partition = ModelPartition(objects, self._settings.servers)
        if self._settings.evaluators and not parts.monitors.monitors:
            raise UnsupportedByParameterServer(
                "evaluators= has nothing to do", "call monitor above bw.steps"
            )
        parts.finder.begin(objects)
        servers = self._network.connect(first_server=0)
        local_state = LocalState(objects, partition)
        self._wait_for_admission(servers, count, objects, partition)
        replica = WorkerReplica(
            partition, ShardClient(servers), self._step_scheduler, self._undo_patches
        )
        coordinator = CoordinatorClient(parts, servers[0], replica)
        batches = LeasedBatches(parts, coordinator, local_state)
        self._joined = _Joined(coordinator, batches, local_state)
        self._go_to_next_step(self._joined, broke_off=False)
        return self._next_step.steps_left

    def begin_step(self) -> int | None:
        self._parts.finder.add_late_frames()
        if self._next_step.step == AFTER_LOOP:
            return None
        return self._next_step.index

    def end_step(self) -> None:
        finder = self._parts.finder
        self._steps_ended += 1
        # Looking takes time, so it is done after 1, 2, 4, 8 steps and so on.
        if finder.found is not None and self._steps_ended.bit_count() == 1:
            with finder.giving_up_on_error():
                finder.unsaved = finder.found.name_without_saving()
        self._go_to_next_step(self._settle_before("the end of a step"), broke_off=False)

    def leave_loop(self) -> None:
        if self._joined is not None and self._parts.loop.phase is Phase.IN_LOOP:
            self._joined.coordinator.tell(LoopLeft(is_step_loop=True))
        self._parts.leave_loop(saves=False)

    def _wait_for_admission(
        self, servers: list[Pipeline], count: int, objects: Objects, partition: ModelPartition
    ) -> None:
        answer = servers[0].ask(WorkerArrived(self._parts.launch.process_number)).wait()
        if not isinstance(answer, ModelWanted):
            return
        for shard in range(1, len(servers)):
            servers[shard].ask(ShardSpec(_pickle_for_shard(objects, partition, shard))).wait()
        servers[0].ask(self._model_spec(count, _pickle_for_shard(objects, partition, 0))).wait()

    def _model_spec(self, count: int, pickled_objects: bytes) -> ModelSpec:
        parts = self._parts
        suggested = {name: parts.config[name] for name in parts.suggested if name in parts.config}
        monitors = [
            (monitor.cadence, _evaluate_call(monitor.scorer)) for monitor in parts.monitors.monitors
        ]
        return ModelSpec(pickled_objects, count, dumps(suggested), rng.capture(), monitors)

    def _go_to_next_step(self, joined: _Joined, broke_off: bool) -> None:
        """End the worker's step, and wait until the coordinator has begun a later one."""
        parts = self._parts
        coordinator = joined.coordinator
        is_new = coordinator.step == BEFORE_LOOP
        metrics = parts.loop.take_metrics()
        if metrics and coordinator.rank > 0:
            parts.driver.report_rank(coordinator.rank, parts.loop.make_report(metrics))
        # Every worker sends its state, as any of them may be the leader when the step ends.
        local_state = None if is_new else joined.local_state.capture()
        next_step = coordinator.wait_for(
            StepEnd(metrics, local_state, broke_off, parts.finder.unsaved)
        )

        if next_step.local_state is not None:
            rng_state = joined.local_state.restore(next_step.local_state)
            if is_new:
                self._start_rng(rng_state)
        self._next_step = next_step
        coordinator.move_to_step(next_step.step)
        joined.batches.begin_step()
        if next_step.step == AFTER_LOOP:
            parts.move_to_step(next_step.index)
            parts.loop.close_step()
            parts.complete_loop()
            parts.data_position.next_step()
        else:
            parts.open_step(next_step.step)

    def _start_rng(self, leaders_rng_state: dict[str, Any]) -> None:
        """Only the leader goes on with the trial's RNG state, or all would draw the same noise."""
        if self.rank == 0:
            rng.restore(leaders_rng_state)
            return
        launch = self._parts.launch
        seed = hash((launch.seed, launch.attempt, launch.process_number)) % 2**32
        rng.seed(seed, gpus=bool(launch.gpus))

    def _settle_before(self, call: str) -> _Joined:
        """The function has gone on, so it was a `break` that left any loop, and no error."""
        joined = self._joined
        assert joined is not None
        joined.batches.settle_before(call)
        has_left_step_loop = self._parts.loop.phase is Phase.AFTER_LOOP
        if has_left_step_loop and joined.coordinator.step != AFTER_LOOP:
            self._go_to_next_step(joined, broke_off=True)
        return joined

    # The calls inside a step.

    def batches(self, request: BatchRequest) -> Iterator[Batch]:
        if self._parts.loop.phase is not Phase.IN_LOOP:
            raise UnsupportedByParameterServer(
                "bw.batches cannot come outside bw.steps", _DO_IT_IN_THE_LOOP
            )
        if request.prefetch > 1:
            raise UnsupportedByParameterServer(
                "prefetch cannot work",
                "a worker's next batches are only guessed, so no process loads them ahead",
            )
        return self._settle_before("bw.batches").batches.run(request)

    def evaluate(self, scorer: Scorer) -> Any:
        if self._joined is None:
            return scorer.together(self.communicator)
        coordinator = self._settle_before("evaluate").coordinator
        result = coordinator.wait_for(_evaluate_call(scorer), scorer).result
        assert result is not None
        # The result may come from a mid-step checkpoint of an earlier release.
        return pickling.loads(result)

    def broadcast(self, call: str, value: Any) -> NoReturn:
        raise UnsupportedByParameterServer(f"{call} cannot work", _NO_FIXED_RANKS)

    def before_backward(self) -> None:
        joined = self._joined
        if joined and joined.batches.has_open_batch and joined.coordinator.replica.has_stepped:
            raise UnsupportedByParameterServer(
                "backward cannot come after step() in the same batch",
                "the update is made on the servers, once the batch has ended",
            )

    def report(
        self, metrics: dict[str, Scalar], step: int | None, state: GivenState | None
    ) -> None:
        if state is not None:
            raise UnsupportedByParameterServer("bw.report takes no checkpoint=", _SERVERS_SAVE)
        if self._parts.loop.phase is Phase.BEFORE_LOOP:
            raise UnsupportedByParameterServer(
                "a report cannot come above bw.steps", _DO_IT_IN_THE_LOOP
            )
        self._parts.exit_state.require_running()
        self._parts.loop.add_metrics(metrics, step)

    def _step_scheduler(self, call: SchedulerStep) -> None:
        self._settle_before("a scheduler's step").coordinator.wait_for(call)

    # The end of the function.

    def finish(self, returned: dict[str, Scalar], step: int | None) -> None:
        if self._joined is None:
            raise UnsupportedByParameterServer(
                "the function never called bw.steps", "give it the model and optimizer"
            )
        self.leave_loop()
        coordinator = self._settle_before("the function's end").coordinator
        coordinator.wait_for_end_of_attempt(FunctionEnd(self._parts.loop.metrics, returned))

    def last_report(self, ended_well: bool) -> None:
        """The coordinator makes the trial's reports."""

    def excuse(self, error: BaseException, reason: str, traceback: str) -> str | None:
        """An error in a job costs only this worker, and the coordinator tries the job again."""
        if self._joined is None:
            return None
        coordinator, batches, _ = self._joined
        is_in_a_job = coordinator.has_job and not batches.was_left_by_break
        may_be_excused = is_in_a_job or batches.had_empty_loop
        if isinstance(error, UnsupportedByParameterServer) or not may_be_excused:
            coordinator.tell(WorkerLeaving())
            return None
        if not is_in_a_job:
            reason = f"{reason}, after a loop that had no batch for it"
        coordinator.tell(WorkerFailed(reason, traceback, had_no_batch=not is_in_a_job))
        return reason

    def close(self) -> None:
        if self._joined is not None:
            self._take_leave(self._joined.coordinator)
        self._undo_patches.close()
        self._network.close()

    def _take_leave(self, coordinator: CoordinatorClient) -> None:
        exit_state = self._parts.exit_state
        if exit_state.stop_reason is not None:
            end = FunctionEnd(self._parts.loop.metrics, {}, exit_state.stop_reason)
            coordinator.wait_for_end_of_attempt(end)
        elif exit_state.was_told_to_end:
            coordinator.tell(WorkerLeaving())


def _pickle_for_shard(objects: Objects, partition: ModelPartition, shard: int) -> bytes:
    try:
        return dump_for_shard(objects.given, partition, shard)
    except Exception as error:
        raise UnsupportedByParameterServer(
            "the objects of bw.steps must be picklable", str(error)
        ) from None


def _evaluate_call(scorer: Scorer) -> EvaluateCall:
    return EvaluateCall(scorer.source.length, scorer.batch_size, str(scorer.source))
