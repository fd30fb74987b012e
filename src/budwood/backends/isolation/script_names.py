"""Giving a new interpreter the script's globals, as a fork of the driver has them."""

from __future__ import annotations

import dis
import sys
from collections.abc import Collection, Iterable
from contextlib import suppress
from importlib.machinery import ModuleSpec
from types import CodeType, FunctionType
from typing import Any

from budwood.backends.isolation.script_pickling import dumps_if_small, load_into, namespace_of
from budwood.trial.state.functions import names_in

_LARGEST_DEFINITION_BYTES = 1 << 20
_LARGEST_VALUE_BYTES = 64 << 20
_ATOMS = (str, bytes, tuple, frozenset)
"""Equal values of these types may be one object by chance, so their identity says nothing."""


class ScriptNames:
    """The script's globals that the job holds, and pickles of those that it may ask for by name.

    A function that loads a pickled model, say, needs a class that its code never mentions.
    """

    def __init__(self, script: str, sent_ids: Collection[int], sent_code: list[CodeType]) -> None:
        """`sent_ids` and `sent_code` are of the objects and the functions in the job's pickle."""
        namespace = vars(sys.modules[script]).copy()
        self._script = script
        self._sent = {
            name: value
            for name, value in namespace.items()
            if id(value) in sent_ids and type(value) not in _ATOMS and not name.startswith("__")
        }
        for name in ("__file__", "__package__"):
            if name in namespace:
                self._sent[name] = namespace[name]
        if (spec := namespace.get("__spec__")) is not None:
            self._sent["__spec__"] = ModuleSpec(spec.name, None)

        self._loads_at_once = any(map(_looks_up_globals, sent_code))
        most_bytes = _LARGEST_VALUE_BYTES if self._loads_at_once else _LARGEST_DEFINITION_BYTES
        self._pickles: dict[str, bytes] = {}
        for name, value in namespace.items():
            is_definition = issubclass(type(value), type | FunctionType)
            is_wanted = is_definition or (self._loads_at_once and not name.startswith("_"))
            if is_wanted and name not in self._sent and not name.startswith("__"):
                pickled = dumps_if_small(value, most_bytes, script, known=self._sent.keys())
                if pickled is not None:
                    self._pickles[name] = pickled

    def install(self) -> None:
        """Put the names into the script's module in this process."""
        namespace = namespace_of(self._script)
        namespace.update(self._sent)
        namespace["__getattr__"] = self._load
        if self._loads_at_once:
            for name in [name for name in self._pickles if name not in namespace]:
                with suppress(Exception):  # The job may never ask for this name.
                    self._load(name)

    def _load(self, name: str) -> Any:
        if name not in self._pickles:
            raise AttributeError(f"module {self._script!r} has no attribute {name!r}")
        return load_into(namespace_of(self._script), name, self._pickles[name])


def _looks_up_globals(code: CodeType) -> bool:
    """Returns whether the code may use a global by a name that it computes."""
    names = set(names_in(code))
    if not names.isdisjoint({"globals", "modules"}):
        return True
    # The name alone says nothing, as nearly all training code calls `model.eval()`.
    return "eval" in names and "eval" in globals_used(code, "LOAD_GLOBAL")


def globals_used(code: CodeType, operation: str) -> Iterable[str]:
    """Yield the names that this operation is given, in the code and in its nested code."""
    for instruction in dis.get_instructions(code):
        if instruction.opname == operation:
            yield instruction.argval
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from globals_used(constant, operation)
