"""The link between a trial and a framework that has its own loop and its own checkpoints."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakSet

from budwood.integrations._optimizer_dtypes import entries_of_another_dtype, keeping_dtypes
from budwood.protocol.commands import HeartbeatReply
from budwood.protocol.records import Position
from budwood.trial import calls
from budwood.trial.checkpointing.mid_step import MidStepState
from budwood.trial.inherit.optimizer_settings import OptimizerSettings
from budwood.trial.metrics import of_another_tool
from budwood.trial.session import Session
from budwood.trial.state import rng
from budwood.wording import quoted

Save = Callable[[Path], tuple[Path, dict[str, Any]]]
"""Writes the framework's checkpoint in a folder. Returns its path, and the progress beside it."""

_SETTINGS = "settings"
"""The name under which a checkpoint holds the optimizers' settings."""
_PROGRESS = "progress"
"""The name under which a checkpoint holds all that the framework's own checkpoint lacks."""
_OTHER_DTYPES = "optimizer entries of other dtypes"
"""The name under which the progress lists the optimizers' state that torch would round."""
OF_ONE_WORKER = "of one worker"
"""The name under which a group's checkpoint lists the attributes that differed by worker."""
_sessions_with_a_bridge: WeakSet[Any] = WeakSet()


def expect_steps(count: float | None) -> None:
    """Tell the schedulers how many steps the trial will take, if the framework knows that."""
    session = calls.current()
    if session is not None and count is not None and count > 0:
        session.expect_steps(int(count))


def is_in_a_group(session: Session, library: str) -> bool:
    """Whether the trial has several workers, or may get more."""
    place = session.launch.place
    if place is None:
        return False
    from budwood.strategies.allreduce import AllReduceStrategy  # Only a group has imported it.

    if isinstance(session.strategy, AllReduceStrategy):
        return place.size > 1 or not place.fixed
    if session.strategy.world_size > 1:
        raise ValueError(
            f"Budwood's {library} integration shares gradients only by all-reduce, so each worker "
            "would train alone: leave strategy= out"
        )
    return False


def require_one_process(processes: int, library: str, cure: str) -> None:
    """`processes` is the framework's own count, which knows nothing of the trial's workers."""
    if processes > 1:
        raise ValueError(
            f"{library} is set to train in {processes} processes of its own. {cure}, and give "
            f"workers={processes} to Budwood, which then shares each batch among its workers"
        )


class _BetweenBatches(MidStepState):
    """A place in a step that is opened only by its report, so the current step is the last done."""

    def position(self, step: int) -> Position:
        return super().position(step + 1)


