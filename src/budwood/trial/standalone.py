"""What `bw.steps` and `bw.batches` do where there is no session.

That is plain Python, or a program that `budwood run` has started.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import count

from msgspec import Struct, field

from budwood.data.position import DataPosition
from budwood.transport.communicator import Communicator
from budwood.trial import program_client
from budwood.trial.batch_loop import Batch, BatchHooks, BatchLoop, BatchRequest
from budwood.trial.step_replay import StepReplay


class _Progress(Struct):
    """How far this process has got since its last call of `bw.steps`."""

    step: int = 0
    position: DataPosition = field(default_factory=lambda: DataPosition(0))
    replay: StepReplay = field(default_factory=StepReplay)


_progress = _Progress()


def current_step() -> int:
    return _progress.step


def steps(length: int, has_state: bool) -> Iterator[int]:
    global _progress
    _progress = _Progress()
    try:
        for step in _indexes(length, has_state):
            _progress.position.next_step()
            _progress.replay.begin_step(is_recorded=False)
            _progress.step = step
            yield step
    finally:
        _progress.step = 0


def _indexes(length: int, has_state: bool) -> Iterator[int]:
    if not program_client.is_open():
        yield from range(length)
        return
    program_client.ask("steps", length, has_state)
    for step in count():
        if not program_client.ask("next_step"):
            return
        yield step


def batches(request: BatchRequest) -> Iterator[Batch]:
    loop = BatchLoop(request, _progress.position, _progress.replay, Communicator(), BatchHooks())
    return loop.run()
