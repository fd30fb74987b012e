"""Deciding which steps are saved. The worker decides that before it reports the step."""

from __future__ import annotations

import math
import sys
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec.structs import replace

from budwood.protocol.commands import Launch
from budwood.protocol.records import CheckpointRecord, Report, Scalar
from budwood.trial.checkpointing.checkpointer import Checkpointer, LastingState
from budwood.trial.checkpointing.storage import Allowance, CheckpointStorage, SaveTooCostly
from budwood.trial.driver_client import DriverClient
from budwood.trial.exit_state import ExitState
from budwood.trial.job import Job
from budwood.trial.step_loop import Phase, StepLoop
from budwood.trial.stopwatch import Activity, Stopwatch

if TYPE_CHECKING:
    from budwood.trial.scored_weights import ScoredWeights

_SAVING_SHARE = 0.05
"""Saves that a trial could do without may hold it up for this share of its training time."""
_FREE_SECONDS = 0.25
"""Such saves may take this much on top, so that a short trial is not denied a cheap one."""


class _LastSave(NamedTuple):
    """What the other parts remember of the latest save, and so must get back if one is undone."""

    checkpoint: CheckpointRecord | None
    step: int | None
    time: float


class _PutOffSave(NamedTuple):
    """A step that may be the best. It is saved with the next save, unless it is beaten by then."""

    report: Report
    loss: float
    state: LastingState


