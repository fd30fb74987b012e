"""The calls that the function makes in each step.

The first worker to come to a call opens it. Later ones share its work, or get its result.
"""

from __future__ import annotations

from dataclasses import dataclass

from budwood.errors import UnsupportedByParameterServer
from budwood.strategies.parameter_server.coordinator.scoring import Scoring
from budwood.strategies.parameter_server.coordinator.training import Training
from budwood.strategies.parameter_server.messages import (
    BEFORE,
    Request,
    SchedulerStep,
    Score,
    Train,
)

Work = Training | Scoring
_NAMES = {Train: "bw.batches", Score: "evaluate", SchedulerStep: "a scheduler's step"}


@dataclass
class Entry:
    what: Train | Score | SchedulerStep
    work: Work | None = None
    """None once it is finished."""
    result: bytes | None = None


def _describe(what: object) -> str:
    if not isinstance(what, Train | Score | SchedulerStep):
        return "the end of the step"
    return _NAMES[type(what)] + repr(what).removeprefix(type(what).__name__)


class CallLog:
    def __init__(self) -> None:
        self.step = BEFORE
        self._steps: dict[int, list[Entry]] = {BEFORE: []}

    @property
    def entries(self) -> list[Entry]:
        return self._steps[self.step]

    @property
    def work(self) -> Work | None:
        """That of the call which is open."""
        return self.entries[-1].work if self.entries else None

    def begin(self, step: int, still_needed: set[int]) -> None:
        """A step is remembered for as long as some worker is in it."""
        self._steps = {n: own for n, own in self._steps.items() if n in still_needed}
        self.step, self._steps[step] = step, []

    def is_late(self, request: Request) -> bool:
        """It is for a call that nobody made in a step that is over."""
        is_new = type(request.what) in _NAMES and request.call >= len(self._steps[request.step])
        return is_new and request.step != self.step

    def find(self, request: Request) -> Entry | None:
        """None if the request is for a call that nobody has made yet, or for none."""
        entries = self._steps[request.step]
        entry = entries[request.call] if request.call < len(entries) else None
        if self.is_late(request) or (entry is not None and entry.what != request.what):
            raise UnsupportedByParameterServer(
                f"one worker is at {_describe(request.what)}, where another was at "
                f"{_describe(entry and entry.what)}",
                "outside a batch, all must make the same calls of bw.batches, evaluate and a "
                "scheduler's step",
            )
        return entry
