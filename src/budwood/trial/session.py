"""One attempt of a trial, seen from inside: what the function's calls mean for its steps."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from budwood.checkpoints.manifest import DamagedCheckpoint, UnreadableCheckpoint
from budwood.errors import TrialEnded
from budwood.protocol.causes import Cause
from budwood.protocol.commands import Launch
from budwood.protocol.records import CheckpointRecord, Report, Scalar
from budwood.strategies.settings import ParameterServer
from budwood.trial.checkpointing.storage import Offer
from budwood.trial.checkpointing.storage_faults import is_storage_fault
from budwood.trial.dealer import Dealer
from budwood.trial.inherit.optimizer_settings import OptimizerSettings
from budwood.trial.job import Job, Link
from budwood.trial.reporter import Reporter
from budwood.trial.scorer import Monitor
from budwood.trial.state.objects import Objects
from budwood.trial.step_replay import MidStepState
from budwood.trial.stopwatch import RESTORING, TRAINING

_NOT_RESUMABLE = (
    "the trial is to start from a checkpoint, but the function never takes it up: "
    "give its state to bw.steps, or call bw.last_checkpoint()"
)
_STATELESS = (
    "this run passes state from trial to trial, but the function has none: give its model to "
    "bw.steps, or use bw.last_checkpoint() and bw.report(checkpoint=...). To skip a configuration, "
    "call bw.stop"
)
_OTHER_STRATEGY = (
    "the trial was saved in mid-step under another strategy: finish that step with the old one "
    "(by max_steps), or give the checkpoint to a new run as start_from"
)
_REPORTS_ABOVE_THE_LOOP = 3
"""More reports than this, with the checkpoint untouched, mean that it will never be used."""


class Session(Reporter):
    dealer: Dealer | None = None

    def __init__(self, job: Job, launch: Launch, link: Link, host: str) -> None:
        super().__init__(job, launch, link, host)
        self.suggested = {suggested.name: suggested for suggested in launch.suggested}
        self.lock = threading.RLock()
        self.pid = os.getpid()
        self.loop = "not yet"
        """Where the function is with its `bw.steps` loop: "not yet", "inside" or "left"."""
        self.unsent: CheckpointRecord | None = None
        self.cause: Cause | None = None
        self.at_return: list[Callable[[], object]] = []
        """What is left to report once the function has come to its end."""
        self.monitors: list[Monitor] = []
        self.has_unmonitored_batch = False
        self._dropped = self._unresumable = 0
        self._step_is_open = False
        self._asked_for_checkpoint = False

    @property
    def resumed_at_the_end(self) -> bool:
        """It went on from its own checkpoint, and has run no step since."""
        start = self._start
        fresh = self.launch.own_checkpoint and start is not None and start.step == self.step
        return fresh and self.resumable and self.loop != "inside"

    @property
    def has_just_started(self) -> bool:
        """It has not yet finished a step since its checkpoint."""
        return self._start is not None and self.has_ended_no_step

    @property
    def has_ended_no_step(self) -> bool:
        return self.step - self._step_is_open == (self._start.step if self._start else 0)

    @property
    def steps_done(self) -> int:
        return self.step - (self._step_is_open and self.loop == "inside")

    def _refuse_as_stateless(self) -> NoReturn:
        self.saver.fault = "stateless", _STATELESS
        raise TrialEnded

    def report(self, metrics: dict[str, Scalar], step: int | None, offer: Offer | None) -> None:
        self.require_running()
        if self.loop != "not yet":
            self._report_in_loop(metrics, step, offer)
            return
        if self._start is not None and not self.resumable:
            # The function has not taken up its checkpoint, so this is code above bw.steps, whose
            # reports were recorded the first time.
            self._dropped += 1
            if self._dropped > _REPORTS_ABOVE_THE_LOOP and not self.launch.own_checkpoint:
                raise ValueError(_NOT_RESUMABLE)
            return
        if self.job.needs_state and not self.resumable:
            self._unresumable += 1
            if self._unresumable > _REPORTS_ABOVE_THE_LOOP:
                self._refuse_as_stateless()
        if step is None:
            step = self.step + bool(metrics)
        elif step < self.step:
            raise ValueError(
                f"bw.report(step={step}) comes after step {self.step}: steps only go up"
            )
        if step > self.step:
            self._begin_step(step)
        self.course.ledger.next_step()
        if offer is not None and self.leads:
            self._saved_step = None
            self.saver.offer(offer, may_change=False)
        self._end_step(metrics)

    def _report_in_loop(
        self, metrics: dict[str, Scalar], step: int | None, offer: Offer | None
    ) -> None:
        if step is not None:
            raise ValueError(
                f"bw.report(step={step}): bw.steps counts this trial's steps; leave step out, "
                "or report it under another name"
            )
        self.metrics.update(metrics)
        if offer is not None and self.leads and not self.course.is_reentering:
            self.course.rule_out_midway()
            self.saver.offer(offer, may_change=True)

    def expect_steps(self, count: int) -> None:
        """For a loop that is someone else's: tell the schedulers how long it will be."""
        if count <= (self.job.max_steps or count):
            self._loop_end = count

    def steps(self, count: int, objects: Objects) -> tuple[Iterator[int], int]:
        """The loop, and how many of its steps are left."""
        self._enter_loop()
        self.resumable = self.resumable or bool(objects)
        if self._start and not (self.resumable or self.launch.own_checkpoint):
            raise ValueError(_NOT_RESUMABLE)
        if self.job.needs_state and not self.resumable:
            self._refuse_as_stateless()
        settings = OptimizerSettings(objects.shared)
        restore = self._way_to_restore(objects, settings)
        notes = restore()
        start: int = notes.get("loop_start", self.step)
        self.saver.track(objects, settings, start)
        self._loop_end = start + count
        left = min(self._loop_end, self.job.max_steps or self._loop_end) - self.step
        if "midway" in notes and left > 0:
            midway = MidStepState.loads(notes["midway"])
            if (midway.progress is not None) == isinstance(self.job.strategy, ParameterServer):
                self._start_midway(midway, restore)
            elif self.launch.own_checkpoint:  # From another's, it just begins that step anew.
                raise ValueError(_OTHER_STRATEGY)
        return self._iterate(start, start + count), max(left, 0)

    def _enter_loop(self) -> None:
        self.require_running()
        if self.loop != "not yet":
            raise RuntimeError(
                "bw.steps was called twice in one trial. Use one loop for all phases of the "
                "training and branch on its step, or range() for the inner one"
            )
        self.loop, self._holds_until = "inside", 0

    def _start_midway(self, midway: MidStepState, restore: Callable[[], object]) -> None:
        def arrive() -> None:
            restore()
            self.metrics = midway.metrics if self.leads or self.team.elastic else {}

        self.course.aim_at(midway, arrive)

    def _way_to_restore(
        self, objects: Objects, settings: OptimizerSettings
    ) -> Callable[[], dict[str, Any]]:
        """A function that restores the objects, and gives the notes that came with them."""

        def restore() -> dict[str, Any]:
            with self._restoring():
                self.restorer.into(objects, settings)
            return self._take_ledger(self.restorer.notes)

        return restore

    def _take_ledger(self, notes: dict[str, Any]) -> dict[str, Any]:
        if "ledger" in notes:
            self.course.ledger.restore(notes["ledger"])
        return notes

    @property
    def _objects_suffice(self) -> bool:
        """All of the trial's state is in the objects that it gave to `bw.steps`."""
        return bool(self.saver.objects) and not self._asked_for_checkpoint

    def above_the_loop(self, call: Callable[[], Any]) -> Any:
        """A collective call before `bw.steps`."""
        return call()

    def begin_training(self) -> None:
        """`backward` has been called."""

    def run_monitors(self) -> None:
        """After a batch; or if a `break` has ended that, at the next call."""
        is_due, self.has_unmonitored_batch = self.has_unmonitored_batch, False
        for monitor in self.monitors if is_due else ():
            self.evaluated(self.version, monitor.after_batch(self.version, self.team))

    def excuses(self, error: BaseException, reason: str, text: str) -> str | None:
        """The reason to give, if the trial outlives this error of the function."""
        return None

    @contextmanager
    def _restoring(self) -> Iterator[None]:
        """The top of the function counts as restoring too, when it is run to take up state."""
        try:
            yield
        except DamagedCheckpoint as error:
            of_this_run = self.launch.own_checkpoint or self.launch.heritage is not None
            if not of_this_run or self.saver.newest is not self._start:
                raise
            self.saver.fault = "damaged checkpoint", str(error)
            raise TrialEnded from None
        except UnreadableCheckpoint as error:
            self.saver.fault = "unreadable checkpoint", str(error)
            raise TrialEnded from None
        except OSError as error:
            if not is_storage_fault(error, self.job.layout):
                raise
            self.saver.fault = "unreadable checkpoint", f"cannot read its checkpoint: {error}"
            raise TrialEnded from None
        self.watch.lap(RESTORING if self.has_just_started else TRAINING)

    def _iterate(self, start: int, end: int) -> Iterator[int]:
        if self.job.max_steps is not None and self.job.max_steps < end:
            end, self.cause = self.job.max_steps, Cause.REACHED_MAX_STEPS
        self.watch.lap(TRAINING)
        while self.step < end:
            self._begin_step(self.step + 1)
            self._step_is_open = True
            self.course.begin_step(has_state=self._objects_suffice)
            try:
                yield self.step - 1 - start
            except GeneratorExit:
                self.leave_loop()
                raise
            with self.lock:
                self.require_running()
                self.course.end_step()
                self.run_monitors()
                metrics, self.metrics, self._step_is_open = self.metrics, {}, False
                self._end_step(metrics)
        self.loop = "left"
        self.saver.next_step()

    def leave_loop(self) -> None:
        """A `break`, a `return` or an exception has left the loop: which, is not yet known.

        The state is written now, before later code changes it, and is sent only if the function
        then ends well.
        """
        if self.loop != "inside" or os.getpid() != self.pid:
            return
        self.loop, self.cause = "left", None
        if self._step_is_open and self._has_unsaved_state and not self.told_to_end:
            try:
                self.unsent = self._save()
            except BaseException as error:  # Python would drop it, as we are in a finaliser.
                self.deferred = error

    def finish(self, returned: dict[str, Scalar], step: int | None) -> None:
        """The function has come to its end, with these metrics as its value."""
        self.leave_loop()
        self.require_running()
        if self.loop == "not yet":
            if self._start is not None and not self.resumable:
                raise ValueError(_NOT_RESUMABLE)
            # A returned score stays with the step that has a checkpoint for it.
            newest = self.saver.newest
            with_state = self.saver.can_save or (newest is not None and newest.step == self.step)
            if step is not None and step > self.step:
                self._begin_step(step)
            elif returned and step is None and not with_state:
                self._begin_step(self.step + 1)
        self.metrics.update(returned)
        if not self.leads:
            return
        self.saver.wait()
        fresh = bool(returned) if self.loop == "not yet" else self.unsent is None
        if self.saver.must_save or (fresh and self.saver.has_function):
            self.unsent = self._save()
        elif self.loop == "not yet" and self._has_unsaved_state:
            self._save_last_offer()
        self.restorer.finish()
        if (self.job.needs_state and not self.resumable) or (
            (self.job.needs_state or self.launch.offers) and self.saver.newest is None
        ):
            self._refuse_as_stateless()

    def _save_last_offer(self) -> None:
        """The last step is worth having, unless the trial never came near the best."""
        is_wanted = self.launch.offers or self.job.needs_state
        if self.saver.newest is None and self.job.goal.objectives and not is_wanted:
            return
        try:
            self.unsent = self._save()
        except Exception as error:  # What the function needs may be closed or deleted by now.
            print(f"budwood: the last step was not saved: {error!r}", file=sys.stderr)

    def last_report(self, ended_well: bool) -> Report | None:
        """Whatever has been reported and not yet sent."""
        if self.metrics or (self._step_is_open and ended_well):
            return self._make_report(self.metrics)
        return None

    def last_checkpoint(self) -> dict[str, Any] | None:
        self.require_running()
        at_start = (
            not self._asked_for_checkpoint and self.loop == "not yet" and not self._saved_step
        )
        self._asked_for_checkpoint = self.resumable = True
        with self._restoring():
            self.saver.wait()
            values = self.restorer.by_hand(self.saver.newest, at_start)
        self._take_ledger(self.restorer.notes if at_start else {})
        return values

    def inherited_weights(self) -> dict[str, Any] | None:
        with self._restoring():
            return self.restorer.weights()

    def close(self) -> None:
        self.loop = "left"  # A loop that is still open must not save when it is collected.
        self.saver.close()
        self.restorer.close()
        self.watch.lap(TRAINING)
