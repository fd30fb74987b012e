"""The base of the strategies in which each worker holds the whole state and runs every step."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from budwood.protocol.commands import HeartbeatReply
from budwood.protocol.records import Report, Scalar
from budwood.trial.batch_loop import Batch, BatchHooks, BatchLoop, BatchRequest
from budwood.trial.checkpointing.mid_step import MidStepState
from budwood.trial.checkpointing.snapshot import Notes
from budwood.trial.manual_steps import ManualSteps
from budwood.trial.parts import AttemptParts
from budwood.trial.scorer import Scorer
from budwood.trial.state.objects import Objects
from budwood.trial.step_loop import Phase
from budwood.trial.strategy import GivenState, Strategy

Restore = Callable[[], Notes]
"""Brings the objects to one fixed state, as often as it is called. Returns that state's notes."""


class ReplicatedStrategy(Strategy, BatchHooks):
    """Runs the steps and the batches of one worker. Only the leader, rank 0, reports and saves.

    Every worker is restored from the leader's checkpoint, so the workers must hold the same state
    whenever the leader may save: at the end of each step, and in `between_batches`.

    A subclass gives the `communicator`, and says in `settle_step` how the workers end a step. If
    the workers' states differ within a step, it overrides `between_batches` to do nothing.
    """

    def __init__(self, parts: AttemptParts) -> None:
        self.parts = parts
        self._manual_steps = ManualSteps(parts)
        self._restore_again: Restore | None = None

    @property
    def rank(self) -> int:
        return self.communicator.rank

    @property
    def world_size(self) -> int:
        return self.communicator.size

    @property
    def local_rank(self) -> int:
        return self.communicator.local_rank

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    @abstractmethod
    def settle_step(self, metrics: dict[str, Scalar]) -> None:
        """A step is over. Have the leader report it, and go on or end as the driver replies."""

    def choose_restore(self, objects: Objects) -> Restore:
        """Decide where the state comes from. By default that is the attempt's checkpoint."""
        return self.parts.checkpointer.restore

    def send_heartbeat(self, batches_done: int) -> HeartbeatReply:
        return self.parts.driver.send_heartbeat(is_elastic=False, is_in_step=True)

    def mid_step_state(self, batches_done: int) -> MidStepState:
        return self.parts.replay.mid_step_state(batches_done, self.parts.loop.metrics)

    # The loop over steps.

    def enter_loop(self, count: int, objects: Objects) -> int:
        parts = self.parts
        parts.checkpointer.track(objects)
        parts.finder.begin(objects)
        restore = self.choose_restore(objects)
        notes = restore()
        self._restore_again = restore if "found" in notes else None
        mid_step = parts.plan_loop(count, notes, has_servers=False)
        if mid_step is not None:
            if not parts.launch.own_checkpoint and parts.launch.continues_from is not None:
                mid_step.batch_loop = None  # Another trial's configuration may differ in that.
            parts.replay.replay_up_to(mid_step, partial(self._end_replay, notes, mid_step, restore))
        return parts.loop.steps_left

    def begin_step(self) -> int | None:
        parts = self.parts
        if parts.finder.add_late_frames():
            self._begin_wrapped_loop()
        if parts.loop.steps_left == 0:
            parts.complete_loop()
            return None
        parts.open_step(parts.loop.step + 1)
        # Recording has a cost, which only a function that uses batches should pay.
        may_use_batches = parts.replay.steps_begun == 0 or parts.data_position.batches > 0
        parts.replay.begin_step(may_use_batches and parts.checkpointer.is_all_state_in_objects)
        return parts.loop.index

    def _begin_wrapped_loop(self) -> None:
        """Other code has run since the call of `bw.steps`, and may have bound more variables."""
        self.parts.checkpointer.begin_wrapped_loop()
        if self._restore_again is not None:
            self._restore_again()

    def end_step(self) -> None:
        parts = self.parts
        parts.exit_state.require_running()
        parts.open_batch.close()
        parts.replay.end_step()
        self._run_monitors()
        parts.loop.close_step()
        self.settle_step(parts.loop.take_metrics())

    def leave_loop(self) -> None:
        self.parts.leave_loop(saves=self.is_leader)

    def _end_replay(self, notes: Notes, mid_step: MidStepState, restore: Restore) -> None:
        """The replay has reached the saved batch. Undo what the function changed on the way."""
        found = self.parts.checkpointer.found
        if found is not None and mid_step.batch_loop is not None:
            found.require_the_same_place(notes.get("found"))
        restore()
        self.parts.loop.take_metrics()
        # Any rank of an elastic group may be the leader by the end of the step.
        if self.is_leader or self.communicator.is_elastic:
            self.parts.loop.add_metrics(mid_step.metrics)

    # Reports, and the end of the function.

    def report(
        self, metrics: dict[str, Scalar], step: int | None, state: GivenState | None
    ) -> None:
        parts = self.parts
        parts.exit_state.require_running()
        if parts.loop.phase is Phase.BEFORE_LOOP:
            self._report_a_whole_step(metrics, step, state)
            return
        parts.loop.add_metrics(metrics, step)
        if state is not None and self.is_leader and not parts.replay.is_replaying:
            parts.replay.stop_recording()
            parts.checkpointer.take_given_state(state)

    def _report_a_whole_step(
        self, metrics: dict[str, Scalar], step: int | None, state: GivenState | None
    ) -> None:
        if not self._manual_steps.admit_report():
            return
        self._manual_steps.move_to_report(metrics, step)
        # Any rank of an elastic group may be the leader by the time that the step is reported.
        may_lead = self.is_leader or (self.communicator.is_elastic and callable(state))
        if state is not None and may_lead:
            self.parts.checkpointer.take_given_state(state)
        self.settle_step(metrics)

    def finish(self, returned: dict[str, Scalar], step: int | None) -> None:
        parts = self.parts
        self.leave_loop()
        parts.exit_state.require_running()
        if parts.loop.phase is Phase.BEFORE_LOOP:
            self._manual_steps.move_to_result(returned, step)
        parts.loop.add_metrics(returned)
        if self.is_leader:
            parts.finish_as_leader(has_returned_metrics=bool(returned))

    def last_report(self, ended_well: bool) -> Report | None:
        return self.parts.loop.last_report(ended_well)

    # The calls that all ranks make together.

    def evaluate(self, scorer: Scorer) -> Any:
        return self.parts.replay.run_collective(partial(scorer.together, self.communicator))

    def broadcast(self, call: str, value: Any) -> Any:
        share = partial(self.communicator.broadcast, call, value)
        if self.parts.loop.phase is Phase.BEFORE_LOOP:
            return share()
        return self.parts.replay.run_collective(share)

    def batches(self, request: BatchRequest) -> Iterator[Batch]:
        parts = self.parts
        return BatchLoop(request, parts.data_position, parts.replay, self.communicator, self).run()

    # The hooks of the loop over batches.

    def before_batches(self) -> None:
        found = self.parts.checkpointer.found
        if found is not None and self.parts.replay.has_position and not found.can_enter_midway():
            self.parts.replay.stop_recording()
        self._run_monitors()  # A `break` may have kept them from running after the last batch.

    def between_batches(self, batches_done: int) -> None:
        reporter = self.parts.reporter
        mid_step = partial(self.mid_step_state, batches_done)
        reporter.leave_if_terminated(mid_step)
        if self.is_leader:
            reporter.check_in(mid_step, partial(self.send_heartbeat, batches_done))

    def before_batch(self) -> None:
        self.parts.monitors.note_batch()

    def after_batch(self, batch: Batch) -> None:
        self.parts.driver.count_samples(len(batch))
        self._run_monitors()

    def _run_monitors(self) -> None:
        parts = self.parts
        if not parts.monitors.is_due:
            return
        version = parts.checkpointer.version
        for metrics in parts.monitors.run(version, self.communicator):
            if self.is_leader:
                parts.driver.report_monitor(version, metrics)
