"""The duties of the process that speaks for a trial: reporting steps, and obeying the replies."""

from __future__ import annotations

from collections.abc import Callable

from budwood.protocol.commands import HeartbeatReply, StepReply
from budwood.protocol.events import StepReported
from budwood.protocol.records import Scalar
from budwood.trial.checkpointing.checkpointer import Checkpointer
from budwood.trial.checkpointing.mid_step import MidStepState
from budwood.trial.checkpointing.policy import SavePolicy
from budwood.trial.checkpointing.storage import CheckpointStorage
from budwood.trial.driver_client import DriverClient
from budwood.trial.exit_state import ExitState
from budwood.trial.found.notes import CannotSaveMidStep
from budwood.trial.step_loop import StepLoop
from budwood.trial.stopwatch import Stopwatch


class StepReporter:
    """Sends each step to the driver together with its checkpoint, and saves between batches."""

    def __init__(
        self,
        *,
        driver: DriverClient,
        loop: StepLoop,
        checkpointer: Checkpointer,
        policy: SavePolicy,
        storage: CheckpointStorage,
        stopwatch: Stopwatch,
        exit_state: ExitState,
    ) -> None:
        self._driver = driver
        self._loop = loop
        self._checkpointer = checkpointer
        self._policy = policy
        self._storage = storage
        self._stopwatch = stopwatch
        self._exit_state = exit_state
        self._watcher: Callable[[], None] | None = None

    def watch_steps(self, watcher: Callable[[], None]) -> None:
        """Have `watcher` called at the end of each step, before the step is saved or reported."""
        self._watcher = watcher

    def submit(self, metrics: dict[str, Scalar]) -> StepReply | None:
        """Report the step, and save it if that is wanted. None means that no reply is due."""
        if self._watcher is not None:
            self._watcher()
        checkpointer = self._checkpointer
        report = self._loop.make_report(metrics)
        checkpoint = self._policy.save_with_report(report)
        has_state = checkpointer.has_state
        # Unpacking the header inside the call would double the time that the call takes.
        trial, attempt, process_number, sequence = self._driver.next_header()
        event = StepReported(
            trial,
            attempt,
            process_number,
            sequence,
            report=report,
            checkpoint=checkpoint,
            can_save=has_state or checkpointer.is_step_saved,
            resumable=checkpointer.is_resumable,
            max_steps=self._loop.expected_end,
            spent=self._stopwatch.read(),
            is_left_unsaved=has_state and self._policy.is_step_left_unsaved,
            outlasts_max_steps=self._loop.outlasts_max_steps,
        )
        reply = self._driver.report_step(event, self._policy.bears_on_score(metrics))
        if reply is None:
            return None
        self._storage.start_pending_write(self._driver.report_checkpoint_from_thread)
        if reply.save and checkpointer.has_unsaved_state:
            checkpoint = self._policy.save_step()
            if reply.needs_whole_state and checkpoint.unsaved:
                reply = self._driver.ask_again(checkpoint)
            else:
                self._driver.report_checkpoint(checkpoint)
        if not reply.go_on:
            self._storage.wait()
        return reply

    def obey(self, reply: StepReply | None) -> None:
        """Go on or end, as the reply says. Every rank of an elastic group does this."""
        if reply is None:
            return
        self._policy.set_thresholds(reply.save_threshold, reply.offer_from)
        if not reply.go_on:
            self._exit_state.obey()
        if self._exit_state.got_sigterm and self._checkpointer.is_step_saved:
            self._exit_state.leave_after_sigterm()

    def leave_if_terminated(self, mid_step: Callable[[], MidStepState]) -> None:
        """Between two batches: save and end the attempt, if the worker has had SIGTERM."""
        if self._exit_state.got_sigterm:
            self.save_mid_step(mid_step(), may_defer=False)
            self._exit_state.leave_after_sigterm()

    def check_in(
        self, mid_step: Callable[[], MidStepState], send_heartbeat: Callable[[], HeartbeatReply]
    ) -> None:
        """Between two batches: send a heartbeat and save, whichever of the two is due."""
        now = self._stopwatch.now()
        if self._driver.is_heartbeat_due(now) and send_heartbeat().halt:
            self.save_mid_step(mid_step(), may_defer=False)
            self._exit_state.obey()
        if self._policy.is_due_between_batches(now):
            self.save_mid_step(mid_step(), may_defer=True)

    def save_mid_step(self, mid_step: MidStepState, *, may_defer: bool) -> None:
        if self._loop.has_done_max_steps:
            return  # A loop of unknown length may begin one more step, which must leave no trace.
        try:
            checkpoint = self._checkpointer.save(mid_step=mid_step, may_defer=may_defer)
        except CannotSaveMidStep:
            return
        if checkpoint.committed:
            self._driver.report_checkpoint(checkpoint)
        self._storage.start_pending_write(self._driver.report_checkpoint_from_thread)
