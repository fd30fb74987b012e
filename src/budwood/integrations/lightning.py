"""Tuning PyTorch Lightning, where each validation and each end of an epoch is a step."""

from __future__ import annotations

import inspect
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from budwood.errors import needs
from budwood.integrations._bridge import Bridge, expect_steps, is_in_a_group, require_one_process
from budwood.integrations._lightning_callbacks import (
    is_averaging_weights,
    run_finders,
    what_callbacks_lose,
)
from budwood.integrations._lightning_metrics import LoggedMetrics
from budwood.integrations._lightning_steps import steps_ahead, validates_inside_epochs
from budwood.integrations._overrides import Overrides
from budwood.trial import calls

with needs("lightning", "budwood.integrations.lightning"):
    if "pytorch_lightning" not in sys.modules:
        import lightning  # noqa: F401

    from budwood.integrations._attributes import ModelState
    from budwood.integrations._lightning_data import LightningData

if TYPE_CHECKING:
    from budwood.integrations._groups.lightning import LightningGroup

__all__ = ["fit"]

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_RESTART_FLAGS = ("_restarting", "_loaded_from_state_dict", "_resuming_from_checkpoint")
_LOST_A_PLATEAU_STEP = (
    "ReduceLROnPlateau lost one step, as an earlier version of Budwood saved the trial before it"
)
_OTHER_EPOCH_LENGTH = (
    "the training loader has another length than at the checkpoint, so its epoch began anew"
)


