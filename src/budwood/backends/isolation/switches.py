"""Putting back the switches that a trial has changed, so that the next trial finds none of it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib import import_module
from operator import call
from typing import Any

from budwood.backends.isolation import python_switches
from budwood.backends.isolation.switch import Switch, copied
from budwood.backends.isolation.user_memory import UserMemory
from budwood.trial import worker_setup

PYTHON_SWITCHES = {
    "sys": "of_interpreter",
    "logging": "of_logging",
    "socket": "of_socket",
    "decimal": "of_decimal",
    "multiprocessing": "of_multiprocessing",
}
"""For each module, the function in `python_switches` that lists its switches."""
LIBRARY_SWITCHES = {
    "numpy": "of_numpy",
    "torch": "of_torch",
    "sklearn": "of_sklearn",
    "pandas": "of_pandas",
    "accelerate.state": "of_accelerate",
    "matplotlib.pyplot": "of_pyplot",
}
"""The same for `library_switches`, which is imported only together with one of its libraries."""
ALL_SWITCHES = PYTHON_SWITCHES | LIBRARY_SWITCHES

_UNREADABLE = object()
_SWITCH_STAYS = (
    "a trial has changed a setting of a library, such as torch's gradient mode, and later trials "
    'under backend="inline" will see that change. To prevent this, restore the setting in the '
    "function, or use the default backend. If the change is meant for all trials, make it under "
    "bw.once"
)


def switches_of(module_name: str) -> list[Switch]:
    """Returns those switches of an imported module that its version has."""
    table: Any = python_switches
    if module_name in LIBRARY_SWITCHES:
        table = import_module("budwood.backends.isolation.library_switches")
    try:
        switches = getattr(table, ALL_SWITCHES[module_name])(sys.modules[module_name])
    except AttributeError:  # This is another module of the same name, or an unknown version.
        return []
    return [switch for switch in switches if _read(switch) is not _UNREADABLE]


class SwitchGuard:
    """Knows the value with which each trial should find each switch, and puts that value back."""

    def __init__(self, memory: UserMemory, modules: Mapping[str, str] = ALL_SWITCHES) -> None:
        """The switches of `modules` are guarded, each from the moment of its module's import."""
        self._awaited_modules = list(modules)
        self._module_count = 0
        self._switches: list[Switch] = []
        self._readers: list[Any] = []
        self._values: list[Any] = []
        self._memory = memory
        self._add_new_modules()

    def accept(self) -> None:
        """Take the present values as those that each trial should find."""
        self._values = self._read_all()

    @contextmanager
    def keeping_changes(self) -> Iterator[None]:
        """What this block changes is kept. What the trial has changed before is still put back."""
        values_before = self._read_all()
        try:
            yield
        finally:
            for index, before in enumerate(values_before):
                after = copied(_read(self._switches[index]))
                self._values[index] = _with_change(self._values[index], before, after)
            self._memory.add_new_modules()
            self._add_new_modules()

    @contextmanager
    def keeping_changes_of_once(self) -> Iterator[None]:
        """A function under `bw.once` may also fill the user's globals, as its switches stay."""
        with self._memory.accepting_changes(), self.keeping_changes():
            yield

    def put_back(self) -> bool:
        """Undo the trial's changes. Returns False if the process is unfit for another trial."""
        if self._module_count != len(sys.modules):  # Another thread has imported something.
            self._add_new_modules()
        if self._is_unchanged():
            return True
        if self._memory.may_have_changed():
            # A flag or a cache may keep the next trial from setting the switches again.
            return False
        for switch, value in zip(self._switches, self._values, strict=True):
            if switch.write is not None and not _is_equal(_read(switch), value):
                with suppress(Exception):  # The check below finds out.
                    switch.write(copied(value))
        return self._is_unchanged()

    def _is_unchanged(self) -> bool:
        try:
            return list(map(call, self._readers)) == self._values
        except Exception:
            return False

    def _read_all(self) -> list[Any]:
        return [copied(_read(switch)) for switch in self._switches]

    def _add_new_modules(self) -> None:
        for name in [name for name in self._awaited_modules if name in sys.modules]:
            if name not in self._awaited_modules:
                continue  # The import of `library_switches` has led here, and has added it.
            self._awaited_modules.remove(name)
            for switch in switches_of(name):
                self._switches.append(switch)
                self._readers.append(switch.read)
                self._values.append(copied(_read(switch)))
        self._module_count = len(sys.modules)


@contextmanager
def library_switches_preserved(memory: UserMemory, warn: Callable[[str], None]) -> Iterator[None]:
    """After this block, put back the switches of libraries, as far as that can be done.

    This is for trials in the user's own process, where other threads may use Python's switches.
    """
    guard = SwitchGuard(memory, LIBRARY_SWITCHES)
    worker_setup.around_imports.append(guard.keeping_changes)
    worker_setup.around_once.append(guard.keeping_changes_of_once)
    stop_watching = worker_setup.watch_imports()
    try:
        yield
    finally:
        stop_watching()
        worker_setup.around_imports.remove(guard.keeping_changes)
        worker_setup.around_once.remove(guard.keeping_changes_of_once)
        is_put_back = guard.put_back()
    if not is_put_back:
        memory.accept()
        warn(_SWITCH_STAYS)


def _read(switch: Switch) -> Any:
    try:
        return switch.read()
    except Exception:
        return _UNREADABLE


def _is_equal(first: Any, second: Any) -> bool:
    try:
        return first is second or bool(first == second)
    except Exception:  # Arrays cannot be compared in this way.
        return False


def _with_change(value: Any, before: Any, after: Any) -> Any:
    """Returns `value`, changed in the way in which `before` has become `after`."""
    if _is_equal(before, after):
        return value
    if type(value) is type(before) is type(after) is list:
        kept_or_added = [item for item in after if item in value or item not in before]
        return kept_or_added + [item for item in value if item not in before + after]
    if type(value) is type(before) is type(after) is dict:
        changed = {key: item for key, item in value.items() if key in after or key not in before}
        for key, item in after.items():
            nothing: Any = [] if type(item) is list else _UNREADABLE
            if not _is_equal(before.get(key, nothing), item):
                changed[key] = _with_change(value.get(key, nothing), before.get(key, nothing), item)
        return changed
    return after
