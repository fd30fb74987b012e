"""What a checkpoint holds of found state. This module is cheap to import, unlike its neighbours."""

from __future__ import annotations

from collections.abc import Container
from typing import TypedDict

from msgspec import Struct

from budwood.checkpoints.writer import ARRAY_NOTE_PREFIX
from budwood.trial.inherit.mutations import NO_MUTATIONS, Mutations

FOUND_VALUE = f"{ARRAY_NOTE_PREFIX}found"
"""The name of the value that holds the changes."""
VERSION = 1


class FoundNotes(TypedDict):
    """The facts about a checkpoint's found state. The keys are the format on disk."""

    version: int
    names: list[str]
    """The variables in which changes were found, apart from the named objects."""
    unsaved: list[str]
    """The variables that have changed, and could not be saved."""
    rebound: list[str]
    """The names given to `bw.steps` whose variables hold other objects by now."""
    lossy: list[str]
    """The names given to `bw.steps` whose saved values cannot be trained any further."""
    data: dict[str, list[int]]
    """The `DataDigests` of what the loop has left unchanged."""
    seed: int
    """The seed of torch's global RNG as the loop began."""
    lines: list[tuple[str, int]]
    """In mid-step: the key of each frame, and its line counted from the top of its function."""
    next_hook: int
    """The id that torch would give to the next hook."""


class Source(Struct, frozen=True):
    """Whose state is being restored, which decides how much of it this process takes."""

    is_own: bool = True
    """The state is this trial's own, and not that of a donor or of `start_from`."""
    is_from_another_rank: bool = False
    has_unseeded_stream: bool = False
    """Torch's RNG differs by rank only because the function has left the seed to Budwood."""
    is_from_a_peer: bool = False
    """The state comes from a running worker of the group, and not from a checkpoint."""
    takes_private: bool = True
    rebuilds_the_same_data: bool = False
    """The code above the loop has run just as it did for the process that saved the state."""
    mutations: Mutations = NO_MUTATIONS
    borrowed_names: Container[str] = ()
    """The named values whose arrays must be copied before they are kept."""


class CannotSaveMidStep(Exception):
    """The state between two batches cannot be saved exactly, so the step's end must do."""
