"""Keeping the garbage collector from walking the same new objects again and again."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_OBJECTS_BETWEEN_COLLECTIONS = 100_000
_has_frozen_objects = False
"""This is remembered, as `gc.get_freeze_count` walks all the frozen objects to count them."""


def freeze() -> None:
    """Hide all existing objects from the collector, for the rest of this process's life."""
    global _has_frozen_objects
    gc.freeze()
    _has_frozen_objects = True


@contextmanager
def few_collections() -> Iterator[None]:
    """Collect seldom in a block that makes many lasting objects, as an import does."""
    usual = gc.get_threshold()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    raised = gc.get_threshold()
    try:
        yield
    finally:
        _move_to_oldest_generation()
        if gc.get_threshold() == raised:  # One of the user's modules may have set its own.
            gc.set_threshold(*usual)


def _move_to_oldest_generation() -> None:
    """Move the new objects with no walk through them, unless that would thaw frozen objects."""
    global _has_frozen_objects
    _has_frozen_objects = _has_frozen_objects or gc.get_freeze_count() > 0
    if not _has_frozen_objects:
        gc.freeze()
        gc.unfreeze()
