"""A place for a scheduler's caches of the view, which lasts as long as the run does."""

from __future__ import annotations

from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from budwood.core.view import RunView

T = TypeVar("T")

_CACHES: WeakKeyDictionary[RunView, dict[type, Any]] = WeakKeyDictionary()
"""One scheduler may serve several runs at once, so each run's view has caches of its own."""


def cache_of(run: RunView, kind: type[T]) -> T:
    """Return the run's one cache of this kind. A cache must hold no reference to `run`."""
    caches = _CACHES.setdefault(run, {})
    if kind not in caches:
        caches[kind] = kind()
    cache: T = caches[kind]
    return cache
