"""What the user is told when the function and the checkpoint that it starts from do not fit."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from budwood.protocol.commands import Launch
from budwood.trial.inherit.mutations import Mutations
from budwood.trial.inherit.origins import inherited_in
from budwood.trial.state import kinds
from budwood.trial.state.objects import Objects
from budwood.trial.step_loop import StepLoop

if TYPE_CHECKING:
    from budwood.trial.inherit.differences import Differences

_INHERIT = 'inherit="weights+optimizer"'
_TAKE_WHAT_FITS = f"To keep what still fits and train from step 0, give {_INHERIT}, with a new path"
_TAKE_WHAT_FITS_OF_OWN = (
    "Undo the change; or to keep what still fits, choose a new path, and give the latest "
    f"checkpoint as start_from with {_INHERIT}"
)
_LOADING_ERROR = re.compile(r"size mismatch for|(Missing|Unexpected) key|does not fit|holds only")

NEVER_TAKES_WEIGHTS = (
    "the trial is to take weights from start_from, but the function never takes them up: give its "
    "model to bw.steps, or call bw.inherited_weights()"
)


class ModelDiffers(ValueError):
    """The objects of `bw.steps` have other parts or shapes than the checkpoint holds."""


@contextmanager
def explained(
    objects: Objects, saved: Mapping[str, Any], skip: set[str], launch: Launch
) -> Iterator[None]:
    """Name the parts that differ, if the block fails to restore all the names but `skip`."""
    try:
        yield
    except ValueError as error:
        from budwood.trial.inherit.differences import Differences  # Few trials need this import.

        built = {name: each for name, each in objects.tracked_values().items() if name not in skip}
        if not built.keys() <= saved.keys():
            raise  # The error names the object that the checkpoint lacks.
        differences = Differences.between(built, {name: saved[name] for name in built})
        if not differences:
            raise
        message = f"the model does not fit the checkpoint ({differences})"
        if launch.own_checkpoint:
            message += f". {_TAKE_WHAT_FITS_OF_OWN}"
        elif inherited_in(launch) is not None:
            message += f". {_TAKE_WHAT_FITS}"
        raise ModelDiffers(message) from error


def warning_about_order(objects: Objects, saved: Mapping[str, Any]) -> str | None:
    """Layers that have only changed places load without an error. Call this before loading."""
    from budwood.trial.inherit.differences import Differences  # Few trials need this import.

    modules = {name: each for name, each in objects.shared.items() if kinds.is_torch_module(each)}
    saved_modules = {name: saved[name] for name in modules if name in saved}
    return Differences.between(modules, saved_modules).warning_about_order()


def advice_about_start_from(error: BaseException, mutations: Mutations) -> str | None:
    """Returns the cure for an error that may come from loading another model's state."""
    if isinstance(error, ModelDiffers):
        return None  # The error gives the cure itself.
    if _LOADING_ERROR.search(str(error)) or mutations.cure(error):
        return f"the checkpoint of start_from may not fit this function's model. {_TAKE_WHAT_FITS}"
    return None


def nothing_fits(differences: Differences) -> ModelDiffers:
    details = f" ({differences})" if differences else ""
    return ModelDiffers(
        f"the objects of bw.steps have no weights that start_from holds{details}. Weights are "
        "tensors and arrays of floats, and are matched by name. To take other values, call "
        "bw.inherited_weights() above bw.steps"
    )


def why_untrained(launch: Launch, loop: StepLoop, has_results: bool) -> str | None:
    """Returns a warning if `start_from` left no step to a function that seems to have wanted one.

    Call this once the function has returned. Only the leader of a group gets the warning.
    """
    start = launch.continues_from
    if start is None or inherited_in(launch) is None or loop.step > start.step:
        return None
    if launch.place is not None and launch.place.rank > 0:
        return None
    if loop.expected_end is None:  # The function keeps its state by hand.
        loop_name = "the function"
        only_evaluates = has_results
    else:
        count = loop.expected_end - loop.steps_before_loop
        loop_name = f"bw.steps({count})"
        only_evaluates = count == 0
    if only_evaluates:
        return None
    return (
        f"start_from is at step {start.step}, so {loop_name} had no step left, and nothing was "
        f"trained. To train on new data from step 0, give {_INHERIT}, with a new path; to train "
        "further, make the loop longer; to evaluate only, call bw.steps(0, ...)"
    )
