"""Those of Lightning's own callbacks that would not let a trial report or go on as it should."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from budwood.integrations._overrides import Overrides

_FINDS_IN_ITS_OWN_WAY = (
    "{name} has an on_fit_start of its own, so Budwood cannot tell its batches from those of the "
    "training. Leave it out, and call Lightning's Tuner before fit"
)
_AVERAGING_IS_LOST = (
    "StochasticWeightAveraging sets itself up only as an epoch begins, and training resumed from "
    "inside an epoch. Validate only at the ends of epochs"
)
_MASKS_ARE_LOST = (
    "Lightning's checkpoint lacks the masks of ModelPruning, so pruned weights may have grown "
    "back. Give the run scheduler=bw.ASHA(pause=False)"
)


def run_finders(trainer: Any, package: Any, fit: Callable[[], None]) -> None:
    """Run each finder of a rate or a batch size by itself, as Lightning's Tuner does.

    A finder trains with the trainer's own loops, and then loads a checkpoint of its own. Inside the
    trial's `fit`, its batches would count as steps, and the trial's checkpoint would be dropped.
    """
    kinds = (package.callbacks.BatchSizeFinder, package.callbacks.LearningRateFinder)
    finders = [each for each in trainer.callbacks if isinstance(each, kinds)]
    for finder in finders:
        if all(type(finder).on_fit_start is not kind.on_fit_start for kind in kinds):
            raise ValueError(_FINDS_IN_ITS_OWN_WAY.format(name=type(finder).__name__))
        trainer.callbacks.remove(finder)
    for finder in finders:
        trainer.callbacks.insert(0, finder)
        with Overrides() as overrides:
            overrides.set(finder, "_early_exit", True)
            fit()
        trainer.callbacks.remove(finder)


def is_averaging_weights(trainer: Any, package: Any) -> bool:
    """Whether stochastic weight averaging has begun, which cannot go on from inside an epoch."""
    kind = package.callbacks.StochasticWeightAveraging
    averaging = [each for each in trainer.callbacks if isinstance(each, kind)]
    return any(trainer.current_epoch >= each.swa_start for each in averaging)


def what_callbacks_lose(trainer: Any, package: Any, *, is_inside_epoch: bool) -> list[str]:
    """Returns the reasons why the callbacks do not go on exactly from a checkpoint."""
    reasons = []
    if is_inside_epoch and is_averaging_weights(trainer, package):
        reasons.append(_AVERAGING_IS_LOST)
    if any(isinstance(each, package.callbacks.ModelPruning) for each in trainer.callbacks):
        reasons.append(_MASKS_ARE_LOST)
    return reasons
