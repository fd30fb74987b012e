"""Counting the steps that a Lightning trainer has ahead of it."""

from __future__ import annotations

import math
from typing import Any


def validates_inside_epochs(trainer: Any) -> bool:
    if not trainer.enable_validation:
        return False
    return bool(trainer.val_check_batch != trainer.num_training_batches)


def steps_ahead(trainer: Any, batches_done: int) -> int | None:
    """Count the ends of epochs and the validations inside epochs. None means that it is not known.

    `batches_done` counts the finished batches of the current epoch.
    """
    interval = trainer.val_check_batch
    epoch_length = trainer.num_training_batches
    if interval is None or epoch_length == math.inf or trainer.reload_dataloaders_every_n_epochs:
        return None
    end = _batches_in_all(trainer)
    if end == math.inf:
        return None
    every_nth_epoch = trainer.check_val_every_n_epoch
    steps = 0
    for epoch in range(trainer.current_epoch, math.ceil(end / epoch_length)):
        epoch_start = epoch * epoch_length
        last_inside = min(epoch_length, int(end) - epoch_start) - 1
        if every_nth_epoch is None:  # The interval then runs on from one epoch into the next.
            steps += (epoch_start + last_inside) // interval
            steps -= (epoch_start + batches_done) // interval
        elif (epoch + 1) % every_nth_epoch == 0:
            steps += last_inside // interval - batches_done // interval
        steps += 1
        batches_done = 0
    return steps


def _batches_in_all(trainer: Any) -> float:
    """The batches after which the trainer stops at the latest."""
    epoch_length = trainer.num_training_batches
    end: float = trainer.max_epochs * epoch_length if trainer.max_epochs >= 0 else math.inf
    callback_names = {type(callback).__name__ for callback in trainer.callbacks}
    are_updates_regular = (
        trainer.lightning_module.automatic_optimization
        and "GradientAccumulationScheduler" not in callback_names
    )
    if trainer.max_steps < 0 or not are_updates_regular:
        return end
    accumulated = trainer.accumulate_grad_batches
    epochs, updates = divmod(trainer.max_steps, math.ceil(epoch_length / accumulated))
    return min(end, int(epochs * epoch_length + updates * accumulated))
