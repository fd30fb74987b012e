"""Tuning Hugging Face's Trainer, where each evaluation is a step."""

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
    """Reports each evaluation.

    The Trainer saves only after the hooks of an evaluation have run. So `on_evaluate` marks a
    report as pending, and `on_save` makes it. If no save comes, the report has no checkpoint.
    """

    def __init__(self, trainer: Any) -> None:
        self.bridge = Bridge("transformers")
        self._trainer = trainer
        self._unreported_metrics: dict[str, Any] = {}
        self._has_restored = False
        self._has_trained = False
        """An evaluation before the first update, as with `eval_on_start`, is not a step."""
        self._is_report_pending = False
        self._user_wants_this_save = False

    def restore(self, folder: str | None) -> None:
        """Take the place of the Trainer's method that restores the optimizer and the scheduler.

        The Trainer has no hook between building these two and restoring them.
        """
        trainer = self._trainer
        self._has_restored = True
        with self.bridge.restoring([trainer.optimizer], [trainer.lr_scheduler]):
            type(trainer)._load_optimizer_and_scheduler(trainer, folder)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not self._has_restored:
            self.restore(None)
        if args.eval_strategy == "epoch":
            evaluations = state.num_train_epochs
        else:
            evaluations = state.max_steps / state.eval_steps
        expect_steps(math.ceil(evaluations))

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._has_trained = True
        self._report_if_pending(None)

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if self._has_trained:
            self._unreported_metrics |= logs

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: Any, **_: Any) -> None:
        if not self._has_trained:
            return
        # With several evaluation sets, only the first call still sees the user's own `should_save`.
        if not self._is_report_pending:
            self._user_wants_this_save = control.should_save or args.save_strategy == "best"
        self._unreported_metrics |= metrics
        self._is_report_pending = True
        control.should_save = True

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
        is_only_for_budwood = self._is_report_pending and not self._user_wants_this_save
        try:
            self._report_if_pending(folder)
        finally:
            if is_only_for_budwood:
                shutil.rmtree(folder, ignore_errors=True)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._report_if_pending(None)

    def _report_if_pending(self, checkpoint_folder: Path | None) -> None:
        if not self._is_report_pending:
            return
        metrics = self._unreported_metrics
        self._unreported_metrics = {}
        self._is_report_pending = False
        if checkpoint_folder is None:
            self.bridge.report(metrics, save=None)
        else:
            self.bridge.report(metrics, save=lambda: checkpoint_folder)


def train(trainer: Any, **options: Any) -> Any:
    """Call this in place of `trainer.train()`, to report each evaluation, save and resume.

    The best trial's folder is `run.best.checkpoint.load()["transformers"]`.
    """
    if calls.current() is None:
        return trainer.train(**options)
    args = trainer.args
    context = calls.context()
    require_one_process(args.world_size, "Trainer")
    if args.eval_strategy == "no":
        raise ValueError('a step is an evaluation: set eval_strategy="epoch" or "steps"')
    if args.save_only_model:
        raise ValueError("a trial cannot be continued with save_only_model=True: leave it out")
    if not Path(args.output_dir).absolute().is_relative_to(context.dir):
        # Trials that run at the same time must not share a folder.
        args.output_dir = os.path.join(args.output_dir, context.name)
    hooks = _Hooks(trainer)
    if hooks.bridge.resume_path:
        options["resume_from_checkpoint"] = hooks.bridge.resume_path
    trainer.add_callback(hooks)
    trainer._load_optimizer_and_scheduler = hooks.restore
    try:
        return trainer.train(**options)
    finally:
        trainer.remove_callback(hooks)
        del trainer._load_optimizer_and_scheduler
