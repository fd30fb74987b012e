"""Noticing a reported metric that covers only one worker's slices of the batches."""

from __future__ import annotations

import math
import re
from collections.abc import Callable

from budwood.protocol.records import Scalar

_MEASURES_THE_WORKER = re.compile(
    r"time|elapsed|duration|speed|throughput|memory|rank"
    r"|(^|[_/])(s|ms|secs?|seconds?|mem|pid)($|[_/])",
    re.IGNORECASE,
)
_ROUNDING = 1e-6
_DIFFERS = (
    "the workers report different values for {name!r}, and only the first worker's is recorded. If "
    "it comes from the training batches, it covers only that worker's slices: {cure}"
)


def warn_of_differences(
    warn: Callable[[str], None], cure: str, by_rank: list[dict[str, Scalar]]
) -> None:
    """`by_rank` has the metrics of one step. The driver shows each warning only once."""
    leaders, *others = by_rank
    for name, value in leaders.items():
        differs = any(_differ(value, metrics.get(name)) for metrics in others)
        if differs and not _MEASURES_THE_WORKER.search(name):
            warn(_DIFFERS.format(name=name, cure=cure))


def _differ(first: Scalar, second: Scalar) -> bool:
    if not (isinstance(first, int | float) and isinstance(second, int | float)):
        return False
    are_both_nan = math.isnan(first) and math.isnan(second)
    return not (are_both_nan or math.isclose(first, second, rel_tol=_ROUNDING))
