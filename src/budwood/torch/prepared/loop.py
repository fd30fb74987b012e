"""One loop over a prepared loader.

The loop's body belongs to the user, and cannot be run again for the slice of a lost worker. So the
workers of a group each keep a *mark*: a copy of their state between two batches, which they take
anew every so often. After a loss they let the body end, rewind to the mark, and go on with new
slices.
"""

from __future__ import annotations

import math
import time
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from budwood.torch.model_parts import parts_of
from budwood.torch.prepared.fetching import Fetcher, Share, samples_to_load
from budwood.torch.prepared.loss_check import LossCheck
from budwood.torch.prepared.passes import Pass, begin_pass, ids_of
from budwood.torch.prepared.sharing import BackwardHooks, Slice, share_gradients
from budwood.transport.communicator import GroupCommunicator
from budwood.trial.checkpointing.marks import Mark
from budwood.trial.session import Session
from budwood.trial.state import rng
from budwood.trial.step_loop import Phase
from budwood.validate import require_float

_WHOLE_BATCH = Share(0, 1)
_MARKING_SHARE = 0.02
"""Taking marks may use this share of the training time."""
_CANNOT_REWIND = "a worker was lost with its slice of a batch, and the loop could not be rewound"
_NO_BACKWARD = (
    "a batch of a prepared loader ended with no backward(), so each worker has seen only its own "
    "slice of it. For validation, use a loader that is not prepared, or budwood.torch.evaluate"
)


@dataclass
class ProcessState:
    """What all the prepared loaders of one attempt share, and no checkpoint holds."""

    share: Share | None
    """This follows the membership of the last backward pass. A new worker has no slice at first."""
    open_passes: set[str] = field(default_factory=set)
    """The keys of the passes that a live iterator is taking."""
    newest: PreparedLoop | None = None
    """Of several loops under way, as with `zip`, only this one shares the gradients."""
    has_checked_the_loss: bool = False


