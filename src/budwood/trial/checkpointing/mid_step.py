"""What a checkpoint that is taken between two batches notes of the step so far."""

from __future__ import annotations

import base64
from typing import Any, NamedTuple

from msgspec import Struct

from budwood.errors import StorageError
from budwood.protocol.records import Position, Scalar

_VERSION = 1


class FinishedCall(NamedTuple):
    """A call of `bw.batches`, `evaluate` or `bw.broadcast` that a replay does not make again."""

    result: Any
    rng_after: dict[str, Any]


class MidStepState(Struct):
    """All that another process needs, beside the objects, to get to the same batch."""

    rng_at_start: dict[str, Any]
    """The RNG state as the step began, so that a replay draws the same numbers."""
    calls: list[FinishedCall]
    batch: int
    """The batches that are done, of the call that is under way."""
    metrics: dict[str, Scalar]
    coordinator: dict[str, Any] | None = None
    """Under a parameter server: the coordinator's own account of the step, as JSON data."""
    batch_loop: list[Any] | None = None
    """The arguments of the call that is under way, which a replay must give again."""

    def position(self, step: int) -> Position:
        """Where in the trial this is, if it is inside that step."""
        return Position(step=step - 1, call=len(self.calls) + 1, batch=self.batch)

    def to_json_data(self) -> dict[str, Any]:
        """The keys are the format on disk. Only the results, which are the user's, are pickled."""
        calls = [{"result": _pickled(call.result), "rng": call.rng_after} for call in self.calls]
        return {
            "version": _VERSION,
            "rng": self.rng_at_start,
            "calls": calls,
            "batch": self.batch,
            "metrics": self.metrics,
            "coordinator": self.coordinator,
            "batch_loop": self.batch_loop,
        }

    @classmethod
    def from_json_data(cls, data: dict[str, Any]) -> MidStepState:
        if data["version"] > _VERSION:
            raise StorageError("a later Budwood saved this trial in mid-step: upgrade Budwood")
        calls = [FinishedCall(_unpickled(call["result"]), call["rng"]) for call in data["calls"]]
        return cls(
            data["rng"],
            calls,
            data["batch"],
            data["metrics"],
            data["coordinator"],
            data.get("batch_loop"),
        )


def _pickled(result: Any) -> str | None:
    if result is None:
        return None
    from budwood.checkpoints import pickling  # cloudpickle is slow to import.

    return base64.b64encode(pickling.dumps(result)).decode()


def _unpickled(text: str | None) -> Any:
    if text is None:
        return None
    from budwood.checkpoints import pickling  # cloudpickle is slow to import.

    return pickling.loads(base64.b64decode(text))
