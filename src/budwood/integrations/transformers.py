"""Tuning Hugging Face's Trainer, where each evaluation is a step."""

from __future__ import annotations

import copy
import inspect
import math
import os
import signal
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from budwood.errors import needs
from budwood.integrations._bridge import Bridge, expect_steps, is_in_a_group, require_one_process
from budwood.integrations._overrides import Overrides
from budwood.trial import calls

with needs("transformers", "budwood.integrations.transformers"):
    from transformers import EarlyStoppingCallback, PreTrainedModel, Trainer, TrainerCallback

    from budwood.integrations._attributes import ModelState
    from budwood.integrations._data_pass import (
        ARRIVALS_ARE_LOST,
        ORDER_IS_LOST,
        WORKERS_ARE_LOST,
        DataPass,
        LoaderState,
    )

if TYPE_CHECKING:
    from budwood.integrations._groups.trainer import TrainerGroup

__all__ = ["train"]

_IS_RECENT = hasattr(Trainer, "get_resumed_dataloader")
"""An older Trainer resumes in its own way, as it has no methods through which to change that."""
_LOSS_TOTALS = ("_tr_loss", "_total_loss_scalar", "_globalstep_last_logged", "_initial_global_step")
"""The Trainer's attributes from which it computes the training loss that it logs."""
_PLACE_IS_LOST = (
    "the training loader was put back in its place by the Trainer, so its random numbers differ. "
    "Keep its length, and leave out ignore_data_skip and get_resumed_dataloader"
)
_WEIGHTS_ARE_LOST = (
    "the checkpoint has {count} of the model's weights under other names, such as {name!r}, so the "
    "Trainer did not restore them. Run the trial again"
)
_BEGAN_AGAIN = (
    "auto_find_batch_size ran out of memory after some updates, so the Trainer went back to its "
    "checkpoint's place, but kept the newer weights. Give a batch size that fits"
)
_IS_TOO_OLD = (
    "the Trainer of this version of transformers hides its place in the data and its running loss, "
    "so they could not be restored. Upgrade transformers, to 5.27 or later"
)


