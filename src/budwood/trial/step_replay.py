"""Where in its step a trial is, and how another process gets to the same place.

A position is a step, one of the Budwood calls in it, and a batch. A process that starts there runs
the step from its top. Calls that were finished do nothing but give their recorded results, and
at the position, the state is restored once more.
"""

from __future__ import annotations

import base64
import copy
import io
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from budwood.checkpoints.old_names import current_name
from budwood.data.position import DataPosition
from budwood.protocol.records import Scalar
from budwood.trial.state import rng

T = TypeVar("T")
_MOST_CALLS = 64
"""A step with more is entered only at its start: each costs a copy of the random streams."""


@dataclass
class MidStepState:
    streams: dict[str, Any]
    """As the step began, so that the code above the position draws what it drew."""
    calls: list[tuple[Any, dict[str, Any]]]
    """The result of each finished call, and the streams after it."""
    batch: int
    metrics: dict[str, Scalar]
    progress: Any = None
    """Under a parameter server, what is left of the call that is under way."""

    def dumps(self) -> str:
        import cloudpickle

        return base64.b64encode(cloudpickle.dumps(self)).decode()

    @staticmethod
    def loads(text: str) -> MidStepState:
        midway: MidStepState = _Old(io.BytesIO(base64.b64decode(text))).load()
        return midway


class _Old(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        servers = "budwood.strategies.parameter_server"
        module = {
            "budwood.trial.course": __name__,
            "budwood.servers.messages": f"{servers}.messages",
            "budwood.parallel.training": f"{servers}.coordinator.training",
        }.get(module, module)
        name = {"Midway": "MidStepState", "Tick": "SchedulerStep"}.get(name, name)
        return super().find_class(*current_name(module, name))


class StepReplay:
    def __init__(self, seed: int) -> None:
        self.ledger = DataPosition(seed)
        self.depth = 0
        """How many calls of `bw.batches` are under way."""
        self.steps = 0
        self._streams: dict[str, Any] | None = None
        """None if this step cannot be entered midway."""
        self._calls: list[tuple[Any, dict[str, Any]]] = []
        self._target: tuple[MidStepState, Callable[[], None]] | None = None

    @property
    def is_reentering(self) -> bool:
        return self._target is not None

    def aim_at(self, midway: MidStepState, arrive: Callable[[], None]) -> None:
        self._target = midway, arrive

    def begin_step(self, has_state: bool) -> None:
        # Taking the streams has a cost, which only a function that uses batches should pay.
        wanted = has_state and (self.steps == 0 or self.ledger.batches > 0)
        self.steps, self.depth, self._calls = self.steps + 1, 0, []
        self.ledger.next_step()
        if self._target is not None:
            rng.restore(self._target[0].streams)
        self._streams = rng.capture() if wanted else None

    def end_step(self) -> None:
        self._streams = None
        if self._target is not None:
            raise RuntimeError(_ASTRAY)

    def rule_out_midway(self) -> None:
        self._streams = None

    def _skip(self, midway: MidStepState) -> Any:
        self._calls.append(midway.calls[len(self._calls)])
        rng.restore(self._calls[-1][1])
        return self._calls[-1][0]

    def _finished(self, result: Any) -> None:
        if self._streams is not None and len(self._calls) < _MOST_CALLS:
            self._calls.append((result, rng.capture()))
        else:
            self._streams = None

    def recorded(self, call: Callable[[], T]) -> T:
        """The result of a collective call, which is not made again by one who starts after it."""
        if self._target is not None:
            if len(self._calls) == len(self._target[0].calls):
                raise RuntimeError(_ASTRAY)
            result: T = self._skip(self._target[0])
            return result
        result = call()
        if not self.depth:
            self._finished(copy.deepcopy(result) if self._streams else None)
        return result

    def enter(self) -> int | None:
        """A call of `bw.batches` begins. Returns the batches that it has done, or None for all."""
        done = 0
        if self._target is not None:
            midway, arrive = self._target
            if len(self._calls) < len(midway.calls):
                self._skip(midway)
                return None
            self._target, done = None, midway.batch
            arrive()
        self.depth += 1
        return done

    def leave(self) -> None:
        self.depth -= 1
        if not self.depth:
            self._finished(None)

    @property
    def has_position(self) -> bool:
        """Between two batches: whether another process could get here."""
        return self.depth == 1 and self._streams is not None

    def midway(self, batch: int, metrics: dict[str, Scalar]) -> MidStepState:
        assert self._streams is not None
        return MidStepState(self._streams, self._calls, batch, metrics)


_ASTRAY = (
    "the step was entered midway, and did not make the same calls of bw.batches and evaluate as "
    "it had the first time. Let them depend only on the step, and not on the state"
)
