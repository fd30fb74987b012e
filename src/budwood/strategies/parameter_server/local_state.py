"""The objects of `bw.steps` that the servers do not hold, and so each worker has its own of.

Those of rank 0 go to the sequencer at the end of each step, for checkpoints and for newcomers.
"""

from __future__ import annotations

import pickle
import zlib
from pathlib import Path
from typing import Any

from budwood.strategies.parameter_server.partition import ModelPartition, dumps
from budwood.trial.state import rng
from budwood.trial.state.objects import Objects


class LocalState:
    def __init__(self, objects: Objects, parts: ModelPartition) -> None:
        given = {name: value for name, value in objects.given.items() if name not in objects.paths}
        self._objects = Objects(given)
        self._objects.leave_out(parts.served)

    def capture(self) -> bytes:
        return dumps((*self._objects.capture(), rng.capture()))

    def restore(self, captured: bytes) -> dict[str, Any]:
        """Returns the random streams that came with it."""
        values, notes, random_streams = pickle.loads(captured)
        self._objects.restore(values, notes, Path(), set())
        return random_streams  # type: ignore[no-any-return]

    def checksums(self) -> dict[str, int]:
        values = self._objects.capture()[0].items()
        return {name: zlib.crc32(dumps(value)) for name, value in values if value is not None}
