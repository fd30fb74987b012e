"""Everything that the user has asked for in one call."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal

from msgspec import Struct

from budwood.api.options import Options

if TYPE_CHECKING:
    from budwood.api.replay import ScheduleReplay


class Call(Struct, frozen=True, kw_only=True, eq=False):
    """One call of `bw.tune`, `bw.train` or `bw.Tuner`, with arguments that are not yet checked."""

    kind: Literal["tune", "train", "Tuner"]
    """The public name that was called. The record keeps this name."""
    fn: Callable[..., Any]
    space: Mapping[str, Any] | None
    """The space of a search, or the configuration of a job."""
    options: Options
    needs_objective: bool = True
    """False for a job, and for a sweep file whose method does not look at results."""
    replay: ScheduleReplay | None = None
    """The schedule that `bw.train` was given, if any."""
