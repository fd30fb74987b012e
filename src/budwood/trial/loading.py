"""Loading a worker's slices of batches, ahead of time where that is slow."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from budwood.data.position import part
from budwood.data.sources import Source
from budwood.transport.communicator import Communicator
from budwood.trial.state import rng

if TYPE_CHECKING:
    import numpy as np

_WORTH_A_PROCESS = 8
"""Batches. For fewer, starting the helpers takes longer than they save."""
Request = tuple[int, "np.ndarray", list[slice]]


class _Slices:
    """What the helpers run. Random augmentation gives the same, whichever process does it."""

    def __init__(self, source: Source, seed: int) -> None:
        self._source, self._seed = source, seed

    def load(self, index: int, ids: np.ndarray, own: slice) -> Any:
        with rng.apart(self._seed) as seed_for:
            seed_for(index, own.start)
            return self._source.load(ids[own])

    def __getitem__(self, request: Request) -> Any:
        index, ids, pieces = request
        return index, {(own.start, own.stop): self.load(index, ids, own) for own in pieces}


def pieces(own: slice, size: int | None) -> list[slice]:
    """A slice in micro-batches."""
    step = size or max(own.stop - own.start, 1)
    return [slice(at, min(at + step, own.stop)) for at in range(own.start, own.stop, step)]


class Loader:
    def __init__(self, source: Source, team: Communicator, helpers: int, seed: int) -> None:
        self._source, self._team = source, team
        self._slices = _Slices(source, seed) if source.is_slow else None
        self._helpers = helpers if source.is_slow and "torch" in sys.modules else 0
        self.micro_batch_size: int | None = None
        """As the last batch was used, which is how the next are likely to be."""
        self._ahead: Iterator[Any] | None = None
        self._planned_for: object = None
        self._ready: tuple[int, dict[tuple[int, int], Any]] = (-1, {})

    def look_ahead(
        self, upcoming: Callable[[], Iterator[tuple[int, np.ndarray]]], left: int
    ) -> None:
        """Call before each batch is handed out."""
        if not self._helpers:
            return
        plan = rank, size, micro = self._team.rank, self._team.size, self.micro_batch_size
        if plan != self._planned_for:
            self.close()
            self._planned_for = plan
            if left >= _WORTH_A_PROCESS:
                self._start(
                    (i, ids, pieces(part(len(ids), rank, size), micro)) for i, ids in upcoming()
                )
        if self._ahead is not None:
            self._ready = next(self._ahead)

    def _start(self, requests: Iterator[Request]) -> None:
        import torch

        loader = torch.utils.data.DataLoader(
            self._slices,
            batch_size=None,
            sampler=requests,
            collate_fn=_as_it_is,
            num_workers=self._helpers,
            multiprocessing_context="fork",
            generator=torch.Generator(),  # Or it would draw from the stream that the ranks share.
        )
        self._ahead = iter(loader)

    def load(self, index: int, ids: np.ndarray, own: slice) -> Any:
        if self._slices is None:
            return self._source.load(ids[own])
        if index == self._ready[0] and (own.start, own.stop) in self._ready[1]:
            return self._ready[1][own.start, own.stop]
        return self._slices.load(index, ids, own)

    def close(self) -> None:
        self._ahead = None


def _as_it_is(value: Any) -> Any:
    return value
