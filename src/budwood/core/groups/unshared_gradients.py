"""Telling from samples of the ranks' weights that the ranks do not share their gradients."""

from __future__ import annotations

from typing import NamedTuple

from budwood.protocol.events import WeightsSampled

_CURE = (
    "Call budwood.torch.backward(model, loss, batch) in place of loss.backward(), wrap the model "
    "in DistributedDataParallel, or give workers=1"
)
_DRIFTED_APART = (
    "the workers do not share their gradients: each has stepped an optimizer on its own slice of "
    f"the batches, and their weights now differ. {_CURE}"
)
_NEVER_ALIKE = (
    "each worker trains a model of its own, on only its slice of each batch. If every model is to "
    "see whole batches, index the data with batch.ids. If there is to be one model, build it alike "
    f"on all workers. {_CURE}"
)


class Finding(NamedTuple):
    """What the user is to be told."""

    text: str
    is_error: bool


class WeightComparison:
    """Compares each rank's sample with the first one that was taken at the same moment."""

    def __init__(self) -> None:
        self._first_samples: dict[str, WeightsSampled] = {}
        self._has_found = False

    def add(self, sample: WeightsSampled) -> Finding | None:
        """Returns at most one finding in an attempt."""
        first = self._first_samples.setdefault(sample.moment, sample)
        is_from_a_peer = first.process_number != sample.process_number
        if self._has_found or not is_from_a_peer or first.checksum == sample.checksum:
            return None
        self._has_found = True
        if first.checksum_at_start == sample.checksum_at_start:
            return Finding(_DRIFTED_APART, is_error=True)
        # Models that began differently may be meant to differ, as in an ensemble.
        return Finding(_NEVER_ALIKE, is_error=False)
