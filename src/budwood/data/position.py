"""The data position: which samples a trial has had, and which samples come next.

The order of a pass follows from the seed and the epoch, so a position in a data set is two numbers.
The samples before the position are done, or are in the batch that is under way. Under a parameter
server, the stretch that is under way is cut into tasks, and the coordinator's `Progress` says which
of those tasks are left.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol

from budwood.data.order import Order
from budwood.data.sources import OnDisk

_MOST_DATA_SETS_IN_A_STEP = 65
_MOST_CURSORS = 256


class Cursor(NamedTuple):
    """The position in one data set. Checkpoints pickle this class."""

    epoch: int = 0
    offset: int = 0
    """The number of samples of this epoch that have been handed out."""

    def after(self, batch_size: int, length: int) -> Cursor:
        """Returns the cursor one batch later, in a data set of that length."""
        offset = self.offset + batch_size
        if offset < length:
            return Cursor(self.epoch, offset)
        return Cursor(self.epoch + 1, 0)

    def rest_of_pass(self, batch_size: int, length: int, drop_last: bool) -> tuple[Cursor, int]:
        """Returns where the next batch begins, and the position at which that batch's pass ends.

        With `drop_last`, a pass ends with its last whole batch.
        """
        if not drop_last:
            return self, length
        has_a_whole_batch = self.offset + batch_size <= length
        start = self if has_a_whole_batch else Cursor(self.epoch + 1, 0)
        return start, length - (length - start.offset) % batch_size


def part(length: int, rank: int, size: int) -> slice:
    """Returns one rank's slice of `length` samples. The first ranks each get one left-over."""
    per_rank, left_over = divmod(length, size)
    start = rank * per_rank + min(rank, left_over)
    count = per_rank + 1 if rank < left_over else per_rank
    return slice(start, start + count)


