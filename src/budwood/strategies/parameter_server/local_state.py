"""The objects of `bw.steps` that the servers do not hold, such as a dict of counters.

Each worker has its own copy. The leader's copy goes to the coordinator at the end of each step,
for checkpoints and for new workers.
"""

from __future__ import annotations

import pickle
import zlib
from pathlib import Path
from typing import Any

from budwood.strategies.parameter_server.cpu_pickling import dumps
from budwood.strategies.parameter_server.partition import ModelPartition
from budwood.trial.state import rng
from budwood.trial.state.objects import Objects


class LocalState:
    """Moves those objects between a worker and the coordinator. Files are not among them."""

    def __init__(self, objects: Objects, partition: ModelPartition) -> None:
        given = {name: value for name, value in objects.given.items() if name not in objects.paths}
        self._objects = Objects(given)
        self._objects.leave_out(partition.served)

    def capture(self) -> bytes:
        values, notes = self._objects.capture()
        return dumps((values, notes, rng.capture()))

    def restore(self, captured: bytes) -> dict[str, Any]:
        """Restore the objects. Returns the RNG state that was captured with them."""
        values, notes, rng_state = pickle.loads(captured)
        self._objects.restore(values, notes, Path(), set())
        return dict(rng_state)

    def checksums(self) -> dict[str, int]:
        values, _ = self._objects.capture()
        return {
            name: zlib.crc32(dumps(value)) for name, value in values.items() if value is not None
        }
