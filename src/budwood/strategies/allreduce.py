"""The all-reduce strategy: each worker holds the whole model, and all share each batch.

The leader reports and saves. At first each rank has state of its own, which it gives to the leader
for a checkpoint. Once the ranks train through `backward`, the group is elastic: the ranks then hold
the same state and end each step together, so that any of them can take over as the leader, and new
workers can join.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable
from functools import cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple

from budwood.protocol.commands import HeartbeatReply, Launch, Membership, StepReply
from budwood.protocol.records import Scalar
from budwood.strategies.rank_states import StateCollector, StateSender
from budwood.strategies.replicated import ReplicatedStrategy, Restore
from budwood.strategies.settings import AllReduce
from budwood.strategies.shard_spool import ShardSpool
from budwood.strategies.weight_watch import WeightWatch
from budwood.transport.communicator import (
    Communicator,
    GroupCommunicator,
    MeshConnector,
    has_own_process_group,
)
from budwood.transport.sockets import Sockets
from budwood.trial.checkpointing.handover import Handover, pack
from budwood.trial.checkpointing.snapshot import Notes, Snapshot
from budwood.trial.driver_client import Link
from budwood.trial.found.notes import FOUND_VALUE
from budwood.trial.function_process import FunctionProcess
from budwood.trial.job import Job
from budwood.trial.parts import AttemptParts
from budwood.trial.state.objects import Objects
from budwood.trial.step_loop import Phase
from budwood.trial.stopwatch import Activity
from budwood.trial.strategy import GivenState

if TYPE_CHECKING:
    from budwood.trial.checkpointing.ranks import RankState
    from budwood.trial.state.sharded import ShardedTensors

_NO_STATE = (
    "the state of rank {rank} cannot be saved ({error}). So trials are not paused, and if a trial "
    "must resume from a checkpoint, this rank takes rank 0's state and the trial is marked as "
    "inexact. Give bw.steps only objects whose state every rank can take"
)
_HEARTBEAT_SECONDS = 0.05
"""When a group has heartbeats they are frequent, as a new worker waits for one before it joins."""


def open_process(job: Job, launch: Launch, link: Link, sockets: Sockets) -> FunctionProcess:
    parts = AttemptParts(job, launch, link, sockets.host)
    strategy = AllReduceStrategy(parts, MeshConnector(launch, sockets), sockets)
    return FunctionProcess(parts, strategy)


class _GroupProgress(NamedTuple):
    """What a new worker needs to know of the trial, beside the values of its objects."""

    steps_done: int
    trial_seconds: float
    save_threshold: float
    offer_from: float
    notes: Notes


class _Prologue:
    """The values that were broadcast above the loop.

    A new worker runs that code before it joins, and so gets these values from the driver.
    """

    def __init__(self, recorded: bytes) -> None:
        self._values: list[bytes] = pickle.loads(recorded) if recorded else []

    def to_bytes(self) -> bytes:
        return pickle.dumps(self._values) if self._values else b""

    def record(self, value: Any) -> None:
        self._values.append(pickle.dumps(value))

    def replay(self) -> Any:
        """Returns the next value. The worker keeps it, to pass it on to later workers."""
        pickled = self._values.pop(0)
        self._values.append(pickled)
        return pickle.loads(pickled)


class AllReduceStrategy(ReplicatedStrategy):
    """One rank of a group."""

    def __init__(
        self, parts: AttemptParts, connector: MeshConnector, sockets: Sockets | None = None
    ) -> None:
        """Without `sockets`, as in the simulator, only the leader's state is saved."""
        super().__init__(parts)
        place = parts.launch.place
        settings = parts.job.strategy
        assert place is not None and isinstance(settings, AllReduce) and settings.hang_timeout
        self._group = GroupCommunicator(
            parts.launch,
            connector,
            self._request_membership,
            hang_timeout=settings.hang_timeout,
            transport=settings.transport,
        )
        self._is_joining = place.joining
        """The worker is new to a running group, and is still in the code above the loop."""
        self._prologue = _Prologue(place.prologue)
        self._weight_watch = WeightWatch(self._group, parts.driver)
        self._capture_values: Callable[[], dict[str, Any]] | None = None
        """Gives the state of a framework, which has its own loop and so no tracked objects."""
        self.check_ranks_metrics: Callable[[list[dict[str, Scalar]]], None] | None = None
        """In an elastic group, the leader calls this with each rank's metrics of a step."""
        self._steps_since_sigterm = 0
        self._next_heartbeat_between_steps = 0.0
        parts.driver.set_heartbeat_interval(_HEARTBEAT_SECONDS)
        self._collector: StateCollector | None = None
        self._sender: StateSender | None = None
        if sockets is None or place.size == 1 or place.joining:
            return
        spool = ShardSpool(parts.job.layout, parts.launch.trial)
        if place.rank == 0:
            timeout = settings.hang_timeout
            self._collector = StateCollector(
                parts.launch, sockets, spool, parts.exit_state, timeout
            )
        else:
            self._sender = StateSender(parts.launch, sockets, spool, self._capture_state)

    # A new worker has its place in the group even before it has the group's communicator.

    @property
    def rank(self) -> int:
        return self._group.rank

    @property
    def world_size(self) -> int:
        return self._group.size

    @property
    def local_rank(self) -> int:
        return self._group.local_rank

    @property
    def communicator(self) -> Communicator:
        """Until it has joined, a new worker goes through the code above the loop by itself."""
        return Communicator() if self._is_joining else self._group

    def report(
        self, metrics: dict[str, Scalar], step: int | None, state: GivenState | None
    ) -> None:
        if not self._is_joining:
            super().report(metrics, step, state)

    def broadcast(self, call: str, value: Any) -> Any:
        if self.parts.loop.phase is not Phase.BEFORE_LOOP:
            return super().broadcast(call, value)
        if self._is_joining:
            return self._prologue.replay()
        result = super().broadcast(call, value)
        self._prologue.record(result)
        return result

    def before_backward(self) -> None:
        """The group becomes elastic, if Budwood alone holds its state and its connections."""
        self._weight_watch.stop()
        if self._group.is_elastic or self.parts.loop.phase is not Phase.IN_LOOP:
            return
        if self.parts.checkpointer.is_all_state_in_objects and not has_own_process_group():
            self._group.become_elastic()
            self._stop_exchanging_states()

    def become_elastic_with(self, capture_values: Callable[[], dict[str, Any]], cure: str) -> None:
        """A framework begins to train. A new worker gets these values from `join_for_values`.

        `cure` tells the framework's user what to do if the ranks get out of step.
        """
        self._group.cure_for_mismatch = cure
        self._capture_values = capture_values
        self._stop_exchanging_states()
        if not self._group.is_elastic:
            self._group.become_elastic()

    def end_elastic_training(self) -> None:
        self._capture_values = None
        self._group.is_elastic = False

    def between_batches(self, batches_done: int) -> None:
        """Where other code keeps the ranks together, they need not be between the same batches."""
        if self._group.is_elastic or self._group.size == 1:
            super().between_batches(batches_done)

    def before_batch(self) -> None:
        super().before_batch()
        if self._group.size > 1:
            self._weight_watch.start()
            self.parts.restorer.warn_if_seeded_apart()

    def finish(self, returned: dict[str, Scalar], step: int | None) -> None:
        self._weight_watch.end_function(has_loop=self.parts.loop.phase is not Phase.BEFORE_LOOP)
        super().finish(returned, step)
        if self._sender is not None:
            self._sender.finish()

    def leave_loop(self) -> None:
        self._group.is_elastic = False
        self.offer_state()
        super().leave_loop()

    def close(self) -> None:
        self._weight_watch.stop()
        self._stop_exchanging_states()
        if self._collector is not None:
            self._collector.close()
        self._group.close()

    # The state of each rank, while the group is not elastic.

    def enter_loop(self, count: int, objects: Objects) -> int:
        checkpointer = self.parts.checkpointer
        has_state = bool(objects) or checkpointer.is_resumable
        if self._collector is not None and has_state:
            self._collector.enter_loop()
            checkpointer.collect_states = self._collector.collect
        elif self._sender is not None and has_state:
            self._sender.enter_loop()
        elif self._sender is not None:
            self._sender.finish()
        return super().enter_loop(count, objects)

    def offer_state(self) -> None:
        parts = self.parts
        if self._sender is None or parts.is_in_forked_child or parts.exit_state.was_told_to_end:
            return
        if parts.loop.phase is Phase.IN_LOOP and parts.loop.is_step_open:
            try:
                self._sender.leave_loop(parts.loop.step)
            except BaseException as error:  # Python would drop it, as this runs in a finaliser.
                parts.exit_state.note_error(error)

    def _capture_state(self) -> tuple[RankState | None, ShardedTensors | None]:
        """Some objects give their state only on the leader, and that must not fail the trial."""
        try:
            return self.parts.checkpointer.rank_state()
        except Exception as error:
            self.parts.driver.warn(_NO_STATE.format(rank=self.rank, error=error))
            return None, None

    def _stop_exchanging_states(self) -> None:
        if self._collector is not None:
            self._collector.stop()
        if self._sender is not None:
            self._sender.close()
        self.parts.checkpointer.collect_states = None

    # The end of a step.

    def settle_step(self, metrics: dict[str, Scalar]) -> None:
        parts = self.parts
        self._weight_watch.end_step(parts.data_position.batches)
        if metrics and not self.is_leader:
            parts.driver.report_rank(self.rank, parts.loop.make_report(metrics))
        if self._group.is_elastic:
            self._settle_step_together(metrics)
        elif self.is_leader:
            reply = parts.reporter.submit(metrics)
            if self._collector is not None and parts.loop.phase is Phase.IN_LOOP:
                self._collector.end_step(parts.loop.step)
            parts.reporter.obey(reply)
        else:
            self._settle_step_as_follower()

    def _settle_step_as_follower(self) -> None:
        parts = self.parts
        if self._sender is not None and parts.loop.phase is Phase.IN_LOOP:
            self._sender.end_step(parts.loop.step)
        if parts.exit_state.got_sigterm:
            # The leader may have had the signal too, and needs this rank until it has saved.
            self._steps_since_sigterm += 1
            if self._steps_since_sigterm > 1:
                parts.exit_state.leave_after_sigterm()

    def _settle_step_together(self, metrics: dict[str, Scalar]) -> None:
        parts = self.parts
        # The operation is run again if a peer is lost, but a leader must report only once.
        submit_once = cache(partial(parts.reporter.submit, metrics))

        def share_the_reply() -> StepReply | None:
            reply = submit_once() if self.is_leader else None
            check = self.check_ranks_metrics
            messages = self._group.gather("the end of a step", (reply, metrics if check else {}))
            if check and self.is_leader:
                check([ranks_metrics for _, ranks_metrics in messages])
            return messages[0][0]

        parts.reporter.obey(self._group.run(share_the_reply))
        if self._capture_values is not None:
            return  # Only the framework knows where a new worker could go on from.
        if parts.loop.steps_left == 0:
            self._group.is_elastic = False
            return
        now = parts.stopwatch.now()
        is_due = self.is_leader and now >= self._next_heartbeat_between_steps
        if is_due and parts.driver.is_heartbeat_wanted():
            self._next_heartbeat_between_steps = now + parts.driver.heartbeat_interval
            self.send_heartbeat(None)

    # Taking in new workers, and being one.

    def send_heartbeat(self, batches_done: int | None) -> HeartbeatReply:
        """`batches_done` is None between two steps. The reply may announce a new worker."""
        reply = self.parts.driver.send_heartbeat(
            is_elastic=self.communicator.is_elastic, is_in_step=batches_done is not None
        )
        if reply.regroup and not reply.halt:
            self._group.admit_new_workers(partial(self._pack_state, batches_done))
            self.parts.stopwatch.lap(Activity.WAITING)
        return reply

    def _request_membership(
        self, *, operations: int | None, is_elastic: bool, is_between_batches: bool, waited: float
    ) -> Membership:
        return self.parts.driver.request_membership(
            operations=operations,
            is_elastic=is_elastic,
            is_between_batches=is_between_batches,
            waited=waited,
            prologue=self._prologue.to_bytes(),
        )

    def _pack_state(self, batches_done: int | None) -> list[Any]:
        parts = self.parts
        if self._capture_values is not None:
            values = self._capture_values()
            snapshot = parts.checkpointer.snapshot(None)
        else:
            mid_step = None if batches_done is None else self.mid_step_state(batches_done)
            snapshot = parts.checkpointer.snapshot(mid_step)
            values = snapshot.tree()
        progress = _GroupProgress(
            steps_done=parts.loop.steps_done,
            trial_seconds=parts.stopwatch.trial_seconds(),
            save_threshold=parts.policy.save_threshold,
            offer_from=parts.policy.offer_from,
            notes=snapshot.notes,
        )
        objects = parts.checkpointer.objects
        return pack(progress, values, objects.filled_in_place() if objects else set())

    def choose_restore(self, objects: Objects) -> Restore:
        if self._is_joining:
            return self._join()
        if objects.paths and self.parts.launch.continues_from is not None:
            return self._restore_with_files
        return super().choose_restore(objects)

    def _restore_with_files(self) -> Notes:
        """One rank of each host restores the files, and no rank may read them before that."""
        notes = self.parts.checkpointer.restore()
        self._group.broadcast("restoring files", None)
        return notes

    def _join(self) -> Restore:
        parts = self.parts
        handover = self._wait_for_handover()

        def restore() -> Notes:
            values = handover.values()
            found = values.pop(FOUND_VALUE)
            snapshot = Snapshot(values, handover.facts.notes, found)
            return parts.checkpointer.restore_from_peer(snapshot)

        return restore

    def join_for_values(self) -> dict[str, Any]:
        """Returns the values that the leader's framework has given, and takes the leader's RNGs."""
        handover = self._wait_for_handover()
        snapshot = Snapshot(handover.values(), handover.facts.notes)
        self.parts.checkpointer.restore_notes_from_peer(snapshot)
        return snapshot.values

    def _wait_for_handover(self) -> Handover:
        """Wait until the group takes this worker in. Its state then comes from a peer."""
        parts = self.parts
        handover = Handover(self._group.join())
        progress: _GroupProgress = handover.facts
        self._is_joining = False
        parts.move_to_step(progress.steps_done)
        parts.stopwatch.set_trial_seconds(progress.trial_seconds)
        parts.policy.set_thresholds(progress.save_threshold, progress.offer_from)
        return handover
