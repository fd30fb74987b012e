"""One loop over `bw.batches`, where every worker takes a slice of each batch."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

from budwood.data.position import Cursor, DataPosition
from budwood.data.sources import Source
from budwood.transport.communicator import Communicator
from budwood.trial.loading import Loader
from budwood.trial.step_replay import StepReplay

if TYPE_CHECKING:
    import numpy as np

    from budwood.data.streams import Stream


class Batch:
    """One global batch from `bw.batches`. `len(batch)` is its size over all the workers.

    Attributes:
        index: The number of the batch, counted over the whole trial.
        epoch: The number of the pass over the data to which the batch belongs.
        ids: The indexes of all the batch's samples.
    """

    _stream_checksum: int | None = None
    """For a batch of a stream, this differs between ranks whose streams give other samples."""

    def __init__(
        self,
        index: int,
        epoch: int,
        ids: np.ndarray,
        loader: Loader,
        communicator: Communicator,
        offset: int = 0,
    ) -> None:
        self.index = index
        self.epoch = epoch
        self.ids = ids
        self._loader = loader
        self._communicator = communicator
        self._loaded: dict[tuple[int, int], Any] = {}
        self._micro_batch: slice | None = None
        """The samples that the current call of `loss` is given."""
        self._backward_calls = 0
        self._offset = offset
        """Under a parameter server, this gives each gradient of an update its own random draws."""
        self._weight: float = len(ids)

    def __len__(self) -> int:
        return len(self.ids)

    def __repr__(self) -> str:
        return f"Batch(index={self.index}, epoch={self.epoch}, {len(self)} samples)"

    @property
    def part(self) -> slice:
        """The slice of the batch that this worker has.

        Inside the `loss` function of `budwood.torch.backward`, this is the slice that the function
        was given.
        """
        if self._micro_batch is not None:
            return self._micro_batch
        communicator = self._communicator
        if communicator.size > 1:
            communicator.has_given_a_slice = True
        return self._loader.part(len(self), communicator.rank, communicator.size)

    @property
    def data(self) -> Any:
        """This worker's samples, in the same form as the data that `bw.batches` was given."""
        samples = self.part
        key = samples.start, samples.stop
        if key not in self._loaded:
            self._loaded[key] = self._loader.load(self.index, self.ids, samples)
            if self._communicator.size > 1 and self._micro_batch is None:
                self._communicator.latest_slice = self._loaded[key]
        return self._loaded[key]

    @property
    def _was_used(self) -> bool:
        return bool(self._loaded) or self._backward_calls > 0


@dataclass(frozen=True)
class BatchRequest:
    """The arguments of `bw.batches`, and how the function takes the batches."""

    source: Source | Stream
    batch_size: int
    count: int | None
    shuffle: bool
    prefetch: int
    length: int | None
    """The batches of the whole loop. This is None for a pass over a stream."""
    is_plain_loop: bool
    """A `for` statement takes the batches, with nothing in between that counts them."""
    drop_last: bool = False
    open_feed: Callable[[BatchRequest, DataPosition, Communicator], Feed] | None = None
    """A stream needs this, as its samples cannot be read by their ids."""


class BatchHooks:
    """What a strategy does around the batches. Outside a run, nothing is done."""

    def before_batches(self) -> None:
        """A loop over batches begins that is inside no other one."""

    def between_batches(self, batches_done: int) -> None:
        """The one place in a step where the trial may be saved, ended, or joined by a worker."""

    def before_batch(self) -> None:
        """The loop's body is about to get a batch."""

    def after_batch(self, batch: Batch) -> None:
        """The loop's body has come to its end."""


class Feed(Protocol):
    """Makes the batches of one loop out of its data, and moves the data position past each."""

    key: str
    """The data's key in the data position."""

    def continue_pass(self) -> int:
        """Go on with the pass that is under way. Returns the batches that count as done."""

    def has_more(self, batches_done: int) -> bool:
        """Returns False once the loop is known to be over."""

    def next_batch(self, batches_done: int) -> Batch | None:
        """Returns None if the loop turns out to be over."""

    def close(self) -> None: ...