class PreparedLoop:
    """Hands out this worker's slices of one pass, and shares the gradients that the body makes."""

    def __init__(
        self, session: Session, process: ProcessState, model: Any, loader: Any, is_plain: bool
    ) -> None:
        self._session = session
        self._parts = session.parts
        self._process = process
        self._model = model
        self._loader = loader
        self._is_plain = is_plain
        self._passes: dict[str, Pass] = session.parts.finder.own_state["passes"]
        self._key = ""
        self._step = 0
        self._fetcher = Fetcher(loader)
        self._hooks = BackwardHooks(self._on_gradients)
        self._open_batch = session.parts.open_batch
        self._mark: Mark | None = None
        self._marked_batch = 0
        self._next_mark_at = 0.0
        self._should_mark = True
        self._must_rewind = False
        self._has_shared = False
        self._is_weighed = False
        self._slice: Slice | None = None
        """The slice that the body is at, if other workers have the rest of the batch."""
        self.number = 0
        """The batch that the body is at, counted from the start of the pass."""

    def run(self) -> Iterator[Any]:
        replay = self._parts.replay
        hooks: Any = self._session.strategy
        loader = self._loader
        shape = f"{len(loader.dataset)} samples, {len(loader)} batches"
        kind = "loop" if self._is_plain else "iterator"
        keys = (f"{shape}, {kind} {number}" for number in count())
        self._key = next(key for key in keys if key not in self._process.open_passes)
        self._step = replay.steps_begun
        self._open_batch.close()
        if replay.enter_batches([self._key]) is None:
            return  # A replay passes over a loop that was finished before the checkpoint.
        self._process.open_passes.add(self._key)
        try:
            if not self._is_plain or self._parts.finder.found is None:
                replay.stop_recording()
            if replay.depth == 1:
                hooks.before_batches()
            self._session.strategy.before_backward()
            if self._key not in self._passes:  # Otherwise a checkpoint holds a pass under way.
                self._passes[self._key] = begin_pass(loader)
            yield from self._batches(hooks)
        finally:
            self._close()

    @property
    def _pass(self) -> Pass:
        """A restore puts another object in the place of the pass."""
        return self._passes[self._key]

    @property
    def _is_at_a_position(self) -> bool:
        replay = self._parts.replay
        return self._step == replay.steps_begun and replay.has_position

    def _batches(self, hooks: Any) -> Iterator[Any]:
        while self._pass["done"] < len(self._pass["ends"]):
            if self._is_at_a_position:
                hooks.between_batches(self._pass["done"])
            is_shared = self._session.strategy.communicator.size > 1
            if is_shared and self._should_mark:
                self._take_mark(hooks)
            ids = ids_of(self._pass, self._pass["done"])
            hooks.before_batch()
            yield self._hand_out(ids, is_shared)
            self._end_batch()
            if self._must_rewind:
                self._rewind()
            else:
                hooks.after_batch(ids)

    def _hand_out(self, ids: list[Any], is_shared: bool) -> Any:
        a_pass = self._pass
        position = self._parts.data_position
        self.number = a_pass["done"]
        a_pass["done"] += 1
        position.batches += 1
        if not is_shared:
            # A new worker is alone only until it has joined, which it does at its loop.
            if self._parts.loop.phase is not Phase.BEFORE_LOOP:
                self._process.share = _WHOLE_BATCH
            return self._fetcher.fetch(a_pass, self.number, _WHOLE_BATCH, ids)

        own, own_ids = samples_to_load(self._loader, ids, self._process.share)
        self._slice = Slice(
            batch_index=position.batches - 1,
            batch_length=len(ids),
            batch_digest=zlib.crc32(repr(ids).encode()),
            samples=own,
            weight=own.stop - own.start,
            mark=self._marked_batch if self._mark else None,
            is_mark_due=time.monotonic() >= self._next_mark_at,
        )
        self._has_shared = False
        self._process.newest = self
        self._hooks.cover(parts_of(self._model).parameters)
        # The workers draw different amounts, which must not move the generators that they share.
        self._open_batch.close()
        reseed = self._open_batch.enter_context(rng.apart(a_pass["seed"]))
        reseed(self.number, own.start)
        if not self._process.has_checked_the_loss:
            self._process.has_checked_the_loss = True
            check = LossCheck(self._session.warn, lambda: self._is_weighed)
            self._open_batch.enter_context(check)
        return self._fetcher.fetch(a_pass, self.number, self._process.share, own_ids)

    def weigh(self, weight: Any) -> None:
        """A worker that has only stand-ins for samples keeps its weight of zero."""
        self._is_weighed = True
        if self._slice is not None and self._slice.samples.stop > self._slice.samples.start:
            self._slice.weight = require_float("weight", float(weight), least=0)

    def _end_batch(self) -> None:
        if self._slice is None:
            return
        self._open_batch.close()
        if not self._has_shared and self._process.newest is self:
            self._session.warn(_NO_BACKWARD)
        self._slice = None

    def _on_gradients(self) -> None:
        if self._slice is None or self._must_rewind or self._process.newest is not self:
            return
        communicator = self._session.strategy.communicator
        assert isinstance(communicator, GroupCommunicator)
        model = parts_of(self._model)
        modules = [*model.modules, *self._session.tracked_modules()]
        outcome = share_gradients(communicator, model, modules, self._slice)
        self._has_shared = True
        self._should_mark = outcome.should_mark
        self._process.share = Share(communicator.rank, communicator.size)
        if outcome.is_whole:
            return
        if not (outcome.can_rewind and self._is_at_a_position):
            self._parts.exit_state.fail("lost", _CANNOT_REWIND)
        self._must_rewind = True

    def _take_mark(self, hooks: Any) -> None:
        self._should_mark = False
        self._mark = None
        self._next_mark_at = math.inf
        if not self._is_at_a_position:
            return
        began = time.monotonic()
        self._mark = Mark(self._parts, hooks.mid_step_state(self._pass["done"]))
        self._marked_batch = self._parts.data_position.batches
        self._next_mark_at = began + (time.monotonic() - began) / _MARKING_SHARE

    def _rewind(self) -> None:
        assert self._mark is not None
        if not self._mark.rewind():
            self._parts.exit_state.fail("lost", _CANNOT_REWIND)
        self._must_rewind = False

    def _close(self) -> None:
        parts = self._parts
        self._open_batch.close()
        self._fetcher.close()
        self._hooks.remove()
        self._slice = None
        self._mark = None
        self._process.open_passes.discard(self._key)
        if self._process.newest is self:
            self._process.newest = None
        if parts.is_in_forked_child:
            return
        self._passes.pop(self._key, None)
        if self._must_rewind:  # The body has left the loop, with an update from part of a batch.
            parts.exit_state.note_fault("lost", _CANNOT_REWIND)
        if self._step == parts.replay.steps_begun:
            parts.replay.leave_batches()
