"""Hugging Face's Trainer: each evaluation is a step."""

from __future__ import annotations

import math
import os
import shutil
from pathlib import Path
from typing import Any

from budwood.errors import needs
from budwood.integrations._bridge import Bridge, expect_steps, require_one_process
from budwood.trial import calls

with needs("transformers", "budwood.integrations.transformers"):
    from transformers import TrainerCallback

__all__ = ["train"]


class _Hooks(TrainerCallback):  # type: ignore[misc]
    """The Trainer saves only after an evaluation's hooks, so the report waits for that."""

    def __init__(self, trainer: Any) -> None:
        self.bridge, self._trainer = Bridge("transformers"), trainer
        self._logged: dict[str, Any] = {}
        self._has_restored = self._has_trained = self._is_due = self._user_saves = False

    def restore(self, folder: str | None) -> None:
        """In place of the Trainer's method, as no hook comes between building and restoring."""
        trainer, self._has_restored = self._trainer, True
        with self.bridge.restoring([trainer.optimizer], [trainer.lr_scheduler]):
            type(trainer)._load_optimizer_and_scheduler(trainer, folder)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not self._has_restored:
            self.restore(None)
        by_epoch = args.eval_strategy == "epoch"
        count = state.num_train_epochs if by_epoch else state.max_steps / state.eval_steps
        expect_steps(math.ceil(count))

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._has_trained = True
        self._report(None)

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        self._logged |= logs if self._has_trained else {}

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: Any, **_: Any) -> None:
        if self._has_trained:
            if not self._is_due:
                self._user_saves = control.should_save or args.save_strategy == "best"
            self._logged |= metrics
            self._is_due = control.should_save = True

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
        is_only_ours = self._is_due and not self._user_saves
        try:
            self._report(folder)
        finally:
            if is_only_ours:
                shutil.rmtree(folder, ignore_errors=True)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._report(None)

    def _report(self, folder: Path | None) -> None:
        if self._is_due:
            metrics, self._logged, self._is_due = self._logged, {}, False
            self.bridge.report(metrics, (lambda: folder) if folder else None)


def train(trainer: Any, **options: Any) -> Any:
    """In place of `trainer.train()`. It reports each evaluation, and saves and resumes.

    The best trial's folder is `run.best.checkpoint.load()["transformers"]`.
    """
    if calls.current() is None:
        return trainer.train(**options)
    args, context = trainer.args, calls.context()
    require_one_process(args.world_size, "Trainer")
    if args.eval_strategy == "no":
        raise ValueError('a step is an evaluation: set eval_strategy="epoch" or "steps"')
    if args.save_only_model:
        raise ValueError("a trial cannot be continued with save_only_model=True: leave it out")
    if not Path(args.output_dir).absolute().is_relative_to(context.dir):
        args.output_dir = os.path.join(args.output_dir, context.name)
    hooks = _Hooks(trainer)
    if hooks.bridge.start:
        options["resume_from_checkpoint"] = hooks.bridge.start
    trainer.add_callback(hooks)
    trainer._load_optimizer_and_scheduler = hooks.restore
    try:
        return trainer.train(**options)
    finally:
        trainer.remove_callback(hooks)
        del trainer._load_optimizer_and_scheduler
