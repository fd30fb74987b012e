"""Agreeing with the other workers on the slices of a batch, and loading this worker's slice."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from budwood.integrations._groups.batches import WholeBatch
from budwood.integrations._groups.rows import NotInRows, cut, row_shapes
from budwood.torch.prepared.fetching import Share
from budwood.transport.communicator import GroupCommunicator

_WHOLE = Share(0, 1)


class Slicer:
    """Gives each worker the rows that one process would have had in the same batch.

    A worker loads and collates only its own samples, until the workers' rows turn out to differ in
    shape. The collator then pads to the longest sample, and results may depend on that padding. So
    from then on, each worker collates the whole batch, and cuts its rows out.
    """

    def __init__(self, communicator: GroupCommunicator) -> None:
        self._communicator = communicator
        self.share = _WHOLE
        self._cuts_whole_batches = False
        self._can_cut = True

    def agree(self, batches: list[WholeBatch]) -> None:
        """Settle this worker's share of the batches of one step. Every worker must call this."""

        def describe() -> tuple[bool, list[Any]]:
            if self._cuts_whole_batches or not self._can_cut or self.share.size == 1:
                return self._cuts_whole_batches, []
            lengths = [len(range(each.length)[each.rows(self.share)]) for each in batches]
            return False, list(map(row_shapes, map(self.load, batches), lengths))

        described = self.gather("the start of a batch", describe)
        is_padded = any(each != (False, described[0][1]) for each in described)
        self._cuts_whole_batches = is_padded and self._can_cut

    def gather(self, purpose: str, value: Callable[[], Any]) -> list[Any]:
        """Returns what `value` gives in each worker, while the workers' shares make up a batch."""
        communicator = self._communicator

        def operation() -> list[Any]:
            self.share = Share(communicator.rank, communicator.size)
            return communicator.gather(purpose, value())

        return communicator.run(operation)

    def samples(self, batch: WholeBatch) -> int:
        own = batch.part(self.share)
        return int(own.stop - own.start)

    def load(self, batch: WholeBatch) -> Any:
        """Returns the worker's slice. For an empty slice, it returns samples that do not count."""
        if self._cuts_whole_batches and self.share != _WHOLE:
            try:
                return cut(batch.load(_WHOLE), batch.length, batch.rows(self.share))
            except NotInRows:
                self._can_cut = False
                self._cuts_whole_batches = False
        return batch.load(self.share)
