"""Keeping the garbage collector from walking the same new objects again and again."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_OBJECTS_BETWEEN_COLLECTIONS = 100_000


@contextmanager
def few_collections() -> Iterator[None]:
    """Collect seldom in a block that makes many lasting objects, as an import does."""
    usual = gc.get_threshold()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    raised = gc.get_threshold()
    try:
        yield
    finally:
        if gc.get_freeze_count() == 0:
            # This moves the new objects to the oldest generation, with no walk through them.
            gc.freeze()
            gc.unfreeze()
        if gc.get_threshold() == raised:  # One of the user's modules may have set its own.
            gc.set_threshold(*usual)
