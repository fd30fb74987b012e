"""The names that were given to `bw.ignore`."""

from __future__ import annotations

import re


class IgnoredNames(set[str]):
    """A name covers its variable and all that is in it, as "self.env" covers "self.env.rng"."""

    def covers(self, label: str) -> bool:
        return any(label == name or label.startswith((f"{name}.", f"{name}[")) for name in self)

    def variables(self) -> dict[str, str]:
        """Returns the variable with which each name begins, by that name."""
        return {name: re.split(r"[.\[]", name)[0] for name in self}
