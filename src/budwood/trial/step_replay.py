"""Starting a process in the middle of a step.

A position is a step, one of the Budwood calls in that step, and a batch of that call. A process
that starts at a position runs the step from its top. The calls before the position do nothing but
give their recorded results. At the position, the state is restored once more, which undoes
whatever the user's code has changed on the way.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from budwood.protocol.records import Scalar
from budwood.trial.checkpointing.mid_step import FinishedCall, MidStepState
from budwood.trial.state import rng

T = TypeVar("T")
_MOST_CALLS = 64
"""A step with more calls is entered only at its start, as each costs a copy of the RNG state."""
_DIFFERENT_CALLS = (
    "the step was entered midway, and did not make the same calls of bw.batches and evaluate as "
    "it had the first time. Let them depend only on the step, and not on the state"
)


class _Target(NamedTuple):
    """The position that a replay is to reach."""

    state: MidStepState
    on_arrival: Callable[[], None]


class StepReplay:
    """Records the calls of the current step, and replays those of a step that was saved midway."""

    def __init__(self) -> None:
        self.steps_begun = 0
        self.depth = 0
        """How many loops over `bw.batches` are under way."""
        self._rng_at_start: dict[str, Any] | None = None
        """The RNG state as the step began. It is None if the step cannot be entered midway."""
        self._calls: list[FinishedCall] = []
        self._batch_loop: list[Any] | None = None
        self._target: _Target | None = None

    @property
    def is_replaying(self) -> bool:
        return self._target is not None

    @property
    def has_position(self) -> bool:
        """Between two batches: whether another process could get to this very place."""
        return self.depth == 1 and self._rng_at_start is not None

    def replay_up_to(self, state: MidStepState, on_arrival: Callable[[], None]) -> None:
        """Make the next step a replay."""
        self._target = _Target(state, on_arrival)

    def begin_step(self, is_recorded: bool) -> None:
        self.steps_begun += 1
        self.depth = 0
        self._calls = []
        if self._target is not None:
            rng.restore(self._target.state.rng_at_start)
        self._rng_at_start = rng.capture() if is_recorded else None

    def end_step(self) -> None:
        self.stop_recording()
        if self._target is not None:
            raise RuntimeError(_DIFFERENT_CALLS)

    def stop_recording(self) -> None:
        """The rest of this step cannot be entered midway."""
        self._rng_at_start = None

    def run_collective(self, call: Callable[[], T]) -> T:
        """Make a call that all ranks share. A replay gives the recorded result instead."""
        if self._target is not None:
            if len(self._calls) == len(self._target.state.calls):
                raise RuntimeError(_DIFFERENT_CALLS)
            recorded: T = self._replay_call(self._target.state)
            return recorded
        result = call()
        if self.depth == 0:
            self._record_call(result)
        return result

    def enter_batches(self, arguments: list[Any]) -> int | None:
        """Begin a loop over `bw.batches`. Returns its finished batches, or None if it is over."""
        batches_done = 0
        if self._target is not None:
            state, on_arrival = self._target
            if len(self._calls) < len(state.calls):
                self._replay_call(state)
                return None
            if state.batch_loop not in (None, arguments):
                raise RuntimeError(_DIFFERENT_CALLS)
            on_arrival()
            self._target = None
            batches_done = state.batch
        self.depth += 1
        if self.depth == 1:
            self._batch_loop = arguments
        return batches_done

    def leave_batches(self) -> None:
        self.depth -= 1
        if self.depth == 0:
            self._record_call(None)

    def mid_step_state(self, batch: int, metrics: dict[str, Scalar]) -> MidStepState:
        assert self._rng_at_start is not None
        return MidStepState(
            self._rng_at_start, self._calls, batch, metrics, batch_loop=self._batch_loop
        )

    def _replay_call(self, state: MidStepState) -> Any:
        call = state.calls[len(self._calls)]
        self._calls.append(call)
        rng.restore(call.rng_after)
        return call.result

    def _record_call(self, result: Any) -> None:
        if self._rng_at_start is None or len(self._calls) >= _MOST_CALLS:
            self.stop_recording()
            return
        self._calls.append(FinishedCall(copy.deepcopy(result), rng.capture()))
