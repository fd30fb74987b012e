"""Acting on a module now, or if the trial has not imported it yet, as soon as it does."""

from __future__ import annotations

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

_waiting: dict[str, Callable[[Any], object]] = {}


class _AfterImport:
    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in _waiting else None
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_then_act(module: Any) -> None:
                execute(module)
                _waiting.pop(name, lambda module: None)(module)

            spec.loader.exec_module = execute_then_act  # type: ignore[method-assign]
        return spec


def with_module(name: str, action: Callable[[Any], object]) -> None:
    """A later action for the same module replaces one that still waits."""
    if name in sys.modules:
        action(sys.modules[name])
        return
    _waiting[name] = action
    if _AfterImport not in sys.meta_path:
        sys.meta_path.insert(0, _AfterImport)


def waiting() -> dict[str, Callable[[Any], object]]:
    return dict(_waiting)


def stop_waiting() -> None:
    _waiting.clear()
    if _AfterImport in sys.meta_path:
        sys.meta_path.remove(_AfterImport)
