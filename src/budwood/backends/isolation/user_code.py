"""Finding the modules that are the user's own, rather than Python's, Budwood's or a library's."""

from __future__ import annotations

import os
import sys
from types import ModuleType
from typing import Any

_OTHERS_FOLDERS = (
    os.path.dirname(os.__file__) + os.sep,
    os.path.dirname(str(sys.modules["budwood"].__file__)) + os.sep,
)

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
            if is_users_source(name):
                _namespaces[name] = _namespace_of(sys.modules[name])
    return _namespaces


def is_users_source(name: str) -> bool:
    """Returns whether this imported module is the script, or is from a file of the user's."""
    module = sys.modules.get(name)
    if not issubclass(type(module), ModuleType):
        return False
    file = _namespace_of(module).get("__file__")
    if name == "__main__" or not isinstance(file, str):
        return name == "__main__"
    is_installed = "site-packages" in file or "dist-packages" in file
    return not is_installed and file.endswith(".py") and not file.startswith(_OTHERS_FOLDERS)


def _namespace_of(module: object) -> dict[str, Any]:
    """This is `vars`, except that it does not make a lazy module load."""
    namespace: dict[str, Any] = object.__getattribute__(module, "__dict__")
    return namespace
