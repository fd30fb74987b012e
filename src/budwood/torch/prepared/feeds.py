"""Where the batches of a prepared loader come from: a data set with indexes, or a stream."""

from __future__ import annotations

import copy
import zlib
from typing import Any, Protocol

from budwood.data.checksums import checksum_of_sample
from budwood.data.streams import Stream
from budwood.torch.prepared.fetching import Fetcher, Share
from budwood.torch.prepared.passes import Pass, begin_pass, draw_seed, ids_of, reads_a_stream
from budwood.trial.parts import AttemptParts
from budwood.trial.stream_reader import StreamBatcher


class Feed(Protocol):
    """The batches of one loop. The *items* of a batch are its samples, or else their indexes."""

    shape: str
    """Tells this loader from most others, in any process. Checkpoints hold it."""

    def open(self, key: str) -> None:
        """The loop is about to begin. `key` names its pass in the checkpoints."""

    def begin_pass(self) -> Pass: ...

    def has_more(self, a_pass: Pass) -> bool:
        """Returns False once the pass is known to be over."""

    def next_items(self, a_pass: Pass) -> list[Any] | None:
        """Returns None if the pass turns out to be over."""

    def digest(self, a_pass: Pass, items: list[Any]) -> int:
        """Returns a number that differs between ranks whose loaders give other batches."""

    def fetch(self, a_pass: Pass, number: int, share: Share | None, items: list[Any]) -> Any:
        """Returns what the body gets for these items, which are one worker's slice."""

    def close(self) -> None: ...


def feed_of(loader: Any, parts: AttemptParts) -> Feed:
    return _StreamFeed(loader, parts) if reads_a_stream(loader) else _IndexedFeed(loader)


class _IndexedFeed(Fetcher):
    """The order of a whole pass is drawn at its start, and each worker loads only its slices."""

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        self.shape = f"{len(loader.dataset)} samples, {len(loader)} batches"

    def open(self, key: str) -> None:
        """The pass itself holds all of the position."""

    def begin_pass(self) -> Pass:
        return begin_pass(self._loader)

    def has_more(self, a_pass: Pass) -> bool:
        return a_pass["done"] < len(a_pass["ends"])

    def next_items(self, a_pass: Pass) -> list[Any]:
        return ids_of(a_pass, a_pass["done"])

    def digest(self, a_pass: Pass, items: list[Any]) -> int:
        are_numbers = not isinstance(a_pass["ids"], list)
        return hash(tuple(items)) if are_numbers else zlib.crc32(repr(items).encode())


class _StreamFeed(Fetcher):
    """Each worker reads the whole stream, and collates only its slices."""

    _batcher: StreamBatcher

    def __init__(self, loader: Any, parts: AttemptParts) -> None:
        super().__init__(loader)
        self._parts = parts
        self.shape = f"a stream of {type(loader.dataset).__name__}"

    def open(self, key: str) -> None:
        loader = self._loader
        position = self._parts.data_position
        self._batcher = StreamBatcher(
            # As in the plain loop, the stream's epoch is the one that the function gives it.
            Stream(loader.dataset, loader.collate_fn, is_told_the_epoch=False),
            position.open(key, key),
            position,
            batch_size=loader.batch_size,
            drop_last=loader.drop_last,
            report_inexact=self._parts.driver.report_inexact,
        )

    def begin_pass(self) -> Pass:
        self._parts.data_position.begin_pass(self._batcher.key)
        return Pass(ids=[], ends=[], seed=draw_seed(self._loader), done=0)

    def has_more(self, a_pass: Pass) -> bool:
        return a_pass["done"] == 0 or self._batcher.cursor.offset > 0

    def next_items(self, a_pass: Pass) -> list[Any] | None:
        return self._batcher.read()

    def digest(self, a_pass: Pass, items: list[Any]) -> int:
        return checksum_of_sample(items[0])

    def fetch(self, a_pass: Pass, number: int, share: Share | None, items: list[Any]) -> Any:
        # After a loss the samples are collated again, and some collators take keys out of them.
        samples = [copy.copy(item) if isinstance(item, dict | list) else item for item in items]
        return self._pinned(self._loader.collate_fn(samples))
