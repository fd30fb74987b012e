"""A warm start: taking those of a donor's tensors whose names and shapes match."""

from __future__ import annotations

from collections.abc import Mapping, MutableMapping
from typing import Any

from budwood import limits
from budwood.trial.inherit import estimators
from budwood.trial.inherit.optimizer_settings import is_optimizer, is_scheduler
from budwood.trial.state.objects import ARRAY, STATE_DICT, is_a, kind_of
from budwood.trial.state.walk import parts


def _fits(ours: Any, theirs: Any) -> bool:
    """Whole numbers and single values are counters, settings or random states, and no weights."""
    if not (getattr(ours, "shape", ()) or getattr(ours, "requires_grad", False)):
        return False
    kinds = (str(getattr(value, "dtype", "")) for value in (ours, theirs))
    return all("float" in kind for kind in kinds) and tuple(ours.shape) == tuple(theirs.shape)


def take(roots: dict[str, Any], donor: Mapping[str, Any]) -> list[str]:
    """Change `roots` in place. Returns the names of what was taken."""
    taken: list[str] = []

    def merged(ours: Any, theirs: Any, name: str, in_place: bool, depth: int) -> Any:
        """`ours`, or what is to stand in its place."""
        is_plain_optimizer = isinstance(ours, Mapping) and "param_groups" in ours
        if is_optimizer(ours) or is_scheduler(ours) or is_plain_optimizer or depth > limits.NESTING:
            return ours
        kind, before = kind_of(ours), len(taken)
        if _fits(ours, theirs):
            taken.append(name)
            if not (in_place and kind is ARRAY):
                return theirs
            ARRAY.put(ours, theirs)
        elif estimators.is_estimator(ours):
            taken.extend([name] if estimators.take_weights(ours, theirs) else [])
        elif kind is STATE_DICT:
            given = theirs.state_dict() if kind_of(theirs) is STATE_DICT else theirs
            own = (
                ours.state_dict(keep_vars=True)
                if is_a(ours, "torch.nn", "Module")
                else ours.state_dict()
            )
            state = merged(own, given, name, False, depth + 1)
            if len(taken) > before:
                ours.load_state_dict(state)
            for prefix, layer in ours.named_modules() if is_a(ours, "torch.nn", "Module") else ():
                # An unbounded embedding fits whatever its number of rows.
                if hasattr(layer, "_take_rows") and layer._take_rows(given, prefix):
                    taken.append(f"{name}.{prefix}".rstrip("."))
        else:
            offered = dict(parts(theirs))
            for key, item in parts(ours):
                if key in offered:
                    new = merged(item, offered[key], f"{name}.{key}", in_place, depth + 1)
                    ours = ours if new is item else _with(ours, key, new)
        return ours

    for name, value in roots.items():
        if name in donor:
            merged(value, donor[name], name, True, 0)
    return taken


def _with(container: Any, key: Any, item: Any) -> Any:
    if isinstance(container, tuple):
        items = [item if index == key else old for index, old in enumerate(container)]
        return getattr(type(container), "_make", type(container))(items)
    if isinstance(container, MutableMapping | list):
        container[key] = item
    else:
        setattr(container, key, item)
    return container
