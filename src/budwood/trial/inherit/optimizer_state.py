"""Giving this trial's optimizers the state that a donor's optimizers had for the same parameters.

Torch knows an optimizer's parameters only by their positions, which change when a model gains a
layer. So each checkpoint notes the parameters' names, and the state is matched by name.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from budwood.trial.inherit.optimizer_settings import (
    OptimizerSettings,
    SettingsNotes,
    is_optimizer,
    is_optimizer_state,
    parameters_of,
)
from budwood.trial.inherit.weights import has_grown, with_leading_block
from budwood.trial.state import kinds, walk

ParameterState = dict[str, Any]
"""What an optimizer keeps for one parameter, such as Adam's moments."""
States = dict[int, ParameterState]
"""The state of one optimizer, by the positions of its parameters."""


def saved_states(
    values: Mapping[str, Any], found: Mapping[str, States], notes: SettingsNotes
) -> dict[str, States]:
    """Returns the states of a checkpoint's named and found optimizers, by their noted names."""
    states = dict(found)
    for node in walk.search(values, stop_at=is_optimizer_state):
        saved = node.value.state_dict() if is_optimizer(node.value) else node.value
        if isinstance(saved, Mapping) and "param_groups" in saved and "state" in saved:
            states[node.name] = saved["state"]
    # An object's own `state_dict` or `get_state` may give its optimizer any key. With only one
    # optimizer on each side, there is still no doubt.
    unnoted = states.keys() - notes.get("parameters", {}).keys()
    unfound = notes.get("parameters", {}).keys() - states.keys()
    if len(unnoted) == len(unfound) == 1:
        states[unfound.pop()] = states.pop(unnoted.pop())
    return states


def take(
    settings: OptimizerSettings, donors: Mapping[str, States], notes: SettingsNotes
) -> list[str]:
    """Fill the optimizers in place. Returns why any of the donor's optimizer state is left out."""
    optimizers = list(settings.optimizers().values())
    if not optimizers:
        return []
    if "parameters" not in notes:
        return ["the optimizers' state, as the checkpoint does not have their parameters' names"]
    problems = list(_unusable_optimizers(optimizers, donors, notes))
    saved = _by_class_and_name(donors, notes)
    names = {id(parameter): name for name, parameter in settings.named_parameters().items()}
    for optimizer in optimizers:
        kind = type(optimizer).__name__
        states = {}
        for position, parameter in enumerate(parameters_of(optimizer)):
            name = names.get(id(parameter))
            if name is None or (kind, name) not in saved:
                continue
            old_shape = notes["shapes"][name]
            if (fitted := _fitted(saved[kind, name], parameter, old_shape)) is not None:
                states[position] = fitted
            elif has_grown(parameter.shape, old_shape):
                problems.append(f"{kind}'s state for {name}, which cannot grow with it")
        _load(optimizer, states)
    return problems


def _unusable_optimizers(
    optimizers: list[Any], donors: Mapping[str, States], notes: SettingsNotes
) -> Iterator[str]:
    classes = {type(optimizer).__name__ for optimizer in optimizers}
    for holder, parameters in notes["parameters"].items():
        kind = notes["kinds"][holder]
        if parameters["with_state"] and kind not in classes:
            yield f"the state of {holder}, which was of the class {kind}"
        elif parameters["with_state"] and holder not in donors:
            yield f"the state of {holder}, which was not given to bw.steps by itself"


def _by_class_and_name(
    donors: Mapping[str, States], notes: SettingsNotes
) -> dict[tuple[str, str], ParameterState]:
    """Returns each state by the class of its optimizer and the name of its parameter."""
    saved = {}
    for holder, parameters in notes["parameters"].items():
        for position, state in donors.get(holder, {}).items():
            name = parameters["names"][position]
            if name is not None and name in notes["shapes"]:
                saved[notes["kinds"][holder], name] = state
    return saved


def _fitted(state: ParameterState, parameter: Any, old_shape: list[int]) -> ParameterState | None:
    """Returns the state for the parameter's present shape, or None if there is no such state.

    The new elements of a parameter that has grown get zeros, as if their gradient had been zero.
    """
    if kinds.is_lazy(parameter) or list(parameter.shape) == old_shape:
        return state
    if not has_grown(parameter.shape, old_shape):
        return None
    fitted = dict(state)
    for key, value in state.items():
        shape = list(getattr(value, "shape", ()))
        if shape == old_shape:
            fitted[key] = with_leading_block(value.new_zeros(parameter.shape), value)
        elif shape:
            return None
    return fitted


def _load(optimizer: Any, states: States) -> None:
    """Torch moves the state to each parameter's device, but also replaces the optimizer's dicts.

    The function may hold those dicts, so they are put back.
    """
    if not states:
        return
    groups = optimizer.param_groups
    state = optimizer.state
    state_dict = optimizer.state_dict()
    optimizer.load_state_dict(state_dict | {"state": state_dict["state"] | states})
    state.update(optimizer.state)
    optimizer.state = state
    optimizer.param_groups = groups