def batch_part(length: int, rank: int, size: int, *, batch_size: int | None = None) -> slice:
    """Returns one rank's slice of a batch of `length` samples, in a group of `size` ranks.

    Batch norm cannot train on one sample. So a short batch goes to as many of the first ranks as
    can have two samples each, and the other ranks get an empty slice.

    `batch_size` is the length of a full batch. If even that leaves a rank with one sample, then
    every batch is spread over all ranks, as there may be no memory for a second sample.

    >>> [batch_part(3, rank, 2) for rank in range(2)]
    [slice(0, 3, None), slice(3, 3, None)]
    >>> [batch_part(2, rank, 2, batch_size=2) for rank in range(2)]
    [slice(0, 1, None), slice(1, 2, None)]
    """
    if batch_size is not None and batch_size < 2 * size:
        return part(length, rank, size)
    ranks_with_samples = min(max(length // 2, 1), size)
    if rank >= ranks_with_samples:
        return slice(length, length)
    return part(length, rank, ranks_with_samples)


class DataSetName(NamedTuple):
    """What identifies a data set in every process of a trial, and in its checkpoints."""

    key: str
    """The length and the checksum of the data set, or its `place` if it has no checksum."""
    place: str
    """The length, and the number of other data sets of that length that the step used before."""


class StreamBookmark(NamedTuple):
    """What another process needs, beside the cursor, to go on with a stream."""

    seed: int
    """The seed of the random draws in the current pass, which another trial may have begun."""
    first_sample: int | None
    """The checksum of that pass's first sample."""
    own_state: str | None
    """The stream's `state_dict`, pickled."""

    def bookmark(self) -> StreamBookmark:
        return self


class StreamPosition(Protocol):
    """The reader of a stream, or until the stream is read again, its restored bookmark."""

    def bookmark(self) -> StreamBookmark: ...


class _UsedDataSet(NamedTuple):
    """A data set that the current step has used."""

    kind: int | str
    """The data set's length, or for a stream, its kind."""
    checksum_or_object: Any

    def matches(self, identity: Any, checksum: str | None) -> bool:
        remembered = self.checksum_or_object
        return remembered is identity or (isinstance(remembered, str) and remembered == checksum)


class DataPosition:
    """Keeps a cursor for each data set that a trial takes batches from."""

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.batches = 0
        """The number of batches that the trial has handed out, from all data sets."""
        self.cursors: dict[str, Cursor] = {}
        """The cursor for each data set's key, with the most recently opened last."""
        self.streams: dict[str, StreamPosition] = {}
        """For each key that is a stream's, what belongs to its cursor."""
        self._latest_key_at: dict[str, str] = {}
        """For each place, the key of the data set that was last opened there."""
        self._used_in_step: list[_UsedDataSet] = []
        self._first_contents: dict[str, str] = {}
        """For each mark of files, the contents that the current step has first used under it."""
        self.unused_gradients: Iterable[int] = ()
        """The checksums of the gradients of batches that are done, and that await an update."""

    def name(self, identity: Any, length: int, checksum: str | None) -> DataSetName:
        """Name a data set that this step uses. `identity` is the object that holds the data."""
        if checksum and isinstance(identity, OnDisk):
            checksum = self._tell_namesakes_apart(checksum, identity.checksum())
        place = f"{length}#{self._number_in_step(identity, length, checksum)}"
        key = f"{length}:{checksum}" if checksum else place
        return DataSetName(key, place)

    def name_stream(self, identity: Any, kind: str) -> DataSetName:
        """A stream has no length, and reading it may change it. So it goes by its place alone."""
        place = f"{kind}#{self._number_in_step(identity, kind, None)}"
        return DataSetName(place, place)

    def _tell_namesakes_apart(self, mark: str, contents: str) -> str:
        """Files such as train/x.npy and valid/x.npy have one mark if they are equally large."""
        is_first = self._first_contents.setdefault(mark, contents) == contents
        return mark if is_first else f"{mark}+{contents}"

    def _number_in_step(self, identity: Any, kind: int | str, checksum: str | None) -> int:
        of_that_kind = [used for used in self._used_in_step if used.kind == kind]
        for number, used in enumerate(of_that_kind):
            if used.matches(identity, checksum):
                return number
        self._used_in_step.append(_UsedDataSet(kind, checksum or identity))
        del self._used_in_step[:-_MOST_DATA_SETS_IN_A_STEP]
        return len(of_that_kind)

    def open(self, key: str, place: str) -> str:
        """Make sure that the data set of this name has a cursor. Returns the key.

        A new key carries on from the data set that last had its place, since it may be the same
        data with some changes.
        """
        cursor = self.cursors.pop(key, None)
        if cursor is None:
            previous_key = self._latest_key_at.get(place, key)
            cursor = self.cursors.get(previous_key, Cursor())
        self.cursors[key] = cursor
        self._latest_key_at[place] = key
        if len(self.cursors) > _MOST_CURSORS:
            least_recent = next(iter(self.cursors))
            del self.cursors[least_recent]
            self.streams.pop(least_recent, None)
        return key

    def next_step(self) -> None:
        """Begin a step, in which the places are counted from 0 again."""
        self._used_in_step = []
        self._first_contents = {}

    def begin_pass(self, key: str) -> None:
        """Move the cursor to the start of an epoch, skipping the rest of an unfinished pass."""
        cursor = self.cursors.get(key, Cursor())
        epoch = cursor.epoch + 1 if cursor.offset > 0 else cursor.epoch
        self.cursors[key] = Cursor(epoch, 0)

    def order(self, edges: tuple[int, ...], shuffle: bool) -> Order:
        return Order(edges, self.seed if shuffle else None)

    def hand_out(
        self, key: str, batch_size: int, length: int, drop_last: bool = False
    ) -> tuple[int, Cursor]:
        """Move past the next batch. Returns the batch's index, and the cursor at its start."""
        index = self.batches
        cursor, end = self.cursors.get(key, Cursor()).rest_of_pass(batch_size, length, drop_last)
        self.batches += 1
        self.cursors[key] = cursor.after(batch_size, end)
        return index, cursor

    def state(self) -> dict[str, Any]:
        """Returns the position as JSON data. The keys are the format on disk."""
        return {
            "batches": self.batches,
            "cursors": dict(self.cursors),
            "latest": dict(self._latest_key_at),
            "unused_gradients": list(self.unused_gradients),
            "streams": {key: list(stream.bookmark()) for key, stream in self.streams.items()},
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.batches = state["batches"]
        opened_keys = list(self.cursors)
        self.cursors = {key: Cursor(*cursor) for key, cursor in state["cursors"].items()}
        for key in opened_keys:  # In older checkpoints, files of one mark share a cursor.
            shared_key = key.partition("+")[0]
            if shared_key in self.cursors:
                self.cursors.setdefault(key, self.cursors[shared_key])
        self._latest_key_at = dict(state["latest"])
        bookmarks = state.get("streams", {})
        self.streams = {key: StreamBookmark(*fields) for key, fields in bookmarks.items()}
        self.unused_gradients = state.get("unused_gradients", ())
