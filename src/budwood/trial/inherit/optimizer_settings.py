"""Keeping a new configuration's settings when state comes from another trial.

An optimizer's state holds its learning rate, and an estimator's holds all of its parameters, so a
plain restore would bring the other trial's values back. So each checkpoint notes the settings
as they were built. Where the new trial built one differently, a rate is scaled by new/old, which
keeps its place in a schedule, and any other setting takes the new value.
"""

from __future__ import annotations

import json
import numbers
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypedDict

from budwood.trial.inherit import estimators, lr_schedules
from budwood.trial.state.objects import is_a
from budwood.trial.state.walk import parts, walk

_RATES = frozenset({"lr", "initial_lr", "max_lr", "min_lr", "base_lrs", "max_lrs", "_last_lr"})
_NO_SETTINGS = frozenset({"params", "param_names", "optimizer", "_schedulers"})
Values = dict[str, dict[str, Any]]
"""For the path of each holder of settings, their values by name."""


def is_optimizer(value: Any) -> bool:
    return not isinstance(value, type) and isinstance(getattr(value, "param_groups", None), list)


def is_scheduler(value: Any) -> bool:
    keeps_time = hasattr(value, "last_epoch") or hasattr(value, "_schedulers")
    return keeps_time and is_optimizer(getattr(value, "optimizer", None))


def holds_settings(value: Any) -> bool:
    return is_optimizer(value) or is_scheduler(value) or estimators.is_estimator(value)


def _holders(roots: dict[str, Any]) -> dict[str, Any]:
    def enter(value: Any) -> bool:
        return not (is_a(value, "torch.nn", "Module") or estimators.is_estimator(value))

    return {path: value for path, value in walk(roots, enter) if holds_settings(value)}


def _leaves(value: Any, path: tuple[Any, ...]) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict | list | tuple):
        for key, item in parts(value):
            if isinstance(key, str | int) and key not in _NO_SETTINGS:
                yield from _leaves(item, (*path, key))
    elif isinstance(value, str | int | float | None):
        yield json.dumps(path), value
    elif isinstance(value, numbers.Real) or getattr(value, "shape", None) == ():
        yield json.dumps(path), float(value)


def _top(holder: Any) -> dict[str, Any]:
    if is_scheduler(holder):
        return vars(holder)  # type: ignore[no-any-return]
    return {"param_groups": holder.param_groups, "defaults": getattr(holder, "defaults", {})}


def _read(holder: Any) -> dict[str, Any]:
    if estimators.is_estimator(holder):
        return estimators.describe(holder)
    return dict(_leaves(_top(holder), ()))


def _assigned(container: Any, path: list[Any], value: Any) -> Any:
    if not path:
        return container.fill_(value) if hasattr(container, "fill_") else value
    changed = list(container) if isinstance(container, tuple) else container
    changed[path[0]] = _assigned(container[path[0]], path[1:], value)
    return tuple(changed) if isinstance(container, tuple) else changed


class SettingsNotes(TypedDict, total=False):
    """What a checkpoint notes of its optimizers' settings. The keys are the format on disk."""

    settings: dict[str, Any]
    kinds: dict[str, str]
    reached: dict[str, Any]
    positions: dict[str, Any]


class OptimizerSettings:
    """The settings of the objects given to `bw.steps`, as this trial built them."""

    def __init__(self, roots: dict[str, Any]) -> None:
        self._roots, holders = roots, _holders(roots)
        self._built: Values = {path: _read(holder) for path, holder in holders.items()}
        self._advanced: dict[str, lr_schedules.Advanced] = {}
        self._parameters = {
            path: holder.get_params()
            for path, holder in holders.items()
            if estimators.is_estimator(holder)
        }

    def notes(self) -> SettingsNotes:
        """For a checkpoint."""
        holders = _holders(self._roots) if len(self._built) > len(self._parameters) else {}
        in_charge = _in_charge(holders).items()
        return {
            "settings": self._built,
            "kinds": {path: type(holder).__name__ for path, holder in holders.items()},
            "reached": {path: _read(holder) for path, holder in holders.items()},
            "positions": {path: lr_schedules.position(scheduler) for path, scheduler in in_charge},
        }

    @contextmanager
    def kept(self, notes: SettingsNotes, config_differs: bool) -> Iterator[None]:
        """Restore the checkpoint that has these notes inside this block."""
        holders = _holders(self._roots)
        differs = config_differs or json.dumps(notes.get("settings")) != json.dumps(self._built)
        for path, scheduler in _in_charge(holders).items() if differs else ():
            target = notes.get("positions", {}).get(path)
            if target is not None and path not in self._advanced:
                self._advanced[path] = lr_schedules.Advanced(scheduler, target)
        # The state of another kind of optimizer is of no use, so this one stays as it was built.
        kinds = notes.get("kinds", {})
        strangers = {
            p: h for p, h in holders.items() if kinds.get(p, type(h).__name__) != type(h).__name__
        }
        for stranger in strangers.values():
            stranger.load_state_dict = lambda state: None
        try:
            yield
        finally:
            for stranger in strangers.values():
                del stranger.load_state_dict
        holders = _holders(self._roots)
        for path in holders.keys() - strangers.keys():
            self._reapply(path, holders[path], notes)
        for path, advanced in self._advanced.items():
            advanced.put_into(holders[path])
        for plateau in (h for h in holders.values() if differs and hasattr(h, "min_lrs")):
            for group, floor in zip(plateau.optimizer.param_groups, plateau.min_lrs, strict=True):
                _assigned(group, ["lr"], max(float(group["lr"]), floor))

    def _reapply(self, path: str, holder: Any, notes: SettingsNotes) -> None:
        old, new = notes.get("settings", {}).get(path, {}), self._built.get(path, {})
        names = [name for name in new if name in old and old[name] != new[name]]
        if path in self._parameters:
            estimators.update(holder, {name: self._parameters[path][name] for name in names})
            return
        now, reached = _read(holder), notes.get("reached", {}).get(path, {})
        # One that differs from the donor's was not restored, or has been dealt with already.
        for name in (n for n in names if n in now and now[n] == reached.get(n, now[n])):
            value = _carried_over(json.loads(name), now[name], old[name], new[name])
            _assigned(_top(holder), json.loads(name), value)


def _carried_over(path: list[Any], now: Any, old: Any, new: Any) -> Any:
    is_rate = not _RATES.isdisjoint(path) and all(
        isinstance(value, int | float) for value in (now, old, new)
    )
    return now / old * new if is_rate and old and now != old else new


def _in_charge(holders: dict[str, Any]) -> dict[str, Any]:
    return lr_schedules.in_charge({path: h for path, h in holders.items() if is_scheduler(h)})
