"""What the flags, or the keys of a file, say about a run."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from budwood.api.options import Options, as_list
from budwood.schedule.target import Target

_OWN_FLAGS = ("target", "pattern", "results_from", "real_wandb")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The options of the Python interface, and those that only the command line has."""

    options: Options = field(default_factory=Options)
    target: float | None = None
    """The value of the objective at which the run ends."""
    pattern: tuple[str, ...] = ()
    """The regular expressions that find results in a program's output."""
    results_from: str | None = None
    real_wandb: bool = False

    def updated(self, values: Mapping[str, Any]) -> Settings:
        """Returns these settings with new values, which are keyed by the names of their flags."""
        own = {name: value for name, value in values.items() if name in _OWN_FLAGS}
        shared = {name: value for name, value in values.items() if name not in _OWN_FLAGS}
        if shared.get("scheduler") == "none":
            shared["scheduler"] = None
        return replace(self, options=replace(self.options, **shared), **own)

    def without_objectives(self) -> Settings:
        """Returns these settings with no objective, and with no target for one."""
        options = replace(self.options, minimize=None, maximize=None)
        return replace(self, options=options, target=None)

    def to_options(self) -> Options:
        """Returns the options for the Python interface, in which a target is a scheduler."""
        if self.target is None:
            return self.options
        schedulers = [*as_list(self.options.scheduler), Target(self.target)]
        return replace(self.options, scheduler=schedulers)
