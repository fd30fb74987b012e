"""Listing the user's own modules among those that this process has imported."""

from __future__ import annotations

import sys
from typing import Any

from budwood.identity.places import globals_of, is_users_module

_seen_names: set[str] = set()
_namespaces: dict[str, dict[str, Any]] = {}
_module_count = 0


def namespaces() -> dict[str, dict[str, Any]]:
    """Returns the globals of the script and of each of the user's modules, by the module's name."""
    global _module_count
    if _module_count != len(sys.modules):
        _module_count = len(sys.modules)
        for name in sys.modules.keys() - _seen_names:
            _seen_names.add(name)
            module = sys.modules.get(name)
            if name == "__main__" or is_users_module(module):
                _namespaces[name] = globals_of(module)
    return _namespaces
