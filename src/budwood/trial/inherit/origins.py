"""How much a trial takes from the checkpoint of `start_from`, which is called its origin.

A run has its own copy of that checkpoint, and the copy's id says what is taken from it. So a run
that is continued goes on as it began. A copy that does not give its whole state stands at step 0.
"""

from __future__ import annotations

import zlib
from typing import Literal

from msgspec.structs import replace

from budwood.protocol.commands import Launch
from budwood.protocol.records import COPIED_IN, CheckpointRecord, Heritage, Position

Inherit = Literal["state", "weights", "weights+optimizer"]
"""The values of the argument `inherit`."""

_ID_PREFIXES: dict[Inherit, str] = {
    "weights+optimizer": f"{COPIED_IN}optimizer-",
    "weights": f"{COPIED_IN}weights-",
    "state": COPIED_IN,
}
"""These are a format on disk. An id has the meaning of the first prefix that it begins with."""


def as_origin(copy: CheckpointRecord, inherit: Inherit) -> CheckpointRecord:
    """Returns the record of a run's copy of `start_from`, from which `inherit` is taken."""
    if inherit == "state":
        return copy
    return replace(
        copy,
        id=_ID_PREFIXES[inherit] + copy.id.removeprefix(COPIED_IN),
        position=Position(0),
        version=0,
        unsaved=(),
    )


def inherited_from(checkpoint_id: str) -> Inherit | None:
    """Returns what is taken from the checkpoint, or None if it is no copy of `start_from`."""
    for inherit, prefix in _ID_PREFIXES.items():
        if checkpoint_id.startswith(prefix):
            return inherit
    return None


def inherited_in(launch: Launch) -> Inherit | None:
    """Returns what an attempt takes from `start_from`, or None if it starts in another way."""
    return None if launch.checkpoint is None else inherited_from(launch.checkpoint.id)


def with_warm_start(launch: Launch) -> Launch:
    """Returns the launch as a warm start, if it takes only a part of `start_from`."""
    if launch.checkpoint is None or inherited_in(launch) in (None, "state"):
        return launch
    # The seed follows from the checkpoint, so that each update draws other random numbers.
    seed = launch.heritage.seed if launch.heritage else zlib.crc32(launch.checkpoint.id.encode())
    return replace(launch, heritage=Heritage("weights", seed))
