"""Keeping a new configuration's settings when the state comes from a donor.

An optimizer's state holds its learning rate, and an estimator's state holds all of its parameters,
so a plain restore would bring the donor's values back. Each checkpoint therefore notes the settings
as they were built. Where the new trial built a setting differently, a learning rate is scaled by
new/old, which keeps its place in a schedule, and any other setting takes the new value.

A *holder* is an object with such settings: an optimizer, an LR scheduler or an estimator.
"""

from __future__ import annotations

import json
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypedDict

from budwood.trial.inherit import estimators, lr_schedules
from budwood.trial.state import walk
from budwood.trial.state.kinds import is_instance, is_lazy, is_torch_module

_RATE_KEYS = frozenset({"lr", "initial_lr", "max_lr", "min_lr", "base_lrs", "max_lrs", "_last_lr"})
_FIRST_RATE = json.dumps(("param_groups", 0, "lr"))
_KEYS_WITHOUT_SETTINGS = frozenset({"params", "param_names", "optimizer", "_schedulers"})

Settings = dict[str, Any]
"""The settings of one holder. In torch's holders, a key is a path of keys, written as JSON."""


def is_optimizer(value: Any) -> bool:
    return not isinstance(value, type) and isinstance(getattr(value, "param_groups", None), list)


def is_lr_scheduler(value: Any) -> bool:
    counts_steps = hasattr(value, "last_epoch") or hasattr(value, "_schedulers")
    return counts_steps and is_optimizer(getattr(value, "optimizer", None))


def holds_settings(value: Any) -> bool:
    return is_optimizer(value) or is_lr_scheduler(value) or estimators.is_estimator(value)


def is_optimizer_state(value: Any) -> bool:
    """Returns whether the value is an optimizer, the state dict of one, or an LR scheduler."""
    is_optimizers_state_dict = isinstance(value, Mapping) and "param_groups" in value
    return is_optimizers_state_dict or is_optimizer(value) or is_lr_scheduler(value)


def parameters_of(optimizer: Any) -> list[Any]:
    """Returns the parameters in the order in which the optimizer's state dict numbers them."""
    return [parameter for group in optimizer.param_groups for parameter in group.get("params", ())]


class OptimizedParameters(TypedDict):
    """Which parameters an optimizer's state belongs to. The keys are the format on disk."""

    names: list[str | None]
    """The dotted name of the parameter at each position, if the named objects hold it."""
    with_state: list[int]
    """The positions of the parameters in the optimizer's `state`, in the order of that dict."""


class SettingsNotes(TypedDict, total=False):
    """What a checkpoint notes of each holder, by its name. The keys are the format on disk."""

    settings: dict[str, Settings]
    """The settings as the trial built them."""
    kinds: dict[str, str]
    """The name of the holder's class."""
    reached: dict[str, Settings]
    """The settings at the time of the checkpoint."""
    positions: dict[str, int | None]
    """The count of steps, if the holder is a scheduler that can be replayed."""
    parameters: dict[str, OptimizedParameters]
    """The parameters, if the holder is an optimizer."""
    shapes: dict[str, list[int]]
    """The shape of each of those parameters, by the parameter's own name."""


