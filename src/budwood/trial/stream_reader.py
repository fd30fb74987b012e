"""Reading a stream so that any process can go on from the same sample.

Every rank reads the whole stream, so a position is the same for any number of workers.
"""

from __future__ import annotations

import base64
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import cloudpickle

from budwood.data.checksums import checksum_of_sample
from budwood.data.position import Cursor, StreamBookmark
from budwood.data.streams import Stream
from budwood.trial.state import rng

_END = object()
_OTHER_SAMPLES = (
    "{stream} does not give the samples that it gave before, so the trial cannot go on exactly "
    "from sample {offset:,}. Let its order depend only on a fixed seed and on set_epoch(epoch), or "
    "give it state_dict and load_state_dict"
)


class StreamReader:
    """One process's iterator over a stream. It lasts from one loop over batches to the next."""

    def __init__(
        self,
        stream: Stream,
        key: str,
        trial_seed: int,
        bookmark: StreamBookmark | None,
        report_inexact: Callable[[str], None],
    ) -> None:
        """`bookmark` is what another reader has noted of the same stream."""
        self.stream = stream
        self._key_number = zlib.crc32(key.encode())
        self._trial_seed = trial_seed
        self._report_inexact = report_inexact
        self._seed = bookmark.seed if bookmark else trial_seed
        self._first_sample = bookmark.first_sample if bookmark else None
        self._unloaded_state = bookmark.own_state if bookmark else None
        self._iterator: Iterator[Any] | None = None
        self._cursor = Cursor()
        """The position of the iterator."""

    @property
    def first_sample(self) -> int | None:
        """The checksum of the first sample of the current pass."""
        return self._first_sample

    def bookmark(self) -> StreamBookmark:
        own_state = self._unloaded_state
        if self._iterator is not None and self.stream.keeps_its_position:
            own_state = base64.b64encode(cloudpickle.dumps(self.stream.state())).decode()
        return StreamBookmark(self._seed, self._first_sample, own_state)

    def read(self, cursor: Cursor, count: int) -> list[Any]:
        """Returns the samples from the cursor on. There are fewer than `count` if the pass ends."""
        is_open = self._iterator is not None and cursor == self._cursor
        if not is_open and cursor.offset == 0:
            self._seed = self._trial_seed
        samples: list[Any] = []
        with rng.apart(self._seed) as reseed:
            if not is_open:
                self._open_at(cursor, reseed)
            while len(samples) < count and (sample := self._next(reseed)) is not _END:
                samples.append(sample)
        return samples

    def _open_at(self, cursor: Cursor, reseed: Callable[..., None]) -> None:
        state = None
        if self._unloaded_state and cursor.offset > 0 and self.stream.keeps_its_position:
            state = cloudpickle.loads(base64.b64decode(self._unloaded_state))
        self._unloaded_state = None
        reseed(self._key_number, cursor.epoch)
        self._iterator = self.stream.open(cursor.epoch, state)
        if state is not None:
            self._cursor = cursor
            return
        self._cursor = Cursor(cursor.epoch, 0)
        if cursor.offset > 0:
            self._skip_to(cursor, reseed)

    def _skip_to(self, cursor: Cursor, reseed: Callable[..., None]) -> None:
        first_sample_before = self._first_sample
        while self._cursor != cursor and self._next(reseed) is not _END:
            pass
        if self._cursor != cursor or self._first_sample != first_sample_before:
            self._report_inexact(_OTHER_SAMPLES.format(stream=self.stream, offset=cursor.offset))

    def _next(self, reseed: Callable[..., None]) -> Any:
        """Each sample has its own random draws, so they are the same for any size of batch."""
        if self._iterator is None:
            return _END
        epoch, offset = self._cursor
        reseed(self._key_number, epoch, offset)
        sample = next(self._iterator, _END)
        if sample is _END:
            self._iterator = None
            return _END
        if offset == 0:
            self._first_sample = checksum_of_sample(sample)
        self._cursor = Cursor(epoch, offset + 1)
        return sample
