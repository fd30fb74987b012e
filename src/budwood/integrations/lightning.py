"""Tuning PyTorch Lightning, where each epoch is a step."""

from __future__ import annotations

import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from budwood.errors import needs
from budwood.integrations._bridge import Bridge, expect_steps, require_one_process
from budwood.trial import calls

with needs("lightning", "budwood.integrations.lightning"):
    if "pytorch_lightning" not in sys.modules:
        import lightning  # noqa: F401

__all__ = ["fit"]


class _Hooks:
    """The methods of a Lightning callback that reports each epoch. See `_make_callback`."""

    def __init__(self) -> None:
        self.bridge = Bridge("lightning")
        self.checkpoint_file = calls.context().dir / "saving.ckpt"
        self._restoring = ExitStack()
        self._previous_metrics: dict[str, Any] = {}

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        # Lightning restores the optimizers between this hook and `on_train_start`.
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        self._restoring.enter_context(self.bridge.restoring(trainer.optimizers, schedulers))
        expect_steps(trainer.max_epochs)

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._restoring.close()

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        def save() -> Path:
            trainer.save_checkpoint(self.checkpoint_file)
            return self.checkpoint_file

        # After an epoch with no validation, Lightning still holds the very objects that the last
        # validation logged. Those are not this epoch's results.
        logged = dict(trainer.callback_metrics)
        new_metrics = {
            name: value
            for name, value in logged.items()
            if value is not self._previous_metrics.get(name)
        }
        self._previous_metrics = logged
        self.bridge.report({"epoch": trainer.current_epoch} | new_metrics, save)


def _make_callback(trainer: Any) -> _Hooks:
    """Make the callback from the trainer's own package, as Lightning's two packages do not mix.

    It is a `Checkpoint` callback, because only that kind runs after the module's own hooks.
    """
    for name in ("lightning.pytorch", "pytorch_lightning"):
        package = sys.modules.get(name)
        if package is not None and isinstance(trainer, package.Trainer):
            callback_class = type("Budwood", (_Hooks, package.callbacks.Checkpoint), {})
            callback: _Hooks = callback_class()
            return callback
    raise TypeError(f"fit takes a Lightning Trainer, not {type(trainer).__name__}")


def fit(trainer: Any, model: Any, *data: Any, **options: Any) -> None:
    """Call this in place of `trainer.fit(model, ...)`, to report what is logged, save and resume.

    The best trial's file is `run.best.checkpoint.load()["lightning"]`.
    """
    if calls.current() is None:
        trainer.fit(model, *data, **options)
        return
    require_one_process(trainer.world_size, "Lightning")
    callback = _make_callback(trainer)
    if callback.bridge.resume_path:
        options["ckpt_path"] = callback.bridge.resume_path
    trainer.callbacks.append(callback)
    try:
        trainer.fit(model, *data, **options)
    finally:
        trainer.callbacks.remove(callback)
        callback.checkpoint_file.unlink(missing_ok=True)