class OptimizerSettings:
    """The settings of the objects in a trial's state, as this trial built them."""

    def __init__(self, roots: dict[str, Any]) -> None:
        self._roots = roots
        self._found_holders: Callable[[], dict[str, Any]] = dict
        self._built: dict[str, Settings] = {}
        self._estimator_parameters: dict[str, dict[str, Any]] = {}
        self._note_new_holders()
        self._replayed_schedules: dict[str, lr_schedules.ScheduleSnapshot] = {}
        """These are kept, since a start in mid-step restores twice but can replay only once."""

    def add_found_holders(self, found_holders: Callable[[], dict[str, Any]]) -> None:
        """Look after the holders that were not named too. The function returns them by name."""
        self._found_holders = found_holders
        self._note_new_holders()

    def _note_new_holders(self) -> None:
        for name, holder in self._find_holders().items():
            if name in self._built:
                continue
            self._built[name] = _read_settings(holder)
            if estimators.is_estimator(holder):
                self._estimator_parameters[name] = holder.get_params()

    def knows(self, holder: Any) -> bool:
        """Whether the holder is one that this trial has built, or has taken the place of one."""
        holders = self._find_holders()
        return any(each is holder and name in self._built for name, each in holders.items())

    def _find_holders(self) -> dict[str, Any]:
        """The holders are searched for each time, since the loop or a restore may replace them."""

        def is_model(value: Any) -> bool:
            return is_torch_module(value) or estimators.is_estimator(value)

        nodes = walk.search(self._roots, stop_at=is_model)
        named = {node.name: node.value for node in nodes if holds_settings(node.value)}
        found = {name: each for name, each in self._found_holders().items() if holds_settings(each)}
        return named | found

    def optimizers(self) -> dict[str, Any]:
        return {name: each for name, each in self._find_holders().items() if is_optimizer(each)}

    def named_parameters(self) -> dict[str, Any]:
        """Returns the torch parameters in the named objects, by their dotted names."""
        parameters = {}
        roots = self._roots | self._found_holders()  # The loop may have replaced a model.
        for node in walk.search(roots, stop_at=_is_module_or_holder):
            if is_torch_module(node.value):
                parameters.update(node.value.named_parameters(prefix=node.name))
            elif is_instance(node.value, "torch", "Tensor") and node.value.requires_grad:
                parameters[node.name] = node.value
        return parameters

    def notes(self) -> SettingsNotes:
        """Returns the notes for a checkpoint."""
        has_torch_holders = len(self._built) > len(self._estimator_parameters)
        holders = self._find_holders() if has_torch_holders else {}
        schedulers = _replayable_schedulers(holders)
        optimizers = {name: holder for name, holder in holders.items() if is_optimizer(holder)}
        parameters = self.named_parameters() if optimizers else {}
        names = {id(parameter): name for name, parameter in parameters.items()}
        return {
            "parameters": {name: _optimized(each, names) for name, each in optimizers.items()},
            "shapes": {
                name: list(each.shape) for name, each in parameters.items() if not is_lazy(each)
            },
            "settings": self._built,
            "kinds": {name: type(holder).__name__ for name, holder in holders.items()},
            "reached": {name: _read_settings(holder) for name, holder in holders.items()},
            "positions": {name: lr_schedules.position(each) for name, each in schedulers.items()},
        }

    @contextmanager
    def kept(self, notes: SettingsNotes, config_differs: bool) -> Iterator[None]:
        """Keep this trial's settings, while the block restores the checkpoint with these notes."""
        holders = self._find_holders()
        # The settings are compared as JSON, since the donor's have been through JSON.
        is_changed = config_differs or json.dumps(notes.get("settings")) != json.dumps(self._built)
        if is_changed:
            self._replay_schedules(holders, notes)

        # The state of another class of optimizer is of no use, so such a holder stays as built.
        of_another_class = _holders_of_another_class(holders, notes)
        with _ignoring_load_state_dict(of_another_class.values()):
            yield

        holders_before = holders
        holders = self._find_holders()
        for name, holder in holders.items():
            if holder is not of_another_class.get(name):
                self._reapply(name, holder, notes)
        for name, snapshot in self._replayed_schedules.items():
            # A scheduler that the donor's loop has made follows another schedule.
            if holders.get(name) is holders_before.get(name):
                snapshot.apply_to(holders[name])
        if is_changed:
            _enforce_minimum_rates(holders.values())

    def _replay_schedules(self, holders: dict[str, Any], notes: SettingsNotes) -> None:
        for name, scheduler in _replayable_schedulers(holders).items():
            donors_position = notes.get("positions", {}).get(name)
            if donors_position is not None and name not in self._replayed_schedules:
                lr_schedules.step_to(scheduler, donors_position)
                self._replayed_schedules[name] = lr_schedules.ScheduleSnapshot(scheduler)

    def _reapply(self, name: str, holder: Any, notes: SettingsNotes) -> None:
        """After a restore, set the holder's settings that this trial built unlike the donor."""
        old = notes.get("settings", {}).get(name, {})
        new = self._built.get(name, {})
        changed_keys = [key for key in new if key in old and old[key] != new[key]]
        if name in self._estimator_parameters:
            parameters = self._estimator_parameters[name]
            estimators.update(holder, {key: parameters[key] for key in changed_keys}, old)
            return

        current = _read_settings(holder)
        donors_last = notes.get("reached", {}).get(name, {})
        for key in changed_keys:
            # A setting that is not at the donor's value was not restored, or has been set already.
            if key not in current or current[key] != donors_last.get(key, current[key]):
                continue
            path = json.loads(key)
            value = _carry_over(path, current[key], old[key], new[key])
            _assign(_settings_root(holder), path, value)
        if _FIRST_RATE in changed_keys and old[_FIRST_RATE]:
            _scale_added_groups(holder, new, new[_FIRST_RATE] / old[_FIRST_RATE], donors_last)


