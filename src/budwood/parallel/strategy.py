"""How the workers of one trial train together."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from budwood.errors import finite, one_of


@dataclass(frozen=True, kw_only=True)
class AllReduce:
    """Every worker holds the whole model, and all share each batch. This is the default strategy.

    Args:
        transport: How gradients travel. "auto" is "nccl" between whole GPUs, "shared" memory on
            one host, and "gloo" between hosts.
        patience: The seconds that ranks wait for another before it is replaced as hung. By default
            it is 300, or half of `step_timeout` if that is less.

    >>> AllReduce(patience=20)
    AllReduce(transport='auto', patience=20)
    """

    transport: Literal["auto", "shared", "gloo", "nccl"] = "auto"
    patience: float | None = None

    def __post_init__(self) -> None:
        one_of("transport", self.transport, ("auto", "shared", "gloo", "nccl"))
        if self.patience is not None:
            finite("patience", self.patience, above=0)