class _Training(TrainerCallback):  # type: ignore[misc]
    """One call of `trainer.train` inside a trial.

    It reports and saves only once an update or an epoch is wholly over. No callback runs that late,
    so it also wraps some of the Trainer's methods.
    """

    def __init__(self, trainer: Any, bridge: Bridge, group: TrainerGroup | None = None) -> None:
        self._trainer = trainer
        self._bridge = bridge
        self._group = group
        self._saved = bridge.progress
        self._unreported_metrics: dict[str, Any] = self._saved.get("metrics", {})
        self._has_restored_optimizer = False
        self._has_trained = False
        """An evaluation before the first update, as with `eval_on_start`, is not a step."""
        self._has_evaluated = False
        self._has_updated = False
        self._model_state: ModelState | None = None
        self._loaders = LoaderState([])
        self._pass: DataPass | None = None
        self._epoch = 0
        self._updates_per_epoch = 0
        self._pass_to_replay: dict[str, Any] | None = None
        self._skipped_updates = 0
        """The updates of the resumed epoch whose batches the Trainer skips in its own way."""
        self._can_set_place = (
            _IS_RECENT
            and type(trainer).get_resumed_dataloader is Trainer.get_resumed_dataloader
            and not trainer.args.ignore_data_skip
        )

    def run(self, **options: Any) -> Any:
        trainer = self._trainer
        with Overrides() as overrides:
            overrides.wrap(trainer, "_issue_warnings_after_load", self._check_loaded_weights)
            overrides.wrap(trainer, "_load_optimizer_and_scheduler", self._restore_optimizer)
            overrides.wrap(trainer, "get_batch_samples", self._fetch)
            overrides.wrap(trainer, "_maybe_log_save_evaluate", self._end_update_or_epoch)
            if _IS_RECENT:
                overrides.wrap(trainer, "_init_training_state", self._find_place)
                overrides.wrap(trainer, "_load_rng_state", self._restore_rng)
            if self._can_set_place:
                overrides.wrap(trainer, "get_resumed_dataloader", self._skip_batches)
            if self._group is not None:
                self._group.install(overrides)
            if self._bridge.resume_path is not None:
                options["resume_from_checkpoint"] = self._bridge.resume_path
                overrides.set(trainer.args, "eval_on_start", False)
            trainer.add_callback(self)
            overrides.callback(trainer.remove_callback, self)
            return trainer.train(**options)

    # Starting and resuming.

    def _check_loaded_weights(self, warn: Callable[[Any], None], result: Any) -> None:
        """An earlier version of Budwood saved some models under names that the Trainer skips."""
        warn(result)
        is_resuming = self._bridge.resume_path is not None and self._model_state is None
        if is_resuming and result.missing_keys and (skipped := result.unexpected_keys):
            reason = _WEIGHTS_ARE_LOST.format(count=len(skipped), name=skipped[0])
            self._bridge.report_inexact(reason)

    def _restore_optimizer(self, restore: Callable[[Any], None], folder: str | None) -> None:
        self._has_restored_optimizer = True
        with self._bridge.restoring([self._trainer.optimizer], [self._trainer.lr_scheduler]):
            restore(folder)

    def _find_place(
        self, find: Callable[..., tuple[int, int]], max_steps: int, updates: int, *more: Any
    ) -> tuple[int, int]:
        """Returns the finished epochs, and the finished batches of the next epoch.

        The Trainer derives both from its count of updates, which is wrong for a stream.
        """
        self._updates_per_epoch = updates
        accumulated = self._trainer.args.gradient_accumulation_steps
        self._epoch, batches = find(max_steps, updates, *more)
        saved = self._saved
        if saved.get("has_stopped_early") or self._trainer.state.global_step >= max_steps:
            return sys.maxsize, 0
        has_same_epochs = saved.get("updates_per_epoch") == updates and not saved["is_at_end"]
        if has_same_epochs and saved["pass"] is None:
            self._epoch = saved["epoch"]
            return self._epoch, 0
        if has_same_epochs and self._can_set_place:
            self._epoch = saved["epoch"]
            self._pass_to_replay = saved["pass"]
            return self._epoch, saved["pass"]["fetches"] * accumulated
        self._skipped_updates = batches // accumulated
        return self._epoch, batches

    def _skip_batches(self, skip: Callable[[Any, int], Any], loader: Any, batches: int) -> Any:
        if self._pass_to_replay is not None:
            return loader  # `_fetch` will replay the batches.
        return skip(loader, batches)

    def _restore_rng(self, restore: Callable[[str], None], folder: str) -> None:
        """In a trial's checkpoint, the Trainer's RNG state is needed only if it skipped batches."""
        is_the_users_checkpoint = self._bridge.resume_path is None
        if self._skipped_updates or is_the_users_checkpoint:
            restore(folder)

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        trainer = self._trainer
        if self._has_updated and self._bridge.resume_path is not None:
            self._bridge.report_inexact(_BEGAN_AGAIN)
        if not self._has_restored_optimizer:
            self._restore_optimizer(lambda folder: None, None)
        callbacks = filter(self._holds_training_state, trainer.callback_handler.callbacks)
        self._model_state = ModelState(trainer.model, callbacks)
        self._loaders = LoaderState([given["train_dataloader"]])
        if self._saved and _IS_RECENT:
            self._restore_trainer()
        elif self._saved:
            self._bridge.report_inexact(_IS_TOO_OLD)
        if self._pass_to_replay is None:
            self._go_on_from_checkpoint()
        if args.eval_strategy == "epoch":
            evaluations = state.num_train_epochs
        else:
            evaluations = state.max_steps / state.eval_steps
        expect_steps(math.ceil(evaluations))
        if self._group is not None:
            self._group.begin_training(self._model_state, self._save)

    def _holds_training_state(self, callback: Any) -> bool:
        """The Trainer's other callbacks only show or log what happens."""
        is_the_users = not type(callback).__module__.startswith("transformers.")
        return callback is not self and (is_the_users or type(callback) is EarlyStoppingCallback)

    def _restore_trainer(self) -> None:
        saved = self._saved
        trainer = self._trainer
        vars(trainer).update(saved["loss_totals"])
        if saved["has_stopped_early"]:
            return
        self._bridge.report_lost_attributes(saved["model"]["unsaved"])
        if self._pass_to_replay is not None and not self._pass_to_replay["can_be_replayed"]:
            self._bridge.report_inexact(ORDER_IS_LOST)
        has_lost_place = saved["pass"] is not None and self._pass_to_replay is None
        if has_lost_place and self._bridge.is_own_checkpoint:
            self._bridge.report_inexact(_PLACE_IS_LOST)
        if saved["pass"] is not None and self._loaders.is_out_of_order:
            self._bridge.report_inexact(ARRIVALS_ARE_LOST)
        if self._loaders.has_persistent_workers:
            self._bridge.report_inexact(WORKERS_ARE_LOST)

    def _go_on_from_checkpoint(self) -> None:
        if self._saved:
            assert self._model_state is not None
            self._model_state.restore(self._saved["model"])
            self._loaders.restore(self._saved["loaders"])
        if self._bridge.resume_path is not None:
            self._bridge.restore_rng()

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._pass = DataPass(self._loaders, self._pass_to_replay)
        if self._skipped_updates:
            self._pass.fetches = self._skipped_updates
            self._pass.can_be_replayed = False

    def _fetch(self, fetch: Callable[..., Any], batches: Any, count: int, *more: Any) -> Any:
        """Get the batches of one update."""
        assert self._pass is not None
        if self._pass_to_replay is not None:
            whole_update = self._trainer.args.gradient_accumulation_steps
            fetch_again = partial(self._pass.fetch, partial(fetch, batches, whole_update, *more))
            self._pass.replay(self._pass_to_replay, fetch_again)
            self._pass_to_replay = None
            self._go_on_from_checkpoint()
        self._has_trained = True
        return self._pass.fetch(partial(fetch, batches, count, *more))

    # Reporting and saving.

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if self._has_trained:
            self._unreported_metrics |= logs

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: Any, **_: Any) -> None:
        if self._has_trained:
            self._unreported_metrics |= metrics
            self._has_evaluated = True

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._pass = None
        self._epoch += 1
        self._skipped_updates = 0

    def _end_update_or_epoch(self, end: Callable[..., None], *given: Any, **named: Any) -> None:
        end(*given, **named)
        self._has_updated = True
        control = self._trainer.control
        data_pass = self._pass
        if data_pass is not None:
            is_last_update = data_pass.fetches == self._updates_per_epoch
            if is_last_update or control.should_epoch_stop or control.should_training_stop:
                return  # The epoch's end comes next, and an evaluation here is reported then.
        if self._has_evaluated:
            self._report()
        elif self._can_go_on_from_here():
            self._bridge.between_batches(self._save)

    def _can_go_on_from_here(self) -> bool:
        if not self._can_set_place or self._trainer.control.should_training_stop:
            return False
        return self._pass is None or self._pass.can_be_replayed

    def _report(self) -> None:
        metrics = self._unreported_metrics
        self._unreported_metrics = {}
        self._has_evaluated = False
        trainer = self._trainer
        has_no_epoch_left = self._epoch >= trainer.state.num_train_epochs
        may_be_last = trainer.control.should_training_stop or has_no_epoch_left
        self._bridge.report(metrics, self._save, may_be_last=may_be_last)
        if trainer.control.should_training_stop and trainer.args.load_best_model_at_end:
            self._bridge.save_reported_step()

    def _save(self, folder: Path) -> tuple[Path, dict[str, Any]]:
        """Have the Trainer save, with no effect on the user's own checkpoints."""
        assert self._model_state is not None
        trainer = self._trainer
        state = trainer.state
        with Overrides() as overrides:
            overrides.set(trainer, "_get_output_dir", lambda trial: str(folder))
            overrides.set(trainer.args, "push_to_hub", False)
            overrides.set(trainer.args, "save_total_limit", None)
            overrides.set(trainer.args, "save_strategy", "no")  # Or this may count as the best.
            overrides.set(state, "stateful_callbacks", copy.deepcopy(state.stateful_callbacks))
            _keep_names_of_weights(trainer, overrides)
            trainer._save_checkpoint(trainer.model_wrapped, None)
        is_at_end = state.global_step >= state.max_steps
        return folder / f"checkpoint-{state.global_step}", {
            "model": self._model_state.capture(with_gradients=False),
            "loaders": self._loaders.capture(),
            "pass": None if self._pass is None else self._pass.capture(),
            "epoch": self._epoch,
            "updates_per_epoch": self._updates_per_epoch,
            "is_at_end": is_at_end,
            "has_stopped_early": trainer.control.should_training_stop and not is_at_end,
            "metrics": self._unreported_metrics,
            "loss_totals": {
                name: vars(trainer)[name] for name in _LOSS_TOTALS if name in vars(trainer)
            },
        }