class Bridge:
    """Reports a framework's steps, and keeps its checkpoint, a file or a folder, under `name`."""

    def __init__(self, session: Session, name: str) -> None:
        if session in _sessions_with_a_bridge:
            raise RuntimeError(
                "this trial has been trained through Budwood's integration already, and a second "
                "call would resume that. Use the framework's own call for the others"
            )
        _sessions_with_a_bridge.add(session)
        self._parts = session.parts
        self._name = name
        self.is_own_checkpoint = session.launch.own_checkpoint
        start = session.launch.continues_from
        self._batches_in_step = start.position.batch if start else 0
        rng_at_call = rng.capture()
        self._saved = self._take_up_checkpoint()
        if self._saved and name not in self._saved:
            raise ValueError(f"the trial starts from a checkpoint that has no {name!r}")
        self._rng_to_go_on_with = rng.capture()
        if self._saved:
            # The framework's set-up may split the data at random, and must split it as before.
            rng.restore(rng_at_call)
        self.resume_path: str | None = str(self._saved[name]) if self._saved else None
        """The framework's checkpoint to continue from, or None for a fresh start."""
        self.progress: dict[str, Any] = self._saved.pop(_PROGRESS, {})
        """It is empty for a fresh start, and in a checkpoint of Budwood's first release."""
        for attribute in self._saved.get(OF_ONE_WORKER, ()):
            self.report_inexact(
                f"{attribute!r} differed between the workers, and training resumed with the value "
                "of one of them"
            )
        self.steps_are_epochs = session.launch.steps_are_epochs
        self._settings: OptimizerSettings | None = None
        self._optimizers: list[Any] = []
        self._folder = self._parts.restorer.new_scratch_folder()

    def _take_up_checkpoint(self) -> dict[str, Any]:
        return calls.last_checkpoint() or {}

    @property
    def is_leader(self) -> bool:
        """Only the leader reports and saves."""
        return True

    @property
    def steps_done(self) -> int:
        return self._parts.loop.step

    @contextmanager
    def restoring(self, optimizers: list[Any], schedulers: list[Any]) -> Iterator[None]:
        """The framework must restore its optimizers inside this block.

        A donor's checkpoint would otherwise overwrite this trial's own settings, such as its
        learning rate.
        """
        self._optimizers = optimizers
        self._settings = OptimizerSettings({"optimizers": optimizers, "schedulers": schedulers})
        settings_kept: AbstractContextManager[None] = nullcontext()
        if self._saved and not self.is_own_checkpoint:
            settings_kept = self._settings.kept(self._saved[_SETTINGS], config_differs=True)
        with settings_kept, keeping_dtypes(optimizers, self.progress.get(_OTHER_DTYPES, [])):
            yield

    def restore_rng(self) -> None:
        """Call this once the framework is back at the place where the checkpoint was taken."""
        rng.restore(self._rng_to_go_on_with)

    def report_inexact(self, reason: str) -> None:
        self._parts.driver.report_inexact(reason)

    def report_lost_attributes(self, names: list[str]) -> None:
        if names:
            self.report_inexact(
                f"{quoted(names)} could not be saved, and training resumed from a checkpoint. Keep "
                "such state in numbers, tensors, lists or dicts"
            )

    def report(self, metrics: Mapping[str, Any], save: Save, *, may_be_last: bool) -> None:
        """Report one step. `save` is called only if a checkpoint is wanted."""
        self._batches_in_step = 0
        calls.report(of_another_tool(metrics), checkpoint=partial(self._checkpoint, save))
        self._remove_files()

    def save_reported_step(self) -> None:
        """Save the step now if that has not been done, as its state is about to be replaced."""
        if self.is_leader and self._parts.checkpointer.has_unsaved_state:
            self._parts.driver.report_checkpoint(self._parts.policy.save_step())

    def between_batches(self, save: Save) -> None:
        """Save if `checkpoint_every` has passed. Save and leave if the worker or the run ends."""
        parts = self._parts
        self._batches_in_step += 1

        def prepare_to_save() -> MidStepState:
            parts.checkpointer.take_given_state(partial(self._checkpoint, save))
            return _BetweenBatches({}, [], self._batches_in_step, {})

        # The weights are no longer those of the reported step, so that step cannot be saved now.
        parts.checkpointer.drop_given_state()
        parts.reporter.leave_if_terminated(prepare_to_save)
        if self.is_leader:
            parts.reporter.check_in(prepare_to_save, self._send_heartbeat)
        if parts.checkpointer.has_state_function:
            parts.checkpointer.drop_given_state()
            self._remove_files()

    def _send_heartbeat(self) -> HeartbeatReply:
        return self._parts.driver.send_heartbeat(is_elastic=False, is_in_step=True)

    def _checkpoint(self, save: Save) -> dict[str, Any]:
        assert self._settings is not None
        self._remove_files()
        self._folder.mkdir(parents=True)
        path, progress = save(self._folder)
        progress[_OTHER_DTYPES] = list(map(entries_of_another_dtype, self._optimizers))
        return {self._name: path, _SETTINGS: self._settings.notes(), _PROGRESS: progress}

    def _remove_files(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
