"""`bw.batches`: global batches, of which each worker takes a slice."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from budwood.data.position import Cursor, part
from budwood.data.sources import Collate, Source
from budwood.trial import calls
from budwood.trial.frames import is_a_plain_loop
from budwood.trial.loading import Loader
from budwood.validate import require_bool, require_int

if TYPE_CHECKING:
    import numpy as np

    from budwood.transport.communicator import Communicator


class Batch:
    """One global batch.

    Attributes:
        index: Counts the batches of the whole trial.
        epoch: The pass over its data that it belongs to.
        ids: The indexes of its samples.
    """

    def __init__(
        self, index: int, epoch: int, ids: np.ndarray, loader: Loader, team: Communicator
    ) -> None:
        self.index, self.epoch, self.ids = index, epoch, ids
        self._loader, self._team = loader, team
        self._part: slice | None = None
        self._loaded: dict[tuple[int, int], Any] = {}
        self._uses = self._share = 0
        """`_share` tells the gradients of one update apart, under a parameter server."""
        self._weight: float = len(ids)

    def __len__(self) -> int:
        return len(self.ids)

    def __repr__(self) -> str:
        return f"Batch(index={self.index}, epoch={self.epoch}, {len(self)} samples)"

    @property
    def part(self) -> slice:
        """Which of its samples this worker has; inside `loss`, those that the call was given."""
        return self._part or part(len(self), self._team.rank, self._team.size)

    @property
    def data(self) -> Any:
        """The samples of `part`, in the form of the data that was given."""
        own = self.part
        if (own.start, own.stop) not in self._loaded:
            self._loaded[own.start, own.stop] = self._loader.load(self.index, self.ids, own)
        return self._loaded[own.start, own.stop]


@dataclass(frozen=True, eq=False, repr=False)
class Batches:
    """Each loop over it is one call: a pass, or the next `count` batches."""

    _source: Source
    _size: int
    _count: int | None
    _shuffle: bool
    _prefetch: int

    def __len__(self) -> int:
        return math.ceil(self._source.length / self._size) if self._count is None else self._count

    def __iter__(self) -> Iterator[Batch]:
        return self._run(is_a_plain_loop(sys._getframe(1)))

    def _run(self, plain: bool) -> Iterator[Batch]:
        session, course, team = calls.stage("bw.batches")
        if session is not None and session.dealer is not None:
            yield from session.dealer.batches(self, plain)
            return
        ledger, length, step = course.ledger, self._source.length, course.steps
        key = ledger.open(*ledger.name(self._source.identity, length, self._source.mark()))
        order = ledger.order(self._source.edges, self._shuffle)
        if (entered := course.enter()) is None:
            return
        done = entered
        if session is not None and course.depth == 1:
            session.run_monitors()
        if self._count is None and not plain:  # It may outlive its step, and then a process.
            done = math.ceil(ledger.cursors.get(key, Cursor()).offset / self._size)
        elif self._count is None and done == 0:
            ledger.begin_pass(key)

        def ids_at(cursor: Cursor) -> np.ndarray:
            return order.ids(cursor.epoch, range(cursor.offset, cursor.offset + self._size))

        def upcoming() -> Iterator[tuple[int, np.ndarray]]:
            cursor = ledger.cursors.get(key, Cursor())
            for index in range(ledger.batches, ledger.batches + len(self) - done):
                yield index, ids_at(cursor)
                cursor = cursor.after(self._size, length)

        loader, batch = Loader(self._source, team, self._prefetch, ledger.seed), None
        try:
            while done < len(self):
                if not plain:
                    course.rule_out_midway()
                # A batch that nobody has looked at yet is being collected, and not trained on.
                is_gap = step == course.steps and (batch is None or batch._loaded or batch._uses)
                if session is not None and is_gap and course.has_position:
                    session.between_batches(done)
                loader.look_ahead(upcoming, len(self) - done)
                index, cursor = ledger.hand_out(key, self._size, length)
                ids = ids_at(cursor)
                batch, done = Batch(index, cursor.epoch, ids, loader, team), done + 1
                if session is not None:
                    session.has_unmonitored_batch = True
                yield batch
                if session is not None:
                    session.samples += len(ids)
                    session.run_monitors()
        finally:
            loader.close()
            if step == course.steps:
                course.leave()


def batches(
    data: Any,
    *,
    batch_size: int,
    count: int | None = None,
    shuffle: bool = True,
    collate: Collate | None = None,
    prefetch: int = 1,
) -> Batches:
    """Global batches: one pass over `data`, or the next `count`, going on where the last left off.

    Their order depends only on the trial's seed and the epoch, and not on the workers. The last
    batch of a pass may be smaller.

    Args:
        data: An array or tensor, a tuple or dict of them, a map-style data set, or `bw.records`.
        collate: For a data set, makes a batch of a list of samples.
        prefetch: For a data set, how many processes load ahead. That needs torch.

    >>> import numpy as np
    >>> [batch.data.tolist() for batch in batches(np.arange(5), batch_size=2, shuffle=False)]
    [[0, 1], [2, 3], [4]]
    """
    return Batches(
        Source(data, collate),
        require_int("batch_size", batch_size, least=1),
        None if count is None else require_int("count", count, least=0),
        require_bool("shuffle", shuffle),
        require_int("prefetch", prefetch, least=0),
    )
