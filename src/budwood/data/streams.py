"""Data that can only be read in order, such as an iterable data set."""

from __future__ import annotations

import copy
import sys
from collections.abc import Iterable, Iterator, Set
from typing import Any

from budwood.data.sources import Collate


def is_stream(data: Any) -> bool:
    """Returns True for what can be iterated again and again, but not indexed by sample."""
    kind = type(data)
    if not isinstance(data, Iterable) or isinstance(data, Iterator | Set):
        return False
    torch_data = sys.modules.get("torch.utils.data")
    if torch_data is not None and isinstance(data, torch_data.DataLoader):
        return False
    indexing = getattr(kind, "__getitem__", None)
    # Every data set of torch inherits a `__getitem__` that only raises.
    if indexing is None or (torch_data is not None and indexing is torch_data.Dataset.__getitem__):
        return True
    return not (hasattr(kind, "__len__") or hasattr(kind, "dtype"))


class Stream:
    """An iterable of samples, with what its library offers for going on from a position."""

    def __init__(self, data: Any, collate: Collate | None, is_told_the_epoch: bool = True) -> None:
        self.data = data
        self.collate = collate
        self._is_told_the_epoch = is_told_the_epoch
        self._being_read = data

    def __str__(self) -> str:
        return f"the stream {type(self.data).__name__}"

    @property
    def is_from_hugging_face(self) -> bool:
        datasets = sys.modules.get("datasets")
        return isinstance(self.data, getattr(datasets, "IterableDataset", ()))

    @property
    def keeps_its_position(self) -> bool:
        """The stream's `state_dict` says exactly how far it has been read."""
        if self.is_from_hugging_face:
            return not _may_hold_a_buffer(getattr(self.data, "_ex_iterable", None))
        return hasattr(self.data, "state_dict") and hasattr(self.data, "load_state_dict")

    def open(self, epoch: int, state: Any) -> Iterator[Any]:
        """Returns an iterator at the start of the epoch, or else at the `state` that is given."""
        # Hugging Face would begin every later pass, in any trial, at a state that was loaded once.
        data = copy.deepcopy(self.data) if self.is_from_hugging_face else self.data
        self._being_read = data
        if self._is_told_the_epoch and hasattr(data, "set_epoch"):
            data.set_epoch(epoch)
        if state is not None:
            data.load_state_dict(state)
        samples: Iterator[Any] = iter(data)
        return samples

    def state(self) -> Any:
        """Returns the position of the iterator that `open` gave, if `keeps_its_position`."""
        return self._being_read.state_dict()


def _may_hold_a_buffer(stage: Any) -> bool:
    """The state of a Hugging Face stream lacks the samples in a shuffle buffer.

    A stream is a tree of stages, each of which reads from the stages below it.
    """
    if stage is None or "Buffer" in type(stage).__name__:
        return True
    below = [stage.ex_iterable] if hasattr(stage, "ex_iterable") else []
    return any(map(_may_hold_a_buffer, [*below, *getattr(stage, "ex_iterables", ())]))
