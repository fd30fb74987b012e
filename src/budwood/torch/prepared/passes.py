"""The order of a loader's batches in one pass, kept as plain data so that checkpoints hold it."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import accumulate, chain
from typing import Any, NotRequired, TypedDict

import numpy as np
import torch

_MOST_SAMPLES = 100_000_000


class Pass(TypedDict):
    """One pass over a loader. The keys are the format on disk."""

    ids: Any
    """The indexes of the samples, batch after batch: an array, or a list if they are no numbers.

    A pass over a stream has none, and its position is in the `DataPosition`.
    """
    ends: Any
    """For each batch, where its indexes end."""
    seed: int
    done: int
    """The batches that have been handed out."""
    first_count: NotRequired[int]
    """Under `enumerate`, the count of the first batch."""


def reads_a_stream(loader: Any) -> bool:
    return isinstance(loader.dataset, torch.utils.data.IterableDataset)


def has_own_iteration(loader: Any) -> bool:
    """Budwood loads the batches by itself, so it would pass over a subclass's `__iter__`."""
    return type(loader).__iter__ is not torch.utils.data.DataLoader.__iter__


def require_supported(loader: Any) -> None:
    if not isinstance(loader, torch.utils.data.DataLoader):
        raise TypeError(f"prepare(model, loader) takes a DataLoader, not {type(loader).__name__}")
    if has_own_iteration(loader):
        raise TypeError(
            f"prepare loads each worker's slice by itself, and would not call the __iter__ of "
            f"{type(loader).__name__}. Give it a plain DataLoader, and move that work into the "
            "collate_fn or the loop"
        )
    if loader.batch_sampler is None:
        raise ValueError("prepare shares out each batch, so the loader needs a batch_size")
    if reads_a_stream(loader):
        _require_supported_stream(loader)
    else:
        _require_supported_sampler(loader)


def _require_supported_stream(loader: Any) -> None:
    if loader.num_workers > 0:
        raise ValueError(
            "prepare reads an iterable data set in the worker's own process, so that it can resume "
            f"from any batch: leave num_workers={loader.num_workers} out"
        )
    if isinstance(loader.dataset, Iterator):
        raise ValueError(
            f"{type(loader.dataset).__name__} is its own iterator, so prepare cannot read a pass "
            "again after a worker is lost. Let its __iter__ make a new iterator, as with yield"
        )


def _require_supported_sampler(loader: Any) -> None:
    if getattr(loader.sampler, "num_replicas", 1) > 1:
        raise ValueError(
            "prepare gives each worker its slice by itself: leave the DistributedSampler out, and "
            "give the loader the batch size of all workers together"
        )
    if not can_draw_order(loader):
        raise ValueError(
            "prepare draws the order of a whole pass at its start, so the loader's sampler needs a "
            f"length, of at most {_MOST_SAMPLES:,} samples. Loop over a shorter one several times"
        )


def can_draw_order(loader: Any) -> bool:
    """Whether the indexes of a whole pass can be listed at its start."""
    if isinstance(loader.dataset, torch.utils.data.IterableDataset):
        return False
    is_counted = hasattr(loader.batch_sampler, "__len__") and hasattr(loader.sampler, "__len__")
    return is_counted and len(loader) * (loader.batch_size or 1) <= _MOST_SAMPLES


def draw_seed(loader: Any) -> int:
    """Draw the number that the loader itself draws as it makes an iterator."""
    return int(torch.empty((), dtype=torch.int64).random_(generator=loader.generator))


def begin_pass(loader: Any, seed: int | None = None) -> Pass:
    """Draw the same random numbers as the loader itself would, and so get the same order."""
    if seed is None:
        seed = draw_seed(loader)
    batches = [list(batch) for batch in loader.batch_sampler]
    ids = list(chain.from_iterable(batches))
    are_numbers = {int}.issuperset(map(type, ids))
    return Pass(
        ids=np.array(ids, dtype=np.int64) if are_numbers else ids,
        ends=np.array(list(accumulate(map(len, batches))), dtype=np.int64),
        seed=seed,
        done=0,
    )


def ids_of(a_pass: Pass, number: int) -> list[Any]:
    """Returns the indexes of the samples in one batch of the pass."""
    start = a_pass["ends"][number - 1] if number else 0
    ids = a_pass["ids"][start : a_pass["ends"][number]]
    return ids if isinstance(ids, list) else list(ids.tolist())
