"""`bw.batches`: global batches, of which each worker takes a slice."""

from __future__ import annotations

import math
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from budwood.data.sources import Collate, Source
from budwood.data.streams import Stream, is_stream
from budwood.system.forks import FORKS_CAN_RUN_ON
from budwood.trial import calls, standalone
from budwood.trial.batch_loop import Batch, BatchRequest
from budwood.trial.frames import is_a_plain_loop
from budwood.trial.later_pythons import can_read_bytecode
from budwood.validate import require_bool, require_int


@dataclass(frozen=True, eq=False, repr=False)
class Batches:
    """What `bw.batches` returns. Each loop over it is a pass, or the next `count` batches."""

    _source: Source | Stream
    _size: int
    _count: int | None
    _shuffle: bool
    _prefetch: int
    _drop_last: bool = False

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("a pass over a stream has no len(): give bw.batches a count=")
        return self._length

    def __bool__(self) -> bool:
        return self._length != 0

    @property
    def _length(self) -> int | None:
        if self._count is not None or isinstance(self._source, Stream):
            return self._count
        if self._drop_last:
            return self._source.length // self._size
        return math.ceil(self._source.length / self._size)

    def __iter__(self) -> Iterator[Batch]:
        request = BatchRequest(
            source=self._source,
            batch_size=self._size,
            count=self._count,
            shuffle=self._shuffle,
            prefetch=self._prefetch,
            length=self._length,
            is_plain_loop=can_read_bytecode() and is_a_plain_loop(sys._getframe(1)),
            drop_last=self._drop_last,
        )
        return _iterate(request)


def _iterate(request: BatchRequest) -> Iterator[Batch]:
    session = calls.running_session("bw.batches")
    if isinstance(request.source, Stream):
        from budwood.trial.stream_feed import StreamFeed  # It is slow to import.

        report = warnings.warn if session is None else session.parts.driver.report_inexact
        request = replace(request, open_feed=partial(StreamFeed, report_inexact=report))
    if session is None:
        yield from standalone.batches(request)
    else:
        yield from session.strategy.batches(request)


def batches(
    data: Any,
    *,
    batch_size: int,
    count: int | None = None,
    shuffle: bool | None = None,
    collate: Collate | None = None,
    prefetch: int = 1,
    drop_last: bool = False,
) -> Batches:
    """Return an iterable of `bw.Batch` objects, which all the workers of a trial share.

    Each loop over the result makes one pass over the data. The order of the samples depends only on
    the trial's seed and the epoch, and not on the number of workers. The last batch of a pass may
    be smaller than the others.

    Args:
        data: An array or a tensor, a tuple or dict of these, a map-style data set, the result of
            `bw.records`, or a stream such as an iterable data set.
        batch_size: The size of the global batch, of which each worker gets a slice.
        count: If this is given, each loop takes the next `count` batches instead of one pass, and
            starts where the previous loop ended.
        shuffle: Whether to shuffle the samples. By default, a stream keeps its own order, and all
            other data is shuffled.
        collate: For a data set or a stream, a function that makes a batch from a list of samples.
        prefetch: For a map-style data set, the number of processes that load batches ahead.
            Prefetching needs torch and Linux.
        drop_last: If True, the last batch of a pass is left out if it is smaller than the others.

    >>> import budwood as bw
    >>> import numpy as np
    >>> [batch.data.tolist() for batch in bw.batches(np.arange(5), batch_size=2, shuffle=False)]
    [[0, 1], [2, 3], [4]]
    """
    if isinstance(data, Iterator) and not hasattr(data, "__getitem__"):
        raise TypeError(
            f"data must be able to begin a pass again, so not {type(data).__name__}. Give an "
            "object whose __iter__ makes the iterator, such as an IterableDataset"
        )
    source = Stream(data, collate) if is_stream(data) else Source(data, collate)
    batch_size = require_int("batch_size", batch_size, least=1)
    drop_last = require_bool("drop_last", drop_last)
    shuffle = isinstance(source, Source) if shuffle is None else require_bool("shuffle", shuffle)
    prefetch = require_int("prefetch", prefetch, least=0)
    if prefetch > 1 and isinstance(source, Source) and not FORKS_CAN_RUN_ON:
        warnings.warn(
            f"prefetch={prefetch} has no effect, as only Linux can safely fork the processes that "
            "load ahead. To load in other processes, give a DataLoader to budwood.torch.prepare",
            stacklevel=2,
        )
    if isinstance(source, Stream):
        _require_options_of_a_stream(source, shuffle, prefetch)
    elif drop_last and source.length < batch_size:
        raise ValueError(
            f"drop_last=True leaves no batch: batch_size is {batch_size:,}, and the data has only "
            f"{source.length:,} samples. Lower batch_size, or leave drop_last out"
        )
    return Batches(
        source,
        batch_size,
        None if count is None else require_int("count", count, least=0),
        shuffle,
        prefetch,
        drop_last,
    )


def _require_options_of_a_stream(stream: Stream, shuffle: bool, prefetch: int) -> None:
    if shuffle:
        raise ValueError(
            f"bw.batches cannot shuffle {stream}, which can only be read in order. Leave shuffle "
            "out, and let the stream shuffle itself, as with Hugging Face's .shuffle(seed=0)"
        )
    if prefetch > 1:
        raise ValueError(f"no process loads ahead from {stream}: leave prefetch={prefetch} out")