class _Fit:
    """One call of `trainer.fit` inside a trial.

    Lightning's callbacks run before a batch or an epoch is wholly over, and its restarts then skip
    what was left. So this class wraps the methods of the loops. It saves only between two batches
    or two epochs, and has the loops go on from there as if they had never stopped.
    """

    def __init__(
        self, trainer: Any, package: Any, bridge: Bridge, group: LightningGroup | None = None
    ) -> None:
        self._trainer = trainer
        self._package = package
        self._bridge = bridge
        self._group = group
        self._fit_loop = trainer.fit_loop
        self._epoch_loop = trainer.fit_loop.epoch_loop
        self._saved = bridge.progress
        self._data = LightningData(trainer, self._saved.get("data"))
        self._metrics = LoggedMetrics(trainer)
        self._model_state: ModelState | None = None
        self._is_entering_midway = False
        self._has_validated = False

    def run(self, model: Any, *data: Any, **options: Any) -> None:
        trainer = self._trainer
        with Overrides() as overrides:
            # Lightning's handler of SIGTERM would end the trial before the trial has saved.
            overrides.set(trainer._signal_connector, "register_signal_handlers", lambda: None)
            run_finders(trainer, self._package, partial(trainer.fit, model, *data, **options))
            self._install(overrides)
            if self._bridge.resume_path is not None:
                options["ckpt_path"] = self._bridge.resume_path
                # The hyperparameters may be any objects, and the file is the run's own.
                if "weights_only" in inspect.signature(trainer.fit).parameters:
                    options["weights_only"] = False
                else:
                    overrides.wrap(trainer.strategy, "load_checkpoint", _load_any_objects)
                overrides.set(trainer, "num_sanity_val_steps", 0)
            trainer.fit(model, *data, **options)
        if self._model_state is None and self._bridge.resume_path is not None:
            self._note_model_state()  # No epoch was left, so Lightning has not begun to train.
            self._go_on_from_checkpoint()

    def _install(self, overrides: Overrides) -> None:
        trainer = self._trainer
        overrides.wrap(trainer._checkpoint_connector, "restore_model", self._restore_model)
        overrides.wrap(trainer._checkpoint_connector, "restore_callbacks", self._restore_callbacks)
        overrides.wrap(trainer._checkpoint_connector, "restore_training_state", self._restore_loops)
        overrides.wrap(self._fit_loop, "on_run_start", self._begin_training)
        overrides.wrap(self._fit_loop, "on_advance_start", self._skip_if_entering_midway)
        overrides.wrap(self._epoch_loop, "reset", self._skip_if_entering_midway)
        overrides.wrap(self._epoch_loop, "on_run_start", self._begin_batches)
        overrides.wrap(self._epoch_loop.val_loop, "run", self._validate)
        overrides.wrap(self._epoch_loop, "on_advance_end", self._end_batch)
        overrides.wrap(self._fit_loop, "on_advance_end", self._end_epoch)
        self._data.install(overrides)
        if self._group is not None:
            self._group.install(overrides)

    # Starting and resuming.

    def _restore_model(self, restore: Callable[[], None]) -> None:
        """Lightning converts the model only later, so it would round the weights to float32."""
        if self._trainer.precision == "64-true":
            self._trainer.precision_plugin.convert_module(self._trainer.lightning_module)
        restore()

    def _restore_callbacks(self, restore: Callable[[], None]) -> None:
        """In the new folder of each attempt's logger, ModelCheckpoint would forget its best."""
        if self._bridge.is_own_checkpoint:
            states = self._trainer._checkpoint_connector._loaded_checkpoint.get("callbacks", {})
            for callback in self._trainer.checkpoint_callbacks:
                folder = states.get(callback.state_key, {}).get("dirpath")
                if folder is not None and os.path.isdir(folder):
                    callback.dirpath = folder
        restore()

    def _restore_loops(self, restore: Callable[[], None]) -> None:
        trainer = self._trainer
        configs = trainer.lr_scheduler_configs
        with self._bridge.restoring(trainer.optimizers, [config.scheduler for config in configs]):
            restore()
        if self._bridge.resume_path is None:
            return
        for loop in (self._fit_loop, self._epoch_loop, self._epoch_loop.val_loop):
            vars(loop).update(dict.fromkeys(_RESTART_FLAGS, False))
        epochs = self._fit_loop.epoch_progress
        if epochs.current.completed < epochs.current.processed:
            epochs.increment_completed()  # The first release saved just before the epoch's end.
            if any(config.reduce_on_plateau and config.interval == "epoch" for config in configs):
                self._bridge.report_inexact(_LOST_A_PLATEAU_STEP)

    def _begin_training(self, begin: Callable[[], None]) -> None:
        begin()
        self._note_model_state()
        if self._saved and self._saved["data"]["place"] is not None:
            self._choose_how_to_finish_the_epoch()
        if self._bridge.resume_path is not None and not self._is_entering_midway:
            self._go_on_from_checkpoint()
        self._expect_steps()
        if self._group is not None:
            assert self._model_state is not None
            self._group.begin_training(self._model_state, self._save)

    def _note_model_state(self) -> None:
        """Lightning's own callbacks are left out, as they give their state to its checkpoint."""
        kinds = self._package.callbacks
        callbacks = [
            callback
            for callback in self._trainer.callbacks
            if not isinstance(callback, kinds.ProgressBar | kinds.Checkpoint)
            and not type(callback).__module__.startswith(_PACKAGES)
        ]
        lightnings_own = [*vars(self._package.LightningModule()), "_hparams"]
        self._model_state = ModelState(self._trainer.lightning_module, callbacks, lightnings_own)

    def _choose_how_to_finish_the_epoch(self) -> None:
        if self._saved["data"]["batches"] == self._trainer.num_training_batches:
            self._is_entering_midway = True
            return
        # A copy with another batch size has no place that matches its donor's.
        epochs = self._fit_loop.epoch_progress
        epochs.current.reset_on_restart()
        epochs.total.reset_on_restart()
        if self._bridge.is_own_checkpoint:
            self._bridge.report_inexact(_OTHER_EPOCH_LENGTH)

    def _go_on_from_checkpoint(self) -> None:
        saved = self._saved
        if saved:
            assert self._model_state is not None
            self._model_state.restore(saved["model"])
            self._bridge.report_lost_attributes(saved["model"]["unsaved"])
            is_inside_epoch = saved["data"]["place"] is not None
            lost = what_callbacks_lose(
                self._trainer, self._package, is_inside_epoch=is_inside_epoch
            )
            for reason in self._data.restore() + lost:
                self._bridge.report_inexact(reason)
            self._metrics.restore_latest(saved["metrics"])
            self._trainer.should_stop = saved["should_stop"]
        self._bridge.restore_rng()

    def _expect_steps(self) -> None:
        trainer = self._trainer
        if self._bridge.steps_are_epochs or not validates_inside_epochs(trainer):
            expect_steps(trainer.max_epochs)
        else:
            batches_done = self._epoch_loop.batch_idx + 1 if self._is_entering_midway else 0
            steps = steps_ahead(trainer, batches_done)
            if steps is not None:
                expect_steps(self._bridge.steps_done + steps)

    def _skip_if_entering_midway(self, begin_epoch: Callable[[], None]) -> None:
        if not self._is_entering_midway:
            begin_epoch()

    def _begin_batches(self, begin: Callable[[Any], None], fetcher: Any) -> None:
        if not self._is_entering_midway:
            self._data.begin_epoch(begin, fetcher)
            return
        self._is_entering_midway = False
        trainer = self._trainer
        if trainer.progress_bar_callback is not None:
            trainer.progress_bar_callback.on_train_epoch_start(trainer, trainer.lightning_module)
        if self._saved["accumulated_batches"] is not None:
            trainer.accumulate_grad_batches = self._saved["accumulated_batches"]
        self._data.reenter_epoch(fetcher)
        self._go_on_from_checkpoint()
        self._metrics.restore_totals(self._saved["metrics"])

    # Reporting and saving.

    def _validate(self, validate: Callable[[], Any]) -> Any:
        self._has_validated = True
        return validate()

    def _end_batch(self, end: Callable[[Any], None], fetcher: Any) -> None:
        self._has_validated = False
        end(fetcher)
        if self._epoch_loop.done:
            return  # The epoch's end comes next, and a validation here belongs to that step.
        if self._has_validated and not self._bridge.steps_are_epochs:
            self._report(self._trainer.current_epoch)
        elif self._data.can_be_replayed and not is_averaging_weights(self._trainer, self._package):
            self._bridge.between_batches(self._save)

    def _end_epoch(self, end: Callable[[], None]) -> None:
        epoch = self._trainer.current_epoch
        end()
        self._data.end_epoch()
        self._report(epoch)

    def _report(self, epoch: int) -> None:
        trainer = self._trainer
        may_be_last = (
            trainer.should_stop
            or 0 <= trainer.max_steps <= trainer.global_step
            or 0 <= trainer.max_epochs <= trainer.current_epoch
        )
        metrics = {"epoch": epoch} | self._metrics.take_new()
        self._bridge.report(metrics, self._save, may_be_last=may_be_last)

    def _save(self, folder: Path) -> tuple[Path, dict[str, Any]]:
        assert self._model_state is not None
        trainer = self._trainer
        file = folder / "saving.ckpt"
        trainer.save_checkpoint(file, weights_only=False)
        is_manual = not trainer.lightning_module.automatic_optimization
        needs_gradients = is_manual or self._fit_loop._should_accumulate()
        # Otherwise the number is a hyperparameter, and a copy of the trial keeps its own.
        scheduler_class = self._package.callbacks.GradientAccumulationScheduler
        is_scheduled = any(isinstance(each, scheduler_class) for each in trainer.callbacks)
        return file, {
            "model": self._model_state.capture(with_gradients=needs_gradients),
            "data": self._data.capture(),
            "metrics": self._metrics.capture(),
            "should_stop": trainer.should_stop,
            "accumulated_batches": trainer.accumulate_grad_batches if is_scheduled else None,
        }


