"""The calls that the function makes in each step.

The first worker to come to a call opens it. Later workers share its work, or get its result.
"""

from __future__ import annotations

from dataclasses import dataclass

from budwood.errors import UnsupportedByParameterServer
from budwood.strategies.parameter_server.coordinator.scoring_work import ScoringWork
from budwood.strategies.parameter_server.coordinator.training_work import TrainingWork
from budwood.strategies.parameter_server.messages import (
    BEFORE_LOOP,
    BatchesCall,
    EvaluateCall,
    Request,
    SchedulerStep,
    SharedCall,
)

Work = TrainingWork | ScoringWork
_NAMES_FOR_USERS = {
    BatchesCall: "bw.batches",
    EvaluateCall: "evaluate",
    SchedulerStep: "a scheduler's step",
}


@dataclass
class LoggedCall:
    """A call that at least one worker has come to."""

    call: SharedCall
    work: Work | None = None
    """The jobs of the call. This is None once the call is finished."""
    result: bytes | None = None


class CallLog:
    """The calls of the current step, and of each earlier step that a slow worker is still in."""

    def __init__(self) -> None:
        self.step = BEFORE_LOOP
        self._calls_by_step: dict[int, list[LoggedCall]] = {BEFORE_LOOP: []}

    @property
    def calls(self) -> list[LoggedCall]:
        """The calls of the current step. Only the last one can be unfinished."""
        return self._calls_by_step[self.step]

    @property
    def open_work(self) -> Work | None:
        return self.calls[-1].work if self.calls else None

    @property
    def open_training(self) -> TrainingWork | None:
        work = self.open_work
        return work if isinstance(work, TrainingWork) else None

    def begin_step(self, step: int, steps_in_use: set[int]) -> None:
        logs = self._calls_by_step.items()
        self._calls_by_step = {earlier: calls for earlier, calls in logs if earlier in steps_in_use}
        self._calls_by_step[step] = []
        self.step = step

    def is_late(self, request: Request) -> bool:
        """Whether the request is for a call that no worker made in a step that is over."""
        if request.step == self.step or not isinstance(request.call, SharedCall):
            return False
        return request.call_number >= len(self._calls_by_step[request.step])

    def find(self, request: Request) -> LoggedCall | None:
        """Returns None if no worker has got this far. Raises if others made another call here."""
        calls = self._calls_by_step[request.step]
        if request.call_number >= len(calls):
            if self.is_late(request):
                raise _mismatch(request.call, None)
            return None
        logged = calls[request.call_number]
        if logged.call != request.call:
            raise _mismatch(request.call, logged.call)
        return logged


def _mismatch(call: object, call_of_others: object) -> UnsupportedByParameterServer:
    return UnsupportedByParameterServer(
        f"one worker is at {_describe(call)}, where another was at {_describe(call_of_others)}",
        "outside a batch, all must make the same calls of bw.batches, evaluate and a "
        "scheduler's step",
    )


def _describe(call: object) -> str:
    if not isinstance(call, SharedCall):
        return "the end of the step"
    arguments = repr(call).removeprefix(type(call).__name__)
    return _NAMES_FOR_USERS[type(call)] + arguments
