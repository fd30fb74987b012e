"""Making a framework's loader give whole batches, of which each worker loads only its slice."""

from __future__ import annotations

import copy
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader
from torch.utils.data._utils.pin_memory import pin_memory

from budwood.data.checksums import checksum_of_sample
from budwood.torch.prepared.fetching import Fetcher, Share, samples_to_load
from budwood.torch.prepared.passes import (
    Pass,
    begin_pass,
    can_draw_order,
    draw_seed,
    has_own_iteration,
    ids_of,
)
from budwood.trial.state import rng

_NEEDS = "on several workers, Budwood gives each worker a slice of each batch. For that, "
_Load = Callable[[Share, list[Any]], Any]
"""Takes a worker's share and the items of its slice, and returns the collated samples."""


class WholeBatch:
    """The batch of all the workers together. Its items are indexes, or else the samples."""

    def __init__(
        self, loader: Any, items: list[Any], load: _Load, *, seed: int, digest: int
    ) -> None:
        self._loader = loader
        self._items = items
        self._load = load
        self.seed = seed
        """Each batch has another seed, from which the random numbers of its slices are drawn."""
        self.digest = digest
        """Workers whose loaders have given the same batch have the same digest."""
        self.length = len(items)
        self._loaded: tuple[Share, Any] | None = None

    def part(self, share: Share) -> slice:
        return samples_to_load(self._loader, self._items, share)[0]

    def rows(self, share: Share) -> slice:
        """The samples that `load` gives. For an empty part, they are the first of the batch."""
        own, items = samples_to_load(self._loader, self._items, share)
        return own if own.stop > own.start else slice(0, len(items))

    def load(self, share: Share) -> Any:
        """Returns the collated samples of a share, and keeps them until `forget` is called."""
        if self._loaded is None or self._loaded[0] != share:
            own, items = samples_to_load(self._loader, self._items, share)
            with rng.apart(self.seed) as reseed:
                reseed(own.start)
                self._loaded = share, self._load(share, items)
        return self._loaded[1]

    def forget(self) -> None:
        self._loaded = None


def giving_whole_batches(loader: Any) -> Any:
    """Returns a copy of the loader that gives a `WholeBatch` in place of each of its batches."""
    _require_supported(loader)
    given = copy.copy(loader)
    vars(given)["_get_iterator"] = partial(_WholeBatches, loader)
    return given


def _require_supported(loader: Any) -> None:
    if not isinstance(loader, DataLoader) or has_own_iteration(loader):
        raise TypeError(
            f"{_NEEDS}the training data must come from a DataLoader that iterates as torch's own "
            f"does, not from a {type(loader).__name__}"
        )
    if loader.batch_sampler is None:
        raise ValueError(f"{_NEEDS}the training loader needs a batch_size or a batch_sampler")
    if getattr(loader.sampler, "num_replicas", 1) > 1:
        raise ValueError(
            f"{_NEEDS}leave the DistributedSampler out, and give the loader the batch size of all "
            "workers together"
        )


class _WholeBatches(Iterator[WholeBatch]):
    """Takes the place of a loader's iterator, and draws its random numbers at the same moments."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._seed = 0
        self._samples: Any = None
        """The iterator of a stream, or of a sampler whose order cannot be drawn ahead."""
        if can_draw_order(loader):
            self._seed = draw_seed(loader)
            self._batches = self._begin_indexes()
        else:
            uncollated = copy.copy(loader)
            vars(uncollated).pop("_get_iterator", None)
            vars(uncollated).update(collate_fn=list, pin_memory=False, _iterator=None)
            vars(uncollated)["in_order"] = True  # All the workers must get the same batch.
            self._samples = iter(uncollated)
            self._seed = self._samples._base_seed
            self._batches = self._batches_of_samples()

    def __next__(self) -> WholeBatch:
        return next(self._batches)

    def _reset(self, _: Any) -> None:
        """A loader with `persistent_workers` calls this for each later pass."""
        self._seed = hash((self._seed,)) % 2**63
        if self._samples is None:
            self._batches = self._begin_indexes()
        else:
            self._samples._reset(self._loader)
            self._batches = self._batches_of_samples()

    def _begin_indexes(self) -> Iterator[WholeBatch]:
        """Torch draws the order at once if it loads ahead, and else for the first batch."""
        loader = self._loader
        a_pass = begin_pass(loader, self._seed) if loader.num_workers else None
        return _batches_of_indexes(loader, self._seed, a_pass)

    def _batches_of_samples(self) -> Iterator[WholeBatch]:
        loader = self._loader
        for number, samples in enumerate(self._samples):
            seed = hash((self._seed, number))
            digest = checksum_of_sample(samples[0])
            yield WholeBatch(loader, samples, partial(_collate, loader), seed=seed, digest=digest)


def _batches_of_indexes(loader: Any, seed: int, a_pass: Pass | None) -> Iterator[WholeBatch]:
    a_pass = a_pass or begin_pass(loader, seed)
    fetcher = Fetcher(loader)
    for number in range(len(a_pass["ends"])):
        ids = ids_of(a_pass, number)
        load = partial(fetcher.fetch, a_pass, number)
        digest = zlib.crc32(repr(ids).encode())
        yield WholeBatch(loader, ids, load, seed=hash((seed, number)), digest=digest)


def _collate(loader: Any, _: Share, samples: list[Any]) -> Any:
    data = loader.collate_fn(samples)
    return pin_memory(data) if loader.pin_memory and torch.cuda.is_available() else data
