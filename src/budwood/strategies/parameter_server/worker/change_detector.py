"""Noticing when the function changes a parameter by itself, which the servers would never see."""

from __future__ import annotations

from typing import Any

from budwood.errors import UnsupportedByParameterServer
from budwood.torch.replicas import checksum


class ChangeDetector:
    """Compares a worker's parameters with what they were when they last came from the servers.

    torch counts most changes of a tensor. A change through `.data` shows only in a checksum, and
    those are too slow to take of every parameter for every batch.
    """

    def __init__(self, parameters: dict[str, Any]) -> None:
        self._parameters = parameters
        self._names = list(parameters)
        self._turn = 0
        self._change_counts: list[int] = []
        self._checksums: dict[str, str] = {}
        self.remember(all_checksums=False)

    def remember(self, *, all_checksums: bool) -> None:
        """Without `all_checksums`, one checksum is taken, of each parameter in turn."""
        self._turn += 1
        names = self._names
        if names and not all_checksums:
            names = [names[self._turn % len(names)]]
        self._checksums = {name: checksum(self._parameters[name]) for name in names}
        self._change_counts = [parameter._version for parameter in self._parameters.values()]

    def require_unchanged(self) -> None:
        name = self._find_changed()
        if name is not None:
            raise UnsupportedByParameterServer(
                f"the function changed {name} by itself",
                "only an optimizer that is given to bw.steps can change the servers' model",
            )

    def _find_changed(self) -> str | None:
        for name, change_count in zip(self._names, self._change_counts, strict=True):
            if self._parameters[name]._version != change_count:
                return name
        for name, remembered in self._checksums.items():
            if checksum(self._parameters[name]) != remembered:
                return name
        return None
