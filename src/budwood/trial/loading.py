"""Loading a worker's slices of batches, with prefetching for data sets that are slow to read."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

from budwood.data.position import batch_part, part
from budwood.data.sources import Source
from budwood.system.forks import FORKS_CAN_RUN_ON
from budwood.transport.communicator import Communicator, has_own_process_group
from budwood.trial.state import rng

if TYPE_CHECKING:
    import numpy as np

_FEWEST_BATCHES_TO_PREFETCH = 8
"""Starting the prefetching processes takes longer than they save on fewer batches than this."""

UpcomingBatches = Callable[[], Iterator[tuple[int, "np.ndarray"]]]
"""Yields the index and the sample ids of each batch that is still to come."""


def pieces(samples: slice, size: int | None) -> list[slice]:
    """Split a slice of a batch into micro-batches of that size, or into one if `size` is None.

    Batch norm cannot train on one sample. So a last micro-batch of one sample takes a second
    sample from the micro-batch before it, if that leaves two there.
    """
    step = size or max(samples.stop - samples.start, 1)
    edges = [*range(samples.start, samples.stop, step), samples.stop]
    if step > 2 and len(edges) > 2 and edges[-1] - edges[-2] == 1:
        edges[-2] -= 1
    return [slice(start, stop) for start, stop in pairwise(edges)]


class _Split(NamedTuple):
    """The values that decide which slices of a batch this worker will ask for."""

    rank: int
    world_size: int
    micro_batch_size: int | None


class _PrefetchRequest(NamedTuple):
    """The slices of one batch that a prefetching process is to load."""

    batch_index: int
    ids: np.ndarray
    slices: list[slice]


class _PrefetchedBatch(NamedTuple):
    """The answer to a `_PrefetchRequest`."""

    batch_index: int
    samples: dict[tuple[int, int], Any]
    """The loaded samples, by the start and the stop of their slice."""


class _Slices:
    """Loads slices with RNGs of their own, so that augmentation is the same in any process.

    The prefetching processes use this as their data set.
    """

    def __init__(self, source: Source, seed: int) -> None:
        self._source = source
        self._seed = seed

    def load(self, batch_index: int, ids: np.ndarray, samples: slice) -> Any:
        with rng.apart(self._seed) as reseed:
            reseed(batch_index, samples.start)
            return self._source.load(ids[samples])

    def __getitem__(self, request: _PrefetchRequest) -> _PrefetchedBatch:
        loaded = {
            (samples.start, samples.stop): self.load(request.batch_index, request.ids, samples)
            for samples in request.slices
        }
        return _PrefetchedBatch(request.batch_index, loaded)


class Loader:
    """Loads this worker's samples for one loop over `bw.batches`.

    A checkpoint holds a loader if the user keeps a batch in the state. So `load` must go on
    working with only the attributes `_source` and `_slices`.
    """

    _prefetched: _PrefetchedBatch | None = None
    _batch_size: int | None = None
    """The length of a full batch, or None if short batches too are spread over all ranks."""

    def __init__(
        self,
        source: Source,
        communicator: Communicator,
        processes: int,
        seed: int,
        batch_size: int | None = None,
    ) -> None:
        """`processes` is the number of processes that prefetch, which needs torch and Linux."""
        # DDP averages over the ranks, so it needs samples on each of them.
        self._batch_size = None if has_own_process_group() else batch_size
        self._source = source
        self._communicator = communicator
        self._slices = _Slices(source, seed) if source.is_slow else None
        can_prefetch = source.is_slow and "torch" in sys.modules and FORKS_CAN_RUN_ON
        self._processes = processes if can_prefetch else 0
        self.micro_batch_size: int | None = None
        """The size that was used for the last batch, and so is likely for the next batches."""
        self._prefetcher: Iterator[_PrefetchedBatch] | None = None
        self._prefetchers_split: _Split | None = None

    def part(self, length: int, rank: int, size: int) -> slice:
        """Returns a rank's slice of a batch of that length."""
        if self._batch_size is None:
            return part(length, rank, size)
        return batch_part(length, rank, size, batch_size=self._batch_size)

    def look_ahead(self, upcoming: UpcomingBatches, batches_left: int) -> None:
        """Keep the prefetching going. Call this before each batch is handed out."""
        if self._processes == 0:
            return
        split = _Split(self._communicator.rank, self._communicator.size, self.micro_batch_size)
        if split != self._prefetchers_split:
            self.close()
            self._prefetchers_split = split
            if batches_left >= _FEWEST_BATCHES_TO_PREFETCH:
                self._prefetcher = self._start_prefetching(upcoming, split)
        if self._prefetcher is not None:
            self._prefetched = next(self._prefetcher)

    def _start_prefetching(
        self, upcoming: UpcomingBatches, split: _Split
    ) -> Iterator[_PrefetchedBatch]:
        import torch

        def slices(length: int) -> list[slice]:
            return pieces(self.part(length, split.rank, split.world_size), split.micro_batch_size)

        requests = (_PrefetchRequest(index, ids, slices(len(ids))) for index, ids in upcoming())
        data_loader = torch.utils.data.DataLoader(
            self._slices,
            batch_size=None,
            sampler=requests,
            collate_fn=_unchanged,
            num_workers=self._processes,
            multiprocessing_context="fork",
            # Without a generator of its own, the loader would draw from the RNG that ranks share.
            generator=torch.Generator(),
        )
        return iter(data_loader)  # type: ignore[no-any-return]

    def load(self, batch_index: int, ids: np.ndarray, samples: slice) -> Any:
        """Returns the data of `ids[samples]`."""
        if self._slices is None:
            return self._source.load(ids[samples])
        prefetched = self._prefetched
        key = samples.start, samples.stop
        if prefetched and prefetched.batch_index == batch_index and key in prefetched.samples:
            return prefetched.samples[key]
        return self._slices.load(batch_index, ids, samples)

    def close(self) -> None:
        """End the prefetching processes, which torch does when their iterator is dropped."""
        self._prefetcher = None


def _unchanged(value: Any) -> Any:
    return value
