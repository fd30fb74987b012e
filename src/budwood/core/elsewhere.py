"""Results from elsewhere, in the form in which the core takes them."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

from budwood.protocol.records import Scalar, Suggested


class KnownResult(NamedTuple):
    """A result of the same problem, which becomes a finished trial."""

    key: str
    """A digest by which a later call knows that the run has this result already."""
    label: str
    """Where the result comes from, as in "row 3 of old.csv"."""
    status: Literal["completed", "stopped"]
    config: dict[str, Any]
    """The values of the space, without those in `suggested`."""
    suggested: tuple[Suggested, ...]
    metrics: dict[str, Scalar]
    """These include the objectives. A result with no whole score has no metrics."""
    notes: dict[str, str]
    """JSON text for each name."""


class Guide(NamedTuple):
    """A configuration that did well on a related problem, and is among the first to be tried."""

    key: str
    label: str
    config: dict[str, Any]
    suggested_values: dict[str, str]
    """The JSON text of the value that `bw.suggest` is to give for each name, if it can."""