class SavePolicy:
    """Saves a step that must be saved, and a step that may be the best if that is cheap."""

    def __init__(
        self,
        *,
        job: Job,
        launch: Launch,
        driver: DriverClient,
        loop: StepLoop,
        checkpointer: Checkpointer,
        storage: CheckpointStorage,
        stopwatch: Stopwatch,
        exit_state: ExitState,
    ) -> None:
        self._job = job
        self._launch = launch
        self._driver = driver
        self._loop = loop
        self._checkpointer = checkpointer
        self._storage = storage
        self._stopwatch = stopwatch
        self._exit_state = exit_state
        self.save_threshold = launch.save_threshold
        """A step whose loss is below this may be among the run's best."""
        self.offer_from = launch.offer_from
        """The first scored step from this one on is saved, for other trials to start from."""
        self.final_checkpoint: CheckpointRecord | None = None
        """The checkpoint that goes with the end of the attempt, if the function ends well."""
        self._goal_metrics = job.goal.metrics
        self._newest_metrics: dict[str, Scalar] = {}
        # A step may have several reports, and an earlier one may have had no state to save.
        self._wants_save = False
        self._needs_save = False
        self._before_leaving_loop: _LastSave | None = None
        self._scored_weights: ScoredWeights | None = None
        self._best_loss = math.inf
        """The lowest loss that an earlier step of this attempt has ended with."""
        self._put_off: _PutOffSave | None = None

    @property
    def is_step_left_unsaved(self) -> bool:
        return self._wants_save and self._checkpointer.has_unsaved_state

    def set_thresholds(self, save_threshold: float, offer_from: float) -> None:
        self.save_threshold = save_threshold
        self.offer_from = offer_from

    def forget_step(self) -> None:
        self._wants_save = False
        self._needs_save = False

    def note_report(self, metrics: dict[str, Scalar]) -> None:
        """Remember the weights, if the report may give the trial its score."""
        goal = self._job.goal
        if not (self._checkpointer.objects and self._has_an_objective(metrics)):
            return
        self._scored_weights = None
        is_by_best_step = goal.is_plain and goal.score == "best"
        if is_by_best_step and goal.loss(goal.scores(metrics)) > self._best_loss:
            return
        from budwood.trial.scored_weights import ScoredWeights

        self._scored_weights = ScoredWeights(self._named_objects(), self._loop.step)

    def note_returned(self, metrics: dict[str, Scalar]) -> None:
        """A returned score is that of the state as it is now, whatever the step has reported."""
        if self._scored_weights is not None and self._has_an_objective(metrics):
            self._scored_weights = None

    def bears_on_score(self, metrics: dict[str, Scalar]) -> bool:
        return not metrics.keys().isdisjoint(self._goal_metrics)

    def _has_an_objective(self, metrics: dict[str, Scalar]) -> bool:
        return any(objective.metric in metrics for objective in self._job.goal.objectives)

    def _named_objects(self) -> dict[str, Any]:
        """The objects of `bw.steps`, or those that the loop has bound to their variables since."""
        objects = self._checkpointer.objects
        found = self._checkpointer.found
        assert objects is not None
        if found is None or not found.has_frames:
            return objects.tracked_values()
        return objects.tracked_values() | found.baseline.rebound_named()

    def is_due_between_batches(self, now: float) -> bool:
        return now >= self._checkpointer.last_save_time + self._job.checkpoint_every

    def save_with_report(self, report: Report) -> CheckpointRecord | None:
        """The checkpoint that goes with the step's report, if the step gets one."""
        loop = self._loop
        checkpointer = self._checkpointer
        loss = self._loss_of(report.metrics)
        if loss < self._best_loss:
            self._best_loss = loss
        if self._put_off is not None:
            is_by_best_step = self._job.goal.score == "best"
            if loss < (self._put_off.loss if is_by_best_step else math.inf):
                self._put_off = None
        is_for_donation = loop.step >= self.offer_from and loss < math.inf
        is_urgent = is_for_donation or loop.is_at_last_step or self._exit_state.got_sigterm
        if is_urgent or self._is_due_by_the_clock():
            self._needs_save = True
        is_before_last = self._job.saves_step_before_last and loop.step + 1 == loop.expected_end
        if self._needs_save or is_before_last or loss < self.save_threshold:
            self._wants_save = True
        if self._job.goal.is_plain and self._job.goal.score == "best":
            # The step may get no reply, which would have brought the lower threshold.
            self.save_threshold = min(self.save_threshold, loss)

        if checkpointer.has_given_values:
            return self.save_step()
        if not self.is_step_left_unsaved:
            return None
        if self._needs_save:
            return self.save_step(may_defer=not is_urgent)
        state = checkpointer.lasting_state
        if state is not None and self._job.goal.is_plain and self._can_be_retrained():
            self._put_off = self._put_off or _PutOffSave(report, loss, state)
            return None
        return self._save_if_cheap(report.step_seconds)

    def _make_put_off_save(self) -> None:
        """If the step cannot be saved after all, it is retrained should it win."""
        put_off = self._put_off
        self._put_off = None
        if put_off is None or put_off.report.step == self._loop.step:
            return
        if put_off.state.is_available() and not self._checkpointer.has_given_values:
            checkpoint = self._checkpointer.save_earlier_step(put_off.report, put_off.state)
            self._driver.report_checkpoint(checkpoint)

    def save_step(
        self,
        *,
        may_defer: bool = False,
        allowance: Allowance | None = None,
        is_leaving_loop: bool = False,
    ) -> CheckpointRecord:
        self._make_put_off_save()
        checkpoint = self._checkpointer.save(
            may_defer=may_defer, allowance=allowance, is_leaving_loop=is_leaving_loop
        )
        self.forget_step()
        scored = self._scored_weights
        if scored is None or scored.step != self._loop.step:
            return checkpoint
        return replace(checkpoint, caveat=scored.caveat(self._named_objects()))

    def save_on_leaving_loop(self) -> None:
        """Save the open step now, before the code after the loop changes its state."""
        if not (self._loop.is_step_open and self._checkpointer.has_unsaved_state):
            return
        if self._exit_state.was_told_to_end:
            return
        try:
            self._before_leaving_loop = self._last_save()
            self.final_checkpoint = self.save_step(is_leaving_loop=True)
        except BaseException as error:  # Python would drop it, as this runs in a finaliser.
            self._exit_state.note_error(error)

    def save_provisionally(self) -> None:
        """Like `save_on_leaving_loop`, for a loop whose steps the function may yet take up."""
        # A save uses up the values that came with a report, and so could not be taken back.
        if not self._checkpointer.has_given_values:
            self.save_on_leaving_loop()

    def take_back_provisional_save(self) -> None:
        """The step goes on to its usual end, and is saved there if it is wanted."""
        earlier = self._before_leaving_loop
        if self.final_checkpoint is None or earlier is None:
            return
        self._storage.remove(self.final_checkpoint)
        self.final_checkpoint = None
        self._storage.newest = earlier.checkpoint
        self._checkpointer.saved_step = earlier.step
        self._checkpointer.last_step_end_save_time = earlier.time

    def _last_save(self) -> _LastSave:
        checkpointer = self._checkpointer
        self._storage.wait()
        return _LastSave(
            self._storage.newest, checkpointer.saved_step, checkpointer.last_step_end_save_time
        )

    def save_on_return(self, has_returned_metrics: bool) -> None:
        """Save any state that came with the function's last reports."""
        checkpointer = self._checkpointer
        has_no_loop = self._loop.phase is Phase.BEFORE_LOOP
        self._storage.wait()
        may_have_changed = has_returned_metrics if has_no_loop else self.final_checkpoint is None
        if checkpointer.has_given_values or (may_have_changed and checkpointer.has_state_function):
            self.final_checkpoint = self.save_step()
        elif has_no_loop and checkpointer.has_unsaved_state:
            self._save_last_report()
        self._make_put_off_save()

    @property
    def is_state_wanted_by_others(self) -> bool:
        return self._launch.offers or self._job.needs_state

    def _save_last_report(self) -> None:
        """The last step is worth having, unless the trial never came near the best."""
        was_never_good = self._storage.newest is None and bool(self._job.goal.objectives)
        if was_never_good and self._put_off is None and not self.is_state_wanted_by_others:
            return
        try:
            self.final_checkpoint = self.save_step()
        except Exception as error:  # What the function needs may be closed or deleted by now.
            print(f"budwood: the last step was not saved: {error!r}", file=sys.stderr)

    def _is_due_by_the_clock(self) -> bool:
        unsaved_seconds = self._stopwatch.last_lap - self._checkpointer.last_step_end_save_time
        return self._checkpointer.is_resumable and unsaved_seconds >= self._job.checkpoint_every

    def _loss_of(self, metrics: dict[str, Scalar]) -> float:
        """The loss that the driver will compute from these metrics, or a lower one."""
        goal = self._job.goal
        if goal.is_plain or not self.bears_on_score(metrics):
            return goal.loss(goal.scores(metrics))
        self._newest_metrics.update(metrics)
        scores = goal.scores(metrics, self._newest_metrics)
        if scores is None and self._launch.continues_from is not None:
            return -math.inf  # The driver may have the missing values from an earlier attempt.
        return goal.loss(scores)

    def _save_if_cheap(self, step_seconds: float) -> CheckpointRecord | None:
        """Save a step that may turn out the best, unless training would wait too long for that."""
        if not self._can_be_retrained():
            return self.save_step(may_defer=True)
        allowance = self._allowance(step_seconds)
        if not self._storage.fits_in(allowance):
            return None
        try:
            return self.save_step(may_defer=True, allowance=allowance)
        except SaveTooCostly:
            self._stopwatch.lap(Activity.SAVING)
            return None

    def _can_be_retrained(self) -> bool:
        """Whether the state of this step could be had later, by training up to it again."""
        checkpointer = self._checkpointer
        if not (self._job.strategy.is_repeatable and checkpointer.is_resumable):
            return False
        if self._launch.offers:
            return False
        if checkpointer.objects and checkpointer.objects.paths:
            return False  # Restoring an earlier step would overwrite the user's final files.
        # A parent's checkpoint is let go, so a child needs one of its own to train from.
        return not self._launch.inherited or checkpointer.saved_step is not None

    def _allowance(self, step_seconds: float) -> Allowance:
        stopwatch = self._stopwatch
        seconds = _SAVING_SHARE * stopwatch.training + _FREE_SECONDS - stopwatch.saving
        steps_left = self._loop.last_step - self._loop.step
        if steps_left == math.inf:
            return Allowance(seconds)
        return Allowance(seconds, training_left=steps_left * step_seconds)
