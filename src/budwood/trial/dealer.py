"""What stands in for the team where workers pull their work: under a parameter server."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from budwood.trial.batches import Batch, Batches
    from budwood.trial.scorer import Scorer


class Dealer(Protocol):
    def batches(self, call: Batches, plain: bool) -> Iterator[Batch]:
        """Those of the call that fall to this worker. `plain`: a `for` statement takes them."""

    def score(self, scorer: Scorer) -> Any: ...
