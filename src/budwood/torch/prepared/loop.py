"""One loop over a prepared loader."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from itertools import count
from typing import Any

from budwood.torch.model_parts import ModelParts, parts_of
from budwood.torch.prepared.feeds import feed_of
from budwood.torch.prepared.fetching import Share, samples_to_load
from budwood.torch.prepared.loss_check import LossCheck
from budwood.torch.prepared.passes import Pass
from budwood.torch.prepared.recovery import CANNOT_REWIND, MarkingPace, Recovery
from budwood.torch.prepared.rehearsal import BatchTop, SharedPass, stamps_of
from budwood.torch.prepared.sharing import (
    BackwardHooks,
    Outcome,
    Slice,
    share_gradients,
    share_mean,
)
from budwood.torch.prepared.slice_metrics import warn_of_differences
from budwood.torch.replicas import Replica
from budwood.transport.communicator import GroupCommunicator
from budwood.trial import enumeration
from budwood.trial.session import Session
from budwood.trial.state import rng
from budwood.trial.step_loop import Phase
from budwood.validate import require_float

_WHOLE_BATCH = Share(0, 1)
_MEAN_OUTSIDE_A_BATCH = (
    "loader.mean() takes the mean over one batch, so call it inside the loop over the loader, and "
    "add up what it returns"
)
_TAKE_THE_MEAN = "add up loader.mean(loss) in place of loss.item()"
_NO_BACKWARD = (
    "a batch of a prepared loader ended with no backward(), so each worker has seen only its own "
    "slice of it. For validation, use a loader that is not prepared, or budwood.torch.evaluate"
)


class LoopForm(Enum):
    """How the function takes the batches."""

    PLAIN = auto()
    """A `for` statement takes them, with at most a progress bar in between."""
    ENUMERATED = auto()
    """The same, with one `enumerate` too."""
    OTHER = auto()
    """Something in between may keep a count, so the loop cannot go back or begin in its middle."""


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
    marking: MarkingPace = field(default_factory=MarkingPace)


class PreparedLoop:
    """Hands out this worker's slices of one pass, and shares the gradients that the body makes."""

    def __init__(
        self, session: Session, process: ProcessState, model: Any, loader: Any, form: LoopForm
    ) -> None:
        self._session = session
        self._parts = session.parts
        self._process = process
        self._model = model
        self._loader = loader
        self._form = form
        self._next_count: int | None = None
        """Under `enumerate`, the count that it would give to the next batch."""
        self._passes: dict[str, Pass] = session.parts.finder.own_state["passes"]
        self._key = ""
        self._step = 0
        self._feed = feed_of(loader, session.parts)
        self._hooks = BackwardHooks(self._on_gradients)
        self._open_batch = session.parts.open_batch
        self._recovery = Recovery(session, process.marking)
        self._top: BatchTop | None = None
        self._last_pass: SharedPass | None = None
        self._has_shared = False
        self._has_taken_a_mean = False
        self._is_weighed = False
        self._outer: PreparedLoop | None = None
        """The loop that was the newest when this one began."""
        self.is_running = False
        self._slice: Slice | None = None
        """The slice that the body is at, if other workers have the rest of the batch."""
        self.number = 0
        """The batch that the body is at, counted from the start of the pass."""

    def run(self) -> Iterator[Any]:
        replay = self._parts.replay
        hooks: Any = self._session.strategy
        if self._form is LoopForm.ENUMERATED:
            self._next_count = enumeration.read_count()
        is_plain = self._form is LoopForm.PLAIN or self._next_count is not None
        kind = "loop" if is_plain else "iterator"
        keys = (f"{self._feed.shape}, {kind} {number}" for number in count())
        self._key = next(key for key in keys if key not in self._process.open_passes)
        self._step = replay.steps_begun
        self._open_batch.close()
        if replay.enter_batches([self._key]) is None:
            return  # A replay passes over a loop that was finished before the checkpoint.
        self._process.open_passes.add(self._key)
        self._outer = self._process.newest
        self.is_running = True
        try:
            if not is_plain or self._parts.finder.found is None:
                replay.stop_recording()
            if replay.depth == 1:
                hooks.before_batches()
            self._session.strategy.before_backward()
            hooks.check_ranks_metrics = partial(
                warn_of_differences, self._session.warn, _TAKE_THE_MEAN
            )
            self._feed.open(self._key)
            if self._key not in self._passes:  # Otherwise a checkpoint holds a pass under way.
                self._passes[self._key] = self._feed.begin_pass()
            if self._next_count is not None:
                self._pass.setdefault("first_count", self._next_count)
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
        while self._feed.has_more(self._pass):
            if self._is_at_a_position:
                hooks.between_batches(self._pass["done"])
            is_shared = self._session.strategy.communicator.size > 1
            if is_shared and self._recovery.should_mark:
                self._recovery.take_mark(parts_of(self._model), self._is_at_a_position)
            items = self._feed.next_items(self._pass)
            if items is None:
                return
            self._count_batch()
            hooks.before_batch()
            if not is_shared:
                yield self._hand_out_whole(items)
                hooks.after_batch(items)
            elif (yield from self._share_out(items)):
                hooks.after_batch(items)

    def _count_batch(self) -> None:
        a_pass = self._pass
        self.number = a_pass["done"]
        a_pass["done"] += 1
        self._parts.data_position.batches += 1

    def _keep_enumerate_in_step(self) -> None:
        """The count is off if the pass has begun in its middle, or has gone back."""
        if self._next_count is None:
            return
        count = self._pass["first_count"] + self.number
        if count != self._next_count and not enumeration.set_count(count):
            self._recovery.give_up()
        self._next_count = count + 1

    def _hand_out_whole(self, items: list[Any]) -> Any:
        self._keep_enumerate_in_step()
        # A new worker is alone only until it has joined, which it does at its loop.
        if self._parts.loop.phase is not Phase.BEFORE_LOOP:
            self._process.share = _WHOLE_BATCH
        return self._feed.fetch(self._pass, self.number, _WHOLE_BATCH, items)

    def _share_out(self, items: list[Any]) -> Generator[Any, None, bool]:
        """Run the body until the batch is done. Returns False if the loop is back at its mark."""
        recovery = self._recovery
        while True:
            self._note_the_top()
            share = self._process.share
            yield self._hand_out(items, share)
            self._end_body()
            self._top = None  # It holds the mark, which may soon be replaced.
            if not recovery.is_needed:
                return True
            is_at_the_top = yield from self._rehearse(items, share)
            if not is_at_the_top:
                recovery.rewind_to_the_mark()
            recovery.end()
            self._follow_the_membership()
            if not is_at_the_top:
                return False

    def _note_the_top(self) -> None:
        model = parts_of(self._model)
        self._hooks.cover(model.parameters)
        mark = self._recovery.mark
        if mark is None:
            return
        if self._process.share is None:
            communicator = self._session.strategy.communicator
            replica = Replica(communicator, self._modules_of(model), model.parameters)
            self._last_pass = SharedPass.copied_from(model.parameters, replica)
        self._top = BatchTop(model.parameters, self._last_pass, mark)

    def _modules_of(self, model: ModelParts) -> list[Any]:
        """Returns the modules whose buffers the workers keep alike."""
        return [*model.modules, *self._session.tracked_modules()]

    def _rehearse(self, items: list[Any], share: Share | None) -> Generator[Any, None, bool]:
        """Returns True if every worker is now as good as at the top of the batch."""
        recovery = self._recovery
        rehearsal = recovery.rehearsal
        is_ready = rehearsal is not None and rehearsal.rewind()
        if not recovery.all_agree(is_ready):
            return False
        assert rehearsal is not None
        yield self._hand_out(items, share)
        self._end_body()
        return recovery.all_agree(rehearsal.has_passed and rehearsal.rewind())

    def _hand_out(self, items: list[Any], share: Share | None) -> Any:
        self._keep_enumerate_in_step()
        a_pass = self._pass
        own, own_items = samples_to_load(self._loader, items, share)
        mark = self._recovery.mark
        self._slice = Slice(
            batch_index=self._parts.data_position.batches - 1,
            batch_length=len(items),
            batch_digest=self._feed.digest(a_pass, items),
            samples=own,
            weight=own.stop - own.start,
            mark=mark.batch if mark else None,
            is_mark_due=self._recovery.is_mark_due,
        )
        self._has_shared = False
        self._has_taken_a_mean = False
        self._process.newest = self
        # The workers draw different amounts, which must not move the generators that they share.
        self._open_batch.close()
        reseed = self._open_batch.enter_context(rng.apart(a_pass["seed"]))
        reseed(self.number, own.start)
        if not self._process.has_checked_the_loss:
            self._process.has_checked_the_loss = True
            check = LossCheck(self._session.warn, lambda: self._is_weighed)
            self._open_batch.enter_context(check)
        return self._feed.fetch(a_pass, self.number, share, own_items)

    def weigh(self, weight: Any) -> None:
        """A worker that has only stand-ins for samples keeps its weight of zero."""
        self._is_weighed = True
        if self._slice is not None and self._slice.samples.stop > self._slice.samples.start:
            self._slice.weight = require_float("weight", float(weight), least=0)

    def mean(self, value: float) -> float:
        if not self.is_running:
            raise RuntimeError(_MEAN_OUTSIDE_A_BATCH)
        if self._slice is None or self._recovery.is_needed:
            return value
        mean, outcome = share_mean(self._session.strategy.communicator, self._slice, value)
        self._has_taken_a_mean = True
        self._take_up(outcome)
        if not outcome.is_whole:
            self._note_loss(outcome)
        return mean

    def _end_body(self) -> None:
        self._open_batch.close()
        has_met_the_others = self._has_shared or self._has_taken_a_mean
        if not (has_met_the_others or self._recovery.is_needed) and self._process.newest is self:
            self._session.warn(_NO_BACKWARD)
        self._slice = None

    def _on_gradients(self) -> None:
        if self._slice is None or self._process.newest is not self:
            return
        recovery = self._recovery
        if not recovery.is_needed:
            self._share_gradients(self._slice)
        elif recovery.rehearsal is not None and not self._has_shared:
            recovery.rehearsal.on_gradients()
        self._has_shared = True

    def _share_gradients(self, own: Slice) -> None:
        communicator = self._session.strategy.communicator
        assert isinstance(communicator, GroupCommunicator)
        model = parts_of(self._model)
        modules = self._modules_of(model)
        outcome = share_gradients(communicator, model, modules, own, self._on_loss)
        if outcome.is_whole:
            self._last_pass = SharedPass(outcome.sums, stamps_of(model.parameters))
        self._take_up(outcome)

    def _take_up(self, outcome: Outcome) -> None:
        self._recovery.should_mark = outcome.should_mark
        self._follow_the_membership()

    def _on_loss(self, outcome: Outcome, replica: Replica) -> None:
        self._note_loss(outcome)
        assert self._top is not None
        if not self._has_shared:
            self._recovery.plan_rehearsal(self._top, outcome, replica)

    def _note_loss(self, outcome: Outcome) -> None:
        if not self._is_at_a_position:
            self._recovery.give_up()
        self._recovery.note_loss(outcome.can_rewind)

    def _follow_the_membership(self) -> None:
        communicator = self._session.strategy.communicator
        self._process.share = Share(communicator.rank, communicator.size)

    def _close(self) -> None:
        parts = self._parts
        self.is_running = False
        self._open_batch.close()
        self._feed.close()
        self._hooks.remove()
        self._slice = None
        self._recovery.forget()
        self._last_pass = None
        self._top = None
        self._process.open_passes.discard(self._key)
        if self._process.newest is self:
            is_in_another = self._outer is not None and self._outer.is_running
            self._process.newest = self._outer if is_in_another else None
        self._outer = None
        if parts.is_in_forked_child:
            return
        self._passes.pop(self._key, None)
        if self._recovery.is_needed:  # The body has left the loop, with part of a batch done.
            parts.exit_state.note_fault("lost", CANNOT_REWIND)
        if self._step == parts.replay.steps_begun:
            parts.replay.leave_batches()