def _is_module_or_holder(value: Any) -> bool:
    return is_torch_module(value) or holds_settings(value)


def _optimized(optimizer: Any, names: dict[int, str]) -> OptimizedParameters:
    """`names` has the name of each parameter by the parameter's id."""
    ids = [id(parameter) for parameter in parameters_of(optimizer)]
    positions = {parameter_id: position for position, parameter_id in enumerate(ids)}
    keys = getattr(optimizer, "state", {})
    return OptimizedParameters(
        names=[names.get(parameter_id) for parameter_id in ids],
        with_state=[positions[id(key)] for key in keys if id(key) in positions],
    )


def _scale_added_groups(
    optimizer: Any, built: Settings, factor: float, donors_last: Settings
) -> None:
    """The rates of the groups that the donor's loop has added change as the first group's does."""
    for key, value in _read_settings(optimizer).items():
        path = json.loads(key)
        is_a_rate = path[-1] in _RATE_KEYS and isinstance(value, float)
        if is_a_rate and key not in built and value == donors_last.get(key):
            _assign(_settings_root(optimizer), path, value * factor)


def _replayable_schedulers(holders: dict[str, Any]) -> dict[str, Any]:
    schedulers = {name: holder for name, holder in holders.items() if is_lr_scheduler(holder)}
    return lr_schedules.replayable(schedulers)


def _holders_of_another_class(holders: dict[str, Any], notes: SettingsNotes) -> dict[str, Any]:
    donors_classes = notes.get("kinds", {})
    return {
        name: holder
        for name, holder in holders.items()
        if name in donors_classes and donors_classes[name] != type(holder).__name__
    }


@contextmanager
def _ignoring_load_state_dict(holders: Iterable[Any]) -> Iterator[None]:
    holders = list(holders)
    for holder in holders:
        holder.load_state_dict = lambda state: None
    try:
        yield
    finally:
        for holder in holders:
            del holder.load_state_dict


def _enforce_minimum_rates(holders: Iterable[Any]) -> None:
    """A scaled rate may have fallen below the minimum of a `ReduceLROnPlateau`."""
    for holder in holders:
        if not hasattr(holder, "min_lrs"):
            continue
        for group, minimum in zip(holder.optimizer.param_groups, holder.min_lrs, strict=True):
            _assign(group, ["lr"], max(float(group["lr"]), minimum))


def _carry_over(path: list[Any], current: Any, old: Any, new: Any) -> Any:
    """Returns the new value of a setting that the donor built as `old` and moved to `current`."""
    are_numbers = all(isinstance(value, int | float) for value in (current, old, new))
    is_rate = are_numbers and not _RATE_KEYS.isdisjoint(path)
    if is_rate and old != 0 and current != old:
        return current / old * new
    return new


def _settings_root(holder: Any) -> dict[str, Any]:
    """Returns a dict through which a torch holder's settings can be read and changed."""
    if is_lr_scheduler(holder):
        return vars(holder)  # type: ignore[no-any-return]
    return {"param_groups": holder.param_groups, "defaults": getattr(holder, "defaults", {})}


def _read_settings(holder: Any) -> Settings:
    if estimators.is_estimator(holder):
        return estimators.describe(holder)
    settings: Settings = {}
    roots = _parts_with_settings(_settings_root(holder))
    for path, value in walk.walk(roots, lambda node: _parts_with_settings(node.value)):
        if isinstance(value, str | int | float | None):
            settings[json.dumps(path)] = value
        elif isinstance(value, numbers.Real) or getattr(value, "shape", None) == ():
            settings[json.dumps(path)] = float(value)
    return settings


def _parts_with_settings(value: Any) -> walk.Parts:
    if not isinstance(value, dict | list | tuple):
        return ()
    return [
        (key, part)
        for key, part in walk.items(value)
        if isinstance(key, str | int) and key not in _KEYS_WITHOUT_SETTINGS
    ]


def _assign(owner: Any, path: list[Any], value: Any) -> Any:
    """Set the value at a path of keys. Returns the owner, or its replacement if it is immutable."""
    if not path:
        is_tensor = hasattr(owner, "fill_")
        return owner.fill_(value) if is_tensor else value
    key, *rest = path
    return walk.with_part(owner, key, _assign(owner[key], rest, value))
