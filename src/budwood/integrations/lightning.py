"""PyTorch Lightning: each epoch is a step."""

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
    def __init__(self) -> None:
        self.bridge, self._restoring = Bridge("lightning"), ExitStack()
        self._seen: dict[str, Any] = {}
        self.file = calls.context().dir / "saving.ckpt"

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        self._restoring.enter_context(self.bridge.restoring(trainer.optimizers, schedulers))
        expect_steps(trainer.max_epochs)

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._restoring.close()

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        def save() -> Path:
            trainer.save_checkpoint(self.file)
            return self.file

        # An epoch with no validation still has the very objects of the last one that had.
        logged, seen = dict(trainer.callback_metrics), self._seen
        self._seen = logged
        fresh = {name: value for name, value in logged.items() if value is not seen.get(name)}
        self.bridge.report({"epoch": trainer.current_epoch} | fresh, save)


def fit(trainer: Any, model: Any, *data: Any, **options: Any) -> None:
    """In place of `trainer.fit(model, ...)`. It reports what is logged, and saves and resumes.

    The best trial's file is `run.best.checkpoint.load()["lightning"]`.
    """
    if calls.current() is None:
        trainer.fit(model, *data, **options)
        return
    require_one_process(trainer.world_size, "Lightning")
    # Its two packages do not mix. Only this kind of callback comes after the module's own hook.
    packages = (sys.modules.get(name) for name in ("lightning.pytorch", "pytorch_lightning"))
    package = next(p for p in packages if p and isinstance(trainer, p.Trainer))
    hooks = type("Budwood", (_Hooks, package.callbacks.Checkpoint), {})()
    if hooks.bridge.start:
        options["ckpt_path"] = hooks.bridge.start
    trainer.callbacks.append(hooks)
    try:
        trainer.fit(model, *data, **options)
    finally:
        trainer.callbacks.remove(hooks)
        hooks.file.unlink(missing_ok=True)
