"""The ways by which a program's metrics come, and the results that wait for the program's exit."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from enum import Enum
from typing import Any

_ROUNDING = 0.01
"""Two values that differ by less than this share may be one result, printed with fewer digits."""


class Source(Enum):
    """A way by which a metric comes from the program. Each value is the name in messages."""

    STDOUT = "its standard output"
    WANDB_LOG = "wandb.log"
    WANDB_SUMMARY = "wandb.summary"
    BW_REPORT = "bw.report"
    HYDRA_RETURN = "the value that it returned"
    TENSORBOARD = "TensorBoard"
    STDOUT_WITH_TEXT = "lines with other text on its standard output"
    STDERR = "its standard error"
    PROGRESS_BAR = "a progress bar"


CHOICES = {
    "stdout": Source.STDOUT_WITH_TEXT,
    "stderr": Source.STDERR,
    "tensorboard": Source.TENSORBOARD,
}
"""The source for each value of `--results-from`."""

_FALLBACKS = (
    Source.HYDRA_RETURN,
    Source.TENSORBOARD,
    Source.STDOUT_WITH_TEXT,
    Source.STDERR,
    Source.PROGRESS_BAR,
)
"""The sources that count only if the objective comes in no other way, with the preferred first."""


class Fallbacks:
    """Holds the metrics from the sources that may turn out not to count.

    A program may log the loss of each batch, and print its real result last. A reported step
    cannot be taken back, so the logged values wait until the program has exited.
    """

    def __init__(self, objective: str | None) -> None:
        self._objective = objective
        self._held: dict[Source, list[dict[str, Any]]] = defaultdict(list)
        self._last_value: dict[Source, float] = {}
        self._counted_values: set[Any] = set()

    def hold(self, source: Source, metrics: dict[str, Any]) -> None:
        if self._objective is None:
            return
        if self._objective in metrics:
            self._last_value[source] = metrics[self._objective]
        if not self._counted_values:
            self._held[source].append(metrics)

    def note_counted(self, value: Any) -> None:
        """Note a value of the objective that has counted. No fallback is needed from then on."""
        self._counted_values.add(value)
        self._held.clear()

    def preferred(self) -> tuple[Source, list[dict[str, Any]]] | None:
        """Returns the source that is to count and its metrics, or None if there is no such."""
        if not self._counted_values:
            for source in _FALLBACKS:
                if source in self._last_value:
                    return source, self._held[source]
        return None

    def with_other_results(self) -> Iterator[Source]:
        """Yield the sources whose last value of the objective is none of those that counted."""
        for source, value in self._last_value.items():
            if source is Source.PROGRESS_BAR or math.isnan(value):
                continue
            numbers = [each for each in self._counted_values if isinstance(each, int | float)]
            if not any(math.isclose(value, each, rel_tol=_ROUNDING) for each in numbers):
                yield source
