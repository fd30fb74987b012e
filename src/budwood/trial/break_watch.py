"""Saving the state at the moment that a `for` over `bw.steps` is left early.

Python closes an iterator at a `break` only if nothing else holds that iterator. If a variable does,
as after `bar = track(bw.steps(...))`, the function is traced as by a debugger, until it comes to a
line outside the loop.
"""

from __future__ import annotations

import sys
from types import FrameType

from budwood.trial.frames import LoopTracer, frame_of_the_for, is_iterator_held
from budwood.trial.parts import AttemptParts
from budwood.trial.step_loop import Phase
from budwood.trial.strategy import Strategy

_SECOND_LOOP = (
    "a loop over bw.steps was left, and a later loop takes up its steps. A trial that is paused or "
    "killed resumes in the first of those loops, whichever loop it was in. Use one loop, and "
    "branch on its step"
)


class BreakWatch:
    """Saves the open step when its `for` is left, and takes that back if the steps go on.

    The loop itself stays open, since the function may still take its next step by other means.
    """

    def __init__(self, parts: AttemptParts, strategy: Strategy) -> None:
        self._parts = parts
        self._strategy = strategy
        self._is_in_a_for = False
        self._tracer: LoopTracer | None = None
        self.is_left = False

    def begin(self, caller: FrameType) -> None:
        """An iterator gives its first step. `caller` is the frame that has asked for the step."""
        self.close()
        frame = frame_of_the_for(caller)
        self._is_in_a_for = frame is not None
        # A debugger keeps its own trace function. The state is then saved as the function returns.
        if frame is not None and is_iterator_held(frame) and sys.gettrace() is None:
            self._tracer = LoopTracer(frame, self.leave)

    def leave(self) -> None:
        self.close()
        parts = self._parts
        if self.is_left or not self._is_in_a_for:
            return
        if parts.loop.phase is not Phase.IN_LOOP or parts.is_in_forked_child:
            return
        self.is_left = True
        parts.replay.stop_recording()  # Batches after the loop must not be saved as its own.
        if self._strategy.rank == 0:
            parts.policy.save_provisionally()
        else:
            self._strategy.offer_state()

    def come_back(self) -> None:
        self.is_left = False
        self._is_in_a_for = False
        self._parts.policy.take_back_provisional_save()
        self._parts.driver.warn(_SECOND_LOOP)

    def close(self) -> None:
        if self._tracer is not None:
            self._tracer.stop()
            self._tracer = None
