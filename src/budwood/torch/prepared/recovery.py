"""The way back, for the workers that are left when a worker is lost with its slice of a batch.

The loop's body belongs to the user, and cannot be run again for the missing slice alone. So the
workers let the body end, and rewind. If a rehearsal passes on all of them, they do only that batch
again. Otherwise they go back to their marks, which they take anew every so often.
"""

from __future__ import annotations

import math
import time
from typing import NoReturn

from budwood.torch.model_parts import ModelParts
from budwood.torch.prepared.rehearsal import BatchTop, Rehearsal
from budwood.torch.prepared.sharing import Outcome
from budwood.torch.replicas import Replica
from budwood.trial.checkpointing.marks import Mark, expect_changes
from budwood.trial.session import Session

CANNOT_REWIND = "a worker was lost with its slice of a batch, and the loop could not be rewound"
_USUAL_SHARE = 0.005
"""Taking marks may use this share of the training time."""
_SHARE_ONCE_NEEDED = 0.02
_EARLY_GROWTH = 8
"""A mark cannot undo the first change to an array, so a worker's first marks come sooner."""


class MarkingPace:
    """Says how often one worker takes its marks."""

    def __init__(self) -> None:
        self.has_needed_a_mark = False
        self._first_mark_at: float | None = None

    def next_mark_at(self, began: float, ended: float) -> float:
        """`began` and `ended` are the times of the latest mark."""
        if self._first_mark_at is None:
            self._first_mark_at = began
        share = _SHARE_ONCE_NEEDED if self.has_needed_a_mark else _USUAL_SHARE
        return began + min((ended - began) / share, _EARLY_GROWTH * (began - self._first_mark_at))


class Recovery:
    """Keeps the mark of one loop, and what a loss in the current batch has left to do.

    Attributes:
        is_needed: The body is going on with a result from part of the batch.
        rehearsal: This is None unless the loss was noticed where a rehearsal may pass.
    """

    def __init__(self, session: Session, pace: MarkingPace) -> None:
        self._pace = pace
        self._session = session
        self._parts = session.parts
        self.mark: Mark | None = None
        self._next_mark_at = 0.0
        self._do_marks_agree = False
        self.should_mark = True
        self.is_needed = False
        self.rehearsal: Rehearsal | None = None

    @property
    def is_mark_due(self) -> bool:
        return time.monotonic() >= self._next_mark_at

    def take_mark(self, model: ModelParts, is_at_a_position: bool) -> None:
        self.forget()
        self.should_mark = False
        self._next_mark_at = math.inf
        if not is_at_a_position or self._parts.finder.found is None:
            return
        began = time.monotonic()
        buffers = [buffer for module in model.modules for buffer in module.buffers()]
        expect_changes(self._parts, model.parameters + buffers)
        self.mark = Mark(self._parts)
        self._next_mark_at = self._pace.next_mark_at(began, time.monotonic())

    def forget(self) -> None:
        self.mark = None
        self.rehearsal = None

    def note_loss(self, do_marks_agree: bool) -> None:
        self.is_needed = True
        self._do_marks_agree = do_marks_agree
        if self.mark is None:
            self.give_up()

    def plan_rehearsal(self, top: BatchTop, outcome: Outcome, replica: Replica) -> None:
        """Call this from the first backward pass of the batch, after `note_loss`."""
        is_top_marked = top.mark.batch == self._parts.data_position.batches - 1
        # The gradient of an `Embedding` has been taken from it by now, and no mark can hold one.
        if (is_top_marked and self._do_marks_agree) or outcome.sums.embedding_gradients:
            return
        if self._parts.finder.found is not None:
            self.rehearsal = Rehearsal(self._parts, top, replica, outcome.sums)

    def all_agree(self, is_ready: bool) -> bool:
        """Returns whether all the workers are ready. They must all take the same way back."""
        communicator = self._session.strategy.communicator
        return communicator.run(lambda: all(communicator.gather("a rehearsal", is_ready)))

    def rewind_to_the_mark(self) -> None:
        if self.mark is not None and self.mark.batch < self._parts.data_position.batches - 1:
            self._pace.has_needed_a_mark = True
        if not (self._do_marks_agree and self.mark is not None and self.mark.rewind()):
            self.give_up()

    def end(self) -> None:
        self.is_needed = False
        self.rehearsal = None

    def give_up(self) -> NoReturn:
        """End the attempt. The job then goes on from its last checkpoint."""
        self._parts.exit_state.fail("lost", CANNOT_REWIND)
