"""Bringing a framework's data loaders back to their place in an epoch.

A resumed trial fetches the epoch's finished batches once more, and drops them. Each fetch that
matters finds the random number generators (RNGs) as it did the first time. So samplers, streams,
worker processes and batches that were fetched ahead all end up as they were.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch

from budwood.integrations._attributes import ChangedAttributes
from budwood.trial.state import rng

T = TypeVar("T")
_PARTS_OF_A_LOADER = (
    "base_dataloader",
    "batch_sampler",
    "collate_fn",
    "dataset",
    "datasets",
    "sampler",
    "transform",
)
_SAMPLERS_THAT_DRAW_ONCE = frozenset(
    {
        "DistributedSampler",
        "LengthGroupedSampler",
        "RandomSampler",
        "SeedableRandomSampler",
        "SequentialSampler",
        "SubsetRandomSampler",
        "WeightedRandomSampler",
    }
)
_MOST_RNG_STATES = 64
"""Each state adds about 20 KB to a checkpoint."""
_LARGEST_DICT = 100
ORDER_IS_LOST = (
    "the training loader draws its order from the global random numbers all through the epoch, so "
    "the rest of the epoch had other samples. Give its sampler or data set a generator of its own"
)
WORKERS_ARE_LOST = (
    "persistent_workers=True keeps random numbers in the loader's processes, and those began anew. "
    "That matters if the data set draws any: then leave persistent_workers out"
)
ARRIVALS_ARE_LOST = (
    "with in_order=False the loader's batches come in another order each time, so the rest of the "
    "epoch may have repeated some and left others out. Leave that option out"
)


class LoaderState(ChangedAttributes):
    """The generators, counters and lists of indexes inside loaders, samplers and data sets."""

    def __init__(self, loaders: Sequence[Any]) -> None:
        owners: dict[str, Any] = {}
        for index, loader in enumerate(loaders):
            owners.update(_parts(f"loader[{index}]", loader, ancestors=()))
        super().__init__(owners)
        self.loaders = loaders

    def is_cache(self, value: Any) -> bool:
        """Samples that a data set keeps once it has loaded them do not belong in a checkpoint."""
        if isinstance(value, dict):
            return len(value) > _LARGEST_DICT or any(map(_is_a_sample, value.values()))
        if isinstance(value, list):
            return any(map(_is_a_sample, value))
        return bool(getattr(value, "ndim", 0) > 1)

    @property
    def has_persistent_workers(self) -> bool:
        return any(getattr(loader, "persistent_workers", False) for loader in self.loaders)

    @property
    def is_out_of_order(self) -> bool:
        """Whether a loader hands out the batch of whichever of its processes is done first."""
        return any(
            not getattr(loader, "in_order", True) and loader.num_workers > 1
            for loader in self.loaders
        )

    @property
    def is_order_drawn_once(self) -> bool:
        """Whether the first fetch of an epoch is known to settle the order of all its samples."""
        if len(self.loaders) != 1:
            return False  # A shorter loader begins again, and shuffles again, inside the epoch.
        batch_sampler: Any = getattr(self.loaders[0], "batch_sampler", None)
        if type(batch_sampler) is not torch.utils.data.BatchSampler:
            return False
        sampler_class = type(batch_sampler.sampler)
        library = sampler_class.__module__.partition(".")[0]
        is_a_librarys = library in ("torch", "accelerate", "transformers")
        return is_a_librarys and sampler_class.__name__ in _SAMPLERS_THAT_DRAW_ONCE


class DataPass:
    """One epoch's pass over the loaders. Make it just before the framework iterates over them."""

    def __init__(self, loaders: LoaderState, saved: Mapping[str, Any] | None = None) -> None:
        """With `saved`, this sets the RNGs and the loaders to what they were as that pass began."""
        if saved is not None:
            loaders.restore(saved["loaders"])
            rng.restore(saved["rng"])
        self._start = {"loaders": loaders.capture(), "rng": rng.capture()}
        self._is_order_drawn_once = loaders.is_order_drawn_once
        self._rng_before_fetch: dict[int, dict[str, Any]] = {}
        self.fetches = 0
        self.can_be_replayed = True

    def fetch(self, fetch: Callable[[], T]) -> T:
        index = self.fetches
        self.fetches += 1
        if not self.can_be_replayed:
            return fetch()
        states = self._rng_before_fetch
        states[index] = rng.capture()
        if self._is_order_drawn_once:
            # The first fetch draws the order, and the latest may have made a batch ahead of time.
            if index > 1:
                del states[index - 1]
            return fetch()
        fetched = fetch()
        if rng.capture() == states[index]:
            del states[index]
        self.can_be_replayed = len(states) <= _MOST_RNG_STATES
        return fetched

    def capture(self) -> dict[str, Any]:
        return {
            **self._start,
            "fetches": self.fetches,
            "rng_before_fetch": dict(self._rng_before_fetch),
            "can_be_replayed": self.can_be_replayed,
        }

    def replay(self, saved: Mapping[str, Any], fetch: Callable[[], object]) -> None:
        """Repeat the saved pass. `fetch` must go through this object's method of that name."""
        for index in range(saved["fetches"]):
            if index in saved["rng_before_fetch"]:
                rng.restore(saved["rng_before_fetch"][index])
            try:
                fetch()
            except StopIteration:
                return


def _parts(name: str, value: Any, ancestors: tuple[int, ...]) -> Iterator[tuple[str, Any]]:
    """Yield a loader or one of its parts, and the parts inside that, each with its name."""
    if not isinstance(getattr(value, "__dict__", None), dict) or id(value) in ancestors:
        return
    yield name, value
    ancestors = (*ancestors, id(value))
    for attribute in _PARTS_OF_A_LOADER:
        part = vars(value).get(attribute)
        if attribute == "datasets" and isinstance(part, list | tuple):
            for index, dataset in enumerate(part):
                yield from _parts(f"{name}.datasets[{index}]", dataset, ancestors)
        else:
            yield from _parts(f"{name}.{attribute}", part, ancestors)


def _is_a_sample(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_is_a_sample, value))
    is_a_number = getattr(value, "ndim", None) == 0
    return not (is_a_number or value is None or isinstance(value, int | float | str))
