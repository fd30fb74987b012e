"""The arguments of an `Embedding`: ids in any form, and bags of them."""

from __future__ import annotations

from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch

from budwood.tables.ids import as_ids, flatten_bags, ids_in_floats, is_collection
from budwood.torch.packing import to_array

OFFSETS_RULE = (
    "offsets are the places at which the bags begin, so they are whole numbers that start at 0, "
    "never go down, and stay within the ids"
)


class Inputs(NamedTuple):
    """The arguments of a forward pass, with lists of bags made flat."""

    ids: np.ndarray
    offsets: Any
    weights: Any
    """A tensor with the shape of the ids, or None."""


def read_inputs(ids: Any, offsets: Any, weights: Any, has_bags: bool) -> Inputs:
    if has_bags and offsets is None and _is_list_of_bags(ids):
        flat_ids, lengths = flatten_bags(ids)
        if weights is not None:
            weights = _flatten_weights(weights, lengths)
        return Inputs(flat_ids, np.cumsum(lengths) - lengths, weights)
    ids = _ids_in_tensor(ids) if torch.is_tensor(ids) else as_ids(ids)
    if weights is not None:
        weights = torch.as_tensor(weights)
        if weights.shape != ids.shape:
            raise ValueError(f"weights must be like ids, {ids.shape}, not {tuple(weights.shape)}")
    if offsets is not None:
        _check_offsets(offsets, ids.size)
    return Inputs(ids, offsets, weights)


def _check_offsets(offsets: Any, id_count: int) -> None:
    """Torch would round fractions, and return uninitialised memory for offsets that go down."""
    starts = to_array(offsets) if torch.is_tensor(offsets) else np.asarray(offsets)
    if starts.size == 0 and id_count == 0:
        return
    is_whole = starts.dtype.kind in "iu" or np.array_equal(starts, np.trunc(starts))
    begins_at_zero = starts.ndim == 1 and starts.size > 0 and starts[0] == 0
    if is_whole and begins_at_zero and (starts[:-1] <= starts[1:]).all() and starts[-1] <= id_count:
        return
    raise ValueError(
        f"{OFFSETS_RULE}; these are {np.array2string(starts, threshold=8)}, for {id_count} ids. "
        "From the bags' lengths, the offsets are lengths.cumsum(0) - lengths. Give a mask or "
        "weights as weights="
    )


def _ids_in_tensor(tensor: Any) -> np.ndarray:
    if not tensor.is_floating_point():
        return as_ids(to_array(tensor))
    # The array may have a wider type than the tensor, as numpy has no bfloat16.
    type_name = str(tensor.dtype).removeprefix("torch.")
    return ids_in_floats(to_array(tensor), type_name, torch.finfo(tensor.dtype).eps)


def _is_list_of_bags(ids: Any) -> bool:
    """pandas and Arrow give a column of lists as a flat array of objects."""
    if isinstance(ids, list | tuple):
        return True
    return not torch.is_tensor(ids) and np.ndim(ids) == 1 and np.asarray(ids).dtype == object


def _flatten_weights(weights: Any, lengths: np.ndarray) -> Any:
    bags = list(weights)
    if [len(bag) if is_collection(bag) else None for bag in bags] != lengths.tolist():
        raise ValueError("weights must be like ids, with a list for each bag that is as long as it")
    if bags and all(map(torch.is_tensor, bags)):
        return torch.cat(bags)  # This keeps the weights in autograd's graph.
    return torch.as_tensor(list(chain.from_iterable(bags)))


def pool_bags(bag: str, rows: Any, index: Any, offsets: Any, weights: Any) -> Any:
    """Make one vector of each bag. `index` gives, for each id, its row in `rows`."""
    expected_dimensions = 2 if offsets is None else 1
    if index.dim() != expected_dimensions:
        raise ValueError(
            "bags need a list of ids for each bag, or flat ids with offsets; "
            f"these have the shape {tuple(index.shape)}"
        )
    if offsets is None:
        offsets = torch.arange(index.shape[0]) * index.shape[1]
    elif not torch.is_tensor(offsets):
        offsets = torch.as_tensor(offsets)
    offsets = offsets.to(index.device, index.dtype)
    index = index.reshape(-1)
    if weights is None:
        weights = torch.ones_like(index)
    weights = weights.to(rows.device, rows.dtype).reshape(-1)

    sums = _sum_bags(rows, index, offsets, weights)
    if bag == "sum":
        return sums
    # "mean" divides by the sum of a bag's weights, and "sqrt" by the root of their squares' sum.
    terms = weights if bag == "mean" else weights.square()
    totals = _sum_bags(rows.new_ones(1, 1), torch.zeros_like(index), offsets, terms)
    totals = totals.masked_fill(totals == 0, 1)  # An empty bag stays a vector of zeros.
    return sums / (totals if bag == "mean" else totals.sqrt())


def _sum_bags(rows: Any, index: Any, offsets: Any, weights: Any) -> Any:
    return torch.nn.functional.embedding_bag(
        index, rows, offsets, mode="sum", per_sample_weights=weights
    )
