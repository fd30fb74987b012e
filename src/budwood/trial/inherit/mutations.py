"""Noticing when state from another trial undoes the values in which this one differs from it."""

from __future__ import annotations

import numbers
import re
from collections.abc import Callable, Mapping
from itertools import islice
from typing import Any

from budwood.trial.inherit.optimizer_settings import holds_settings
from budwood.trial.state.walk import everywhere, walk

_MISFIT = re.compile(r"shape|size mismatch|(Missing|Unexpected) key|does not fit", re.IGNORECASE)
_MOST_VALUES = 2000
_A_TIMESTAMP = 1e9


def scalars(roots: Mapping[Any, Any], enter: Callable[[Any], bool] = everywhere) -> dict[str, Any]:
    """The numbers and texts under `roots`, and the shapes of its arrays and lists, by path."""
    found: dict[str, Any] = {}
    for path, value in walk({str(key): item for key, item in roots.items()}, enter):
        shape = getattr(value, "shape", None) if hasattr(type(value), "shape") else None
        if isinstance(value, str | int | float):
            found[path] = value
        elif isinstance(value, numbers.Real) or (shape == () and "float" in str(value.dtype)):
            found[path] = float(value.item() if shape == () else value)
        elif isinstance(shape, tuple):
            found[path] = list(shape)
        elif isinstance(value, list) and value and hasattr(value[0], "shape"):
            found[path] = [len(value)]
    return found


def as_built(roots: Mapping[str, Any]) -> dict[str, Any]:
    """The `scalars` of the objects given to `bw.steps`, less those that `Settings` looks after."""
    return dict(islice(scalars(roots, lambda v: not holds_settings(v)).items(), _MOST_VALUES))


class Mutations:
    def __init__(self, theirs: dict[str, Any], ours: dict[str, Any]) -> None:
        """Both are the `scalars` of a configuration."""
        self._changes = {
            name: (theirs[name], new) for name, new in ours.items() if theirs.get(name, new) != new
        }
        self._names = sorted({*self._changes, *(theirs.keys() ^ ours.keys())})

    def __bool__(self) -> bool:
        return bool(self._names)

    def overwritten(
        self, theirs: dict[str, Any], ours: dict[str, Any], after: dict[str, Any]
    ) -> str | None:
        """A warning, if what this trial built differently is the donor's after the restore."""
        for path, built in ours.items():
            now, old = after.get(path, built), theirs.get(path, built)
            if repr(built) in (repr(old), repr(now)):
                continue
            if isinstance(built, list) and now == old:
                raise ValueError(f"{path} has the shape {tuple(built)}, but was {tuple(now)}")
            # One that training has moved since may be a mere starting value, unless its name tells.
            named = [n for n in self._changes if n.rpartition(".")[2] == path.rpartition(".")[2]]
            is_time = isinstance(built, int | float) and built > _A_TIMESTAMP
            if named or (now == old and not is_time and "/" not in str(built)):
                return (
                    f"restoring the donor's state has overwritten {path}, which the new "
                    "configuration sets differently, so that change has no effect. Keep it out of "
                    "what is given to bw.steps, or set it inside the loop"
                )
        return None

    def brought_back(self, saved: Mapping[str, Any], config: Mapping[str, Any]) -> str | None:
        """A warning, if a checkpoint made by hand holds the donor's value and not the new one."""
        found = scalars(saved, lambda v: not (isinstance(v, dict) and v.keys() == config.keys()))
        floats = {
            value
            for path, value in found.items()
            if isinstance(value, float) and not re.search("initial_lr|base_lrs", path)
        }
        for name, (old, new) in self._changes.items():
            if isinstance(old, float) and old % 1 and old in floats and new not in floats:
                return (
                    f"its state still holds the donor's {name}, so changing that has no effect. "
                    "Set it again after the restore, or let bw.steps do the restoring"
                )
        return None

    def cure(self, error: BaseException) -> str | None:
        """What to do, if this looks like state that no longer fits."""
        if not self._names or not _MISFIT.search(str(error)):
            return None
        return (
            f"the state that it inherits does not fit its new {', '.join(self._names[:8])}. Give "
            "mutable=False to the values that decide a tensor's shape"
        )
