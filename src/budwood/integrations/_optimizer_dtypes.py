"""Keeping the dtypes of an optimizer's state while a framework restores it.

Torch's `load_state_dict` casts the state to the dtype of its parameter. That rounds what an
optimizer keeps in float32 for bfloat16 weights, as Adafactor and NAdam do.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from budwood.trial.inherit.optimizer_settings import parameters_of
from budwood.trial.state.kinds import is_instance

Entries = list[tuple[int, str]]
"""Pairs of a parameter's position in an optimizer, and a key in the state of that parameter."""


def entries_of_another_dtype(optimizer: Any) -> Entries:
    """The other entries must follow their parameter, to which a copy may give another dtype."""
    return [
        (position, key)
        for position, parameter in enumerate(parameters_of(optimizer))
        for key, value in optimizer.state.get(parameter, {}).items()
        if is_instance(value, "torch", "Tensor")
        and value.dtype != parameter.dtype
        and key != "step"
    ]


@contextmanager
def keeping_dtypes(optimizers: list[Any], entries: list[Entries]) -> Iterator[None]:
    """Inside this block, loading a state leaves these entries of each optimizer as they were."""
    with ExitStack() as hooks:
        for optimizer, own_entries in zip(optimizers, entries, strict=False):
            if own_entries:
                _keep(getattr(optimizer, "optimizer", optimizer), own_entries, hooks)
        yield


def _keep(optimizer: Any, entries: Entries, hooks: ExitStack) -> None:
    """The optimizer must be torch's own, and not the wrapper that Accelerate puts around it."""
    saved: dict[int, dict[str, Any]] = {}

    def note_saved(_: Any, state_dict: dict[str, Any]) -> None:
        saved.update(state_dict["state"])

    def put_back(_: Any) -> None:
        parameters = parameters_of(optimizer)
        for position, key in entries:
            state = optimizer.state[parameters[position]]
            state[key] = saved[position][key].to(state[key].device)

    hooks.enter_context(optimizer.register_load_state_dict_pre_hook(note_saved))
    hooks.enter_context(optimizer.register_load_state_dict_post_hook(put_back))
