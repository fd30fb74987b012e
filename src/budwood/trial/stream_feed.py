"""The batches of one loop over a stream, whose length is known only once a pass has ended."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from budwood.data.position import DataPosition, DataSetName
from budwood.data.sources import Source
from budwood.data.streams import Stream
from budwood.transport.communicator import Communicator
from budwood.trial.batch_loop import Batch, BatchRequest
from budwood.trial.loading import Loader
from budwood.trial.stream_reader import StreamBatcher, StreamReader


class _Window:
    """The samples of one batch, indexed by their positions in the pass."""

    def __init__(self, samples: list[Any], start: int) -> None:
        self._samples = samples
        self._start = start

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, position: int) -> Any:
        return self._samples[position - self._start]


class StreamFeed:
    """The feed for a stream. The ids of a batch are its samples' positions in the pass."""

    def __init__(
        self,
        request: BatchRequest,
        position: DataPosition,
        communicator: Communicator,
        report_inexact: Callable[[str], None],
    ) -> None:
        """`report_inexact` is told why the stream could not go on from its position."""
        stream = request.source
        assert isinstance(stream, Stream)
        self._request = request
        self._stream = stream
        self._position = position
        self._communicator = communicator
        self._begins_a_pass = request.count is None and request.is_plain_loop
        # A stream for validation is read in passes, and is often left out of some steps. With a
        # kind of its own, it does not take the place of a stream that goes on from step to step.
        way_of_reading = "passes" if self._begins_a_pass else "batches"
        self._kind = f"{way_of_reading} of {type(stream.data).__name__}"
        self.key = position.open(*self._name())
        self._batcher = StreamBatcher(
            stream,
            self.key,
            position,
            batch_size=request.batch_size,
            drop_last=request.drop_last,
            report_inexact=report_inexact,
        )

    def continue_pass(self) -> int:
        return 0

    def has_more(self, batches_done: int) -> bool:
        if self._request.count is not None:
            return batches_done < self._request.count
        return batches_done == 0 or self._batcher.cursor.offset > 0

    def next_batch(self, batches_done: int) -> Batch | None:
        batch = self._read_batch()
        is_pass_over = self._request.count is None and batches_done > 0
        if batch is None and not is_pass_over:
            return self._read_batch()
        return batch

    def close(self) -> None:
        """The reader stays open for the next loop."""

    def _name(self) -> DataSetName:
        return self._position.name_stream(self._stream.data, self._kind)

    def _read_batch(self) -> Batch | None:
        """Returns None if the pass has no further batch. The cursor is then at the next pass."""
        if not self._begins_a_pass:
            self._require_its_place()
        position = self._position
        cursor = self._batcher.cursor
        samples = self._batcher.read()
        if samples is None:
            return None

        source = Source(_Window(samples, cursor.offset), self._stream.collate)
        loader = Loader(source, self._communicator, 0, position.seed, self._request.batch_size)
        ids = np.arange(cursor.offset, cursor.offset + len(samples))
        batch = Batch(position.batches, cursor.epoch, ids, loader, self._communicator)
        batch._stream_checksum = self._batcher.reader().first_sample
        position.batches += 1
        return batch

    def _require_its_place(self) -> None:
        """This also gives the stream its place in each step that a kept iterator lasts into."""
        keys = {self.key, self._name().key}
        for key, known in self._position.streams.items():
            is_this_stream = (
                isinstance(known, StreamReader) and known.stream.data is self._stream.data
            )
            if is_this_stream and key.startswith(f"{self._kind}#"):
                keys.add(key)
        if len(keys) > 1:
            raise RuntimeError(
                f"{self._stream} has another place in this step than in the last. Streams of one "
                "class are told apart by the order in which a step first reads them: read them in "
                "the same order, and last those that some steps leave out"
            )
