"""Telling from samples of the ranks' weights that the ranks do not share their gradients."""

from __future__ import annotations

from typing import NamedTuple

from budwood.protocol.events import WeightsSampled

_CURE = (
    "Call budwood.torch.backward(model, loss, batch) in place of loss.backward(), or keep that "
    "line and take the batches from budwood.torch.prepare(model, loader) in place of bw.batches"
)
_DRIFTED_APART = (
    "the workers do not share their gradients: each has stepped an optimizer on its own slice of "
    f"the batches, and their weights now differ. {_CURE}"
)
_NO_SIGN_OF_SHARING = (
    "the workers do not share their gradients: each has stepped an optimizer on its own slice of "
    "the batches, and they have exchanged nothing. Their weights agree only because the data in "
    f"their slices does. {_CURE}"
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
        self._findings: set[Finding] = set()

    def add(self, sample: WeightsSampled) -> Finding | None:
        """Returns each finding only once in an attempt."""
        first = self._first_samples.setdefault(sample.moment, sample)
        if first.process_number == sample.process_number:
            return None
        finding = _compare(first, sample)
        if finding is None or finding in self._findings:
            return None
        self._findings.add(finding)
        return finding


def _compare(one: WeightsSampled, other: WeightsSampled) -> Finding | None:
    if one.checksum == other.checksum:
        # With equal data, equal weights prove nothing.
        if one.checksum_of_slice is not None and one.checksum_of_slice == other.checksum_of_slice:
            return Finding(_NO_SIGN_OF_SHARING, is_error=True)
        return None
    if one.checksum_at_start == other.checksum_at_start:
        return Finding(_DRIFTED_APART, is_error=True)
    # Models that began differently may be meant to differ, as in an ensemble.
    return Finding(_NEVER_ALIKE, is_error=False)
