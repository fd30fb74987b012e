"""Loading a worker's slices of a pass, with the settings of the user's loader."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data._utils.pin_memory import pin_memory

from budwood.data.position import batch_part
from budwood.torch.prepared.passes import Pass, ids_of
from budwood.trial.state import rng

_FEWEST_STAND_INS = 2
"""Batch norm refuses to train on fewer samples."""


class Share(NamedTuple):
    """Which slice of each batch a worker takes."""

    rank: int
    size: int


def samples_to_load(loader: Any, ids: list[Any], share: Share | None) -> tuple[slice, list[Any]]:
    """Returns the worker's slice, and the samples that it runs the loop's body on.

    A worker with an empty slice must still run the body, so it gets samples that do not count.
    """
    own = slice(0, 0)
    if share is not None:
        own = batch_part(len(ids), share.rank, share.size, batch_size=loader.batch_size)
    return own, ids[own] or ids[:_FEWEST_STAND_INS]


def _collated(dataset: Any, collate: Any, ids: list[Any]) -> Any:
    if getattr(dataset, "__getitems__", None):
        return collate(dataset.__getitems__(ids))
    return collate([dataset[index] for index in ids])


class _Slices:
    """The data set of the loader's worker processes, whose items are whole slices.

    Each slice has a seed of its own, so that its augmentation is the same after a restart.
    """

    def __init__(self, dataset: Any, collate: Any) -> None:
        self._dataset = dataset
        self._collate = collate

    def __getitem__(self, request: tuple[int, list[Any]]) -> Any:
        seed, ids = request
        rng.seed(seed, gpus=False)
        return _collated(self._dataset, self._collate, ids)


class _StartWorker:
    """Calls the user's `worker_init_fn`, which expects to find its own data set."""

    def __init__(self, init: Any) -> None:
        self._init = init

    def __call__(self, worker_id: int) -> None:
        info: Any = torch.utils.data.get_worker_info()
        object.__setattr__(info, "dataset", info.dataset._dataset)
        if self._init is not None:
            self._init(worker_id)


class Fetcher:
    """Loads one slice after another. It starts its processes anew if the order of them breaks."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._pins = bool(loader.pin_memory) and torch.cuda.is_available()
        self._ahead: Iterator[Any] | None = None
        self._expected: tuple[int, int, Share | None] | None = None

    def fetch(self, a_pass: Pass, number: int, share: Share | None, ids: list[Any]) -> Any:
        loader = self._loader
        if loader.num_workers == 0:
            return self._pinned(_collated(loader.dataset, loader.collate_fn, ids))
        if self._ahead is None or self._expected != (a_pass["seed"], number, share):
            self._ahead = self._start(a_pass, number, share)
        self._expected = (a_pass["seed"], number + 1, share)
        return next(self._ahead)

    def _pinned(self, data: Any) -> Any:
        return pin_memory(data) if self._pins else data

    def _start(self, a_pass: Pass, first: int, share: Share | None) -> Iterator[Any]:
        loader = self._loader

        def requests() -> Iterator[tuple[int, list[Any]]]:
            for number in range(first, len(a_pass["ends"])):
                own, ids = samples_to_load(loader, ids_of(a_pass, number), share)
                yield hash((a_pass["seed"], number, own.start)) % 2**32, ids

        self.close()
        processes = torch.utils.data.DataLoader(
            _Slices(loader.dataset, loader.collate_fn),
            batch_size=None,
            sampler=requests(),
            collate_fn=_unchanged,
            num_workers=loader.num_workers,
            pin_memory=self._pins,
            timeout=loader.timeout,
            worker_init_fn=_StartWorker(loader.worker_init_fn),
            multiprocessing_context=loader.multiprocessing_context,
            prefetch_factor=loader.prefetch_factor,
            generator=torch.Generator().manual_seed(a_pass["seed"]),
        )
        return iter(processes)  # type: ignore[no-any-return]

    def close(self) -> None:
        """End the processes, which torch does when their iterator is dropped."""
        self._ahead = None


def _unchanged(value: Any) -> Any:
    return value
