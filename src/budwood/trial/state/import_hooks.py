"""Running an action on a module at once if it is imported, or else as soon as it is imported."""

from __future__ import annotations

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

Action = Callable[[Any], object]
"""A function that takes the imported module."""

_pending_actions: dict[str, Action] = {}


class _PostImportFinder:
    """An entry of `sys.meta_path` that runs a module's pending action after the module's code."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _pending_actions:
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_then_act(module: Any) -> None:
            execute(module)
            if (action := _pending_actions.pop(name, None)) is not None:
                action(module)

        spec.loader.exec_module = execute_then_act  # type: ignore[method-assign]
        return spec


def with_module(name: str, action: Action) -> None:
    """Run the action once the module is imported. It replaces the module's pending action."""
    if name in sys.modules:
        action(sys.modules[name])
        return
    _pending_actions[name] = action
    if _PostImportFinder not in sys.meta_path:
        sys.meta_path.insert(0, _PostImportFinder)


def pending_actions() -> dict[str, Action]:
    """Returns the actions that still wait for an import, by the name of their module."""
    return dict(_pending_actions)


def cancel_pending_actions() -> None:
    """Drop the pending actions, and remove the hook from the import system."""
    _pending_actions.clear()
    if _PostImportFinder in sys.meta_path:
        sys.meta_path.remove(_PostImportFinder)