def _keep_names_of_weights(trainer: Any, overrides: Overrides) -> None:
    """Have the model saved with the names that its weights have in memory.

    `save_pretrained` would give the weights of many models, such as ViT and Mixtral, their older
    names and shapes. `from_pretrained` converts those back, but a resuming Trainer skips them.
    """
    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    if not isinstance(model, PreTrainedModel):
        return
    parameters = inspect.signature(model.save_pretrained).parameters.values()
    if any(each.kind is each.VAR_KEYWORD for each in parameters):
        save = partial(model.save_pretrained, save_original_format=False)
        overrides.set(model, "save_pretrained", save)


def _give_sigterm_back(trainer: Any) -> None:
    """With `enable_jit_checkpoint`, SIGTERM would end the training as if it were complete."""
    holder = getattr(signal.getsignal(signal.SIGTERM), "__self__", None)
    for callback in list(trainer.callback_handler.callbacks):
        if holder is not None and getattr(callback, "jit_manager", None) is holder:
            callback.on_train_end(trainer.args, trainer.state, trainer.control)
            trainer.remove_callback(callback)


def train(trainer: Any, **options: Any) -> Any:
    """Call `trainer.train`, and also report each evaluation, save checkpoints and resume.

    The best trial's checkpoint folder is `run.best.checkpoint.load()["transformers"]`. Outside a
    run, this only calls `trainer.train`.

    Args:
        trainer: A `transformers.Trainer` whose `eval_strategy` is `"epoch"` or `"steps"`. It must
            not have `save_only_model=True`.
        options: Any keyword arguments of `trainer.train`.
    """
    session = calls.current()
    if session is None:
        return trainer.train(**options)
    args = trainer.args
    context = calls.context()
    if args.eval_strategy == "no":
        raise ValueError('a step is an evaluation: set eval_strategy="epoch" or "steps"')
    if args.save_only_model:
        raise ValueError("a trial cannot be continued with save_only_model=True: leave it out")
    _give_sigterm_back(trainer)
    if not Path(args.output_dir).absolute().is_relative_to(context.dir):
        # Trials that run at the same time must not share a folder.
        args.output_dir = os.path.join(args.output_dir, context.name)
    if not is_in_a_group(session, "Trainer"):
        require_one_process(args.world_size, "The Trainer", "Start the program without torchrun")
        return _Training(trainer, Bridge(session, "transformers")).run(**options)
    from budwood.integrations._groups.bridge import GroupBridge
    from budwood.integrations._groups.trainer import TrainerGroup, make_it_one_process

    make_it_one_process(trainer)
    bridge = GroupBridge(session, "transformers")
    return _Training(trainer, bridge, TrainerGroup(trainer, bridge)).run(**options)
