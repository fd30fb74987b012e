"""What the script has done to modules and switches. A fork has that, but no new interpreter."""

from __future__ import annotations

import pickle
import sys
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from budwood.backends.isolation.module_variables import ModuleVariables
from budwood.backends.isolation.switch import STAYS_IN_DRIVER
from budwood.backends.isolation.switches import ALL_SWITCHES, switches_of


class ScriptEffects:
    """This is made where the script has run, and applied in a new interpreter.

    Nothing is imported for its sake. A module is updated once something else has imported it.
    """

    def __init__(
        self, script: str = "__main__", sent_ids: Collection[int] = (), is_local: bool = True
    ) -> None:
        """The arguments are those of `ModuleVariables`."""
        self._variables = ModuleVariables(script, sent_ids, is_local)
        self._switches = {
            module: pickle.dumps(changed)
            for module in ALL_SWITCHES
            if module in sys.modules and (changed := _changed_switches(module))
        }
        self._filters = [
            (action, text, (category.__module__, category.__qualname__), module, line)
            for action, text, category, module, line in warnings.filters
            if isinstance(category, type)
        ]
        self.warnings: list[str] = []
        """What could not be applied. Whoever tells the user empties this list."""

    def apply(self) -> None:
        """Update what has been imported since the last call."""
        self.warnings += self._variables.apply()
        for module in [name for name in self._switches if name in sys.modules]:
            values = pickle.loads(self._switches.pop(module))
            for switch in switches_of(module):
                if switch.write is not None and switch.name in values:
                    with suppress(TypeError):  # This host's version of the library is another.
                        switch.write(values[switch.name])
        self._apply_filters()

    @contextmanager
    def applied_afterwards(self) -> Iterator[None]:
        """Apply the effects to whatever this block imports."""
        yield
        self.apply()

    def _apply_filters(self) -> None:
        """Only the first call does this, and so leaves out the categories of later imports."""
        if not self._filters:
            return
        filters: list[Any] = []
        for action, text, (home, name), module, line in self._filters:
            category = getattr(sys.modules.get(home), name, None)
            if isinstance(category, type):
                filters.append((action, text, category, module, line))
        self._filters = []
        filters += [each for each in warnings.filters if each not in filters]
        warnings.resetwarnings()
        warnings.filters[:] = filters  # type: ignore[index]


def _changed_switches(module: str) -> dict[str, Any]:
    """Returns the values of the module's switches that are to be sent, by the switch's name."""
    return {
        switch.name: switch.read()
        for switch in switches_of(module)
        if switch.default is not STAYS_IN_DRIVER and switch.read() != switch.default
    }