class BatchLoop:
    """Hands out the batches of one request, and calls the strategy's hooks around them."""

    def __init__(
        self,
        request: BatchRequest,
        position: DataPosition,
        replay: StepReplay,
        communicator: Communicator,
        hooks: BatchHooks,
    ) -> None:
        self._request = request
        self._position = position
        self._replay = replay
        self._hooks = hooks
        open_feed = request.open_feed or _IndexedFeed
        self._feed: Feed = open_feed(request, position, communicator)
        self._step = replay.steps_begun
        self._batches_done = 0

    def run(self) -> Iterator[Batch]:
        if not self._begin():
            return
        batch = None
        try:
            while self._feed.has_more(self._batches_done):
                if not self._request.is_plain_loop:
                    self._replay.stop_recording()
                if self._is_at_a_position(batch):
                    self._hooks.between_batches(self._batches_done)
                batch = self._feed.next_batch(self._batches_done)
                if batch is None:
                    return
                self._batches_done += 1
                self._hooks.before_batch()
                yield batch
                self._hooks.after_batch(batch)
        finally:
            self._feed.close()
            if self._is_in_its_first_step:
                self._replay.leave_batches()

    @property
    def _is_in_its_first_step(self) -> bool:
        """An iterator that the function keeps may outlive the step in which it began."""
        return self._step == self._replay.steps_begun

    def _begin(self) -> bool:
        """Find the first batch. Returns False if a replay is to pass over the whole loop."""
        request = self._request
        arguments = [self._feed.key, request.batch_size, request.length, request.shuffle]
        batches_done = self._replay.enter_batches(arguments)
        if batches_done is None:
            return False
        self._batches_done = batches_done
        if self._replay.depth == 1:
            self._hooks.before_batches()
        if self._request.count is not None:
            return True
        if not self._request.is_plain_loop:
            # An earlier process may have held this pass in an iterator, across several steps.
            self._batches_done = self._feed.continue_pass()
        elif batches_done == 0:
            self._position.begin_pass(self._feed.key)
        return True

    def _is_at_a_position(self, last_batch: Batch | None) -> bool:
        if last_batch is not None and not last_batch._was_used:
            return False  # The function collects its batches, and has not trained on them yet.
        return self._is_in_its_first_step and self._replay.has_position


class _IndexedFeed:
    """The feed for data whose samples can be read by their ids."""

    def __init__(
        self, request: BatchRequest, position: DataPosition, communicator: Communicator
    ) -> None:
        source = request.source
        assert isinstance(source, Source) and request.length is not None
        self._request = request
        self._loop_length = request.length
        self._data_length = source.length
        self._position = position
        self._communicator = communicator
        self.key = position.open(*position.name(source.identity, source.length, source.mark()))
        self._order = position.order(source.edges, request.shuffle)
        self._loader = Loader(
            source, communicator, request.prefetch, position.seed, request.batch_size
        )

    def continue_pass(self) -> int:
        start, end = self._rest_of_pass(self._cursor)
        return self._loop_length - math.ceil((end - start.offset) / self._request.batch_size)

    def has_more(self, batches_done: int) -> bool:
        return batches_done < self._loop_length

    def next_batch(self, batches_done: int) -> Batch:
        request = self._request
        batches_left = self._loop_length - batches_done
        self._loader.look_ahead(partial(self._upcoming, batches_left), batches_left)
        index, cursor = self._position.hand_out(
            self.key, request.batch_size, self._data_length, request.drop_last
        )
        return Batch(index, cursor.epoch, self._ids_at(cursor), self._loader, self._communicator)

    def close(self) -> None:
        self._loader.close()

    @property
    def _cursor(self) -> Cursor:
        return self._position.cursors.get(self.key, Cursor())

    def _rest_of_pass(self, cursor: Cursor) -> tuple[Cursor, int]:
        request = self._request
        return cursor.rest_of_pass(request.batch_size, self._data_length, request.drop_last)

    def _ids_at(self, cursor: Cursor) -> np.ndarray:
        positions = range(cursor.offset, cursor.offset + self._request.batch_size)
        return self._order.ids(cursor.epoch, positions)

    def _upcoming(self, count: int) -> Iterator[tuple[int, np.ndarray]]:
        """The index and the ids of each batch that is still to come, for prefetching."""
        cursor = self._cursor
        first = self._position.batches
        for index in range(first, first + count):
            start, end = self._rest_of_pass(cursor)
            yield index, self._ids_at(start)
            cursor = start.after(self._request.batch_size, end)