def _load_any_objects(load: Callable[[Any], Any], path: Any) -> Any:
    """Lightning before 2.6 has no argument that allows more than weights in a checkpoint."""
    from unittest.mock import patch  # Only these versions need it, and it is slow to import.

    with patch.dict(os.environ, TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="1"):
        return load(path)


def _package_of(trainer: Any) -> Any:
    """Lightning comes as two packages, whose classes do not mix."""
    for name in _PACKAGES:
        package = sys.modules.get(name)
        if package is not None and isinstance(trainer, package.Trainer):
            return package
    raise TypeError(f"fit takes a Lightning Trainer, not {type(trainer).__name__}")


def fit(trainer: Any, model: Any, *data: Any, **options: Any) -> None:
    """Call `trainer.fit`, and also report what is logged, save checkpoints and resume from them.

    The best trial's checkpoint file is `run.best.checkpoint.load()["lightning"]`. Outside a run,
    this only calls `trainer.fit`.

    Args:
        trainer: A Lightning `Trainer` that is set up for one device.
        model: The `LightningModule` to train.
        data, options: Any further arguments of `trainer.fit`, such as the loaders.
    """
    session = calls.current()
    if session is None:
        trainer.fit(model, *data, **options)
        return
    package = _package_of(trainer)
    require_one_process(trainer.world_size, "Lightning", "Give its Trainer devices=1")
    if not is_in_a_group(session, "Lightning"):
        _Fit(trainer, package, Bridge(session, "lightning")).run(model, *data, **options)
        return
    from budwood.integrations._groups.bridge import GroupBridge
    from budwood.integrations._groups.lightning import LightningGroup

    bridge = GroupBridge(session, "lightning")
    group = LightningGroup(trainer, model, bridge)
    _Fit(trainer, package, bridge, group).run(model, *data, **options)
