"""Recognising the objects of `bw.steps` that outlast a call of the function.

The graph of shared objects cannot show these, because they come from a cache that the function
fills, or because the search for state is switched off.
"""

from __future__ import annotations

from contextlib import suppress
from typing import Any
from weakref import WeakValueDictionary

from budwood.trial import once
from budwood.trial.state.objects import Objects

_named_by_earlier_calls: WeakValueDictionary[int, Any] = WeakValueDictionary()


def remember(objects: Objects) -> None:
    """A call of the function has ended. A later call in this process may name the same objects."""
    for _, value in objects.all_values():
        # A list or a dict has no weak reference, and a strong one would keep a model in memory.
        with suppress(TypeError):
            _named_by_earlier_calls[id(value)] = value


def lasting_ids(objects: Objects) -> set[int]:
    """Returns the ids of the objects that an earlier call named, or that `bw.once` keeps."""
    kept_ids = once.kept_ids()
    named_ids = (id(value) for _, value in objects.all_values())
    return {each for each in named_ids if each in kept_ids or each in _named_by_earlier_calls}
