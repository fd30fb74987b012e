"""Reading a stream so that any process can go on from the same sample.

Every rank reads the whole stream, so a position is the same for any number of workers.
"""

from __future__ import annotations

import base64
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from budwood.checkpoints import pickling
from budwood.data.checksums import checksum_of_sample
from budwood.data.position import Cursor, DataPosition, StreamBookmark
from budwood.data.streams import Stream
from budwood.trial.state import rng

_END = object()
_OTHER_SAMPLES = (
    "{stream} does not give the samples that it gave before, so the trial cannot resume exactly "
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
            own_state = base64.b64encode(pickling.dumps(self.stream.state())).decode()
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
            state = pickling.loads(base64.b64decode(self._unloaded_state))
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


class StreamBatcher:
    """Cuts a stream into batches, and keeps the stream's cursor and reader in the data position."""

    def __init__(
        self,
        stream: Stream,
        key: str,
        position: DataPosition,
        *,
        batch_size: int,
        drop_last: bool,
        report_inexact: Callable[[str], None],
    ) -> None:
        self.key = key
        self._stream = stream
        self._position = position
        self._batch_size = batch_size
        self._drop_last = drop_last
        self._report_inexact = report_inexact

    @property
    def cursor(self) -> Cursor:
        return self._position.cursors.get(self.key, Cursor())

    def read(self) -> list[Any] | None:
        """Returns None if the pass has no further batch. The cursor is then at the next pass."""
        cursor = self.cursor
        samples = self.reader().read(cursor, self._batch_size)
        is_whole = len(samples) == self._batch_size
        is_batch = is_whole or (bool(samples) and not self._drop_last)
        if not is_batch and cursor.offset == 0:
            raise ValueError(self._why_there_is_no_batch(len(samples), cursor.epoch))
        end = Cursor(cursor.epoch, cursor.offset + len(samples))
        self._position.cursors[self.key] = end if is_whole else Cursor(cursor.epoch + 1)
        return samples if is_batch else None

    def _why_there_is_no_batch(self, sample_count: int, epoch: int) -> str:
        if sample_count > 0:
            return (
                f"drop_last=True leaves no batch: batch_size is {self._batch_size:,}, and "
                f"{self._stream} has only {sample_count:,} samples. Lower batch_size, or leave "
                "drop_last out"
            )
        cure = ". Its __iter__ must begin anew once a pass has ended" if epoch > 0 else ""
        return f"{self._stream} has no samples in epoch {epoch}{cure}"

    def reader(self) -> StreamReader:
        """A restore, or a stream that the function has made anew, needs a new reader."""
        position = self._position
        known = position.streams.get(self.key)
        if isinstance(known, StreamReader) and known.stream.data is self._stream.data:
            return known
        bookmark = known.bookmark() if known else None
        reader = StreamReader(self._stream, self.key, position.seed, bookmark, self._report_inexact)
        position.streams[self.key] = reader
        return reader
