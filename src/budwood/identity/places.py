"""Where code and files are: whose a module is, and paths that hold on another machine."""

from __future__ import annotations

import os
import sys
from functools import cache
from types import ModuleType
from typing import Any

BUDWOOD_FOLDER = os.path.dirname(str(sys.modules["budwood"].__file__)) + os.sep
_PYTHON_FOLDER = os.path.dirname(os.__file__) + os.sep
_PROJECT = "<project>"


def is_installed(path: str) -> bool:
    if "site-packages" in path or "dist-packages" in path:
        return True
    # `pip install --target` puts a package into any folder, with its metadata beside it.
    for folder in sys.path:
        if folder and path.startswith(folder + os.sep):
            package = path[len(folder) + 1 :].partition(os.sep)[0]
            if package.lower() in _distributions_in(folder):
                return True
    return False


@cache
def _distributions_in(folder: str) -> frozenset[str]:
    names = os.listdir(folder) if os.access(folder, os.R_OK) and os.path.isdir(folder) else []
    return frozenset(
        name.partition("-")[0].lower() for name in names if name.endswith(".dist-info")
    )


@cache
def is_users_file(path: str) -> bool:
    """Whether code from this file is the user's, rather than Python's, Budwood's or a library's."""
    return not (path.startswith((BUDWOOD_FOLDER, _PYTHON_FOLDER, "<frozen ")) or is_installed(path))


def is_users_module(module: object) -> bool:
    """Whether this is the script, or a module from a file of the user's."""
    if not issubclass(type(module), ModuleType):
        return False
    namespace = globals_of(module)
    file = namespace.get("__file__")
    return is_users_file(file) if isinstance(file, str) else namespace.get("__name__") == "__main__"


def is_users_class(cls: type) -> bool:
    """A class that cannot be imported counts as the user's, whoever has made it."""
    module_name = getattr(cls, "__module__", "")  # A class that SWIG has made may have none.
    if "<locals>" in cls.__qualname__ or module_name == "__main__":
        return True
    return is_users_module(sys.modules.get(module_name))


def may_name_users_module(module_name: object) -> bool:
    """This also holds for a module that has no file, or that this process has not imported."""
    package = str(module_name).partition(".")[0]
    if package == "budwood" or package in sys.stdlib_module_names:
        return False
    return not is_installed(getattr(sys.modules.get(str(module_name)), "__file__", None) or "")


def globals_of(module: object) -> dict[str, Any]:
    """This is `vars`, except that it does not make a lazy module load."""
    namespace: dict[str, Any] = object.__getattribute__(module, "__dict__")
    return namespace


class PortablePaths:
    """Writes the paths in the user's project and home folder so that a move changes nothing."""

    def __init__(self) -> None:
        folders = {_PROJECT: _project_folder(), "~": os.path.expanduser("~")}
        self._folders = {
            stand_in: folder for stand_in, folder in folders.items() if folder != os.sep
        }

    def shorten(self, text: str) -> str:
        """Returns the text with a stand-in wherever it has one of the two folders."""
        for stand_in, folder in self._folders.items():
            if text == folder:
                return stand_in
            text = text.replace(folder + os.sep, stand_in + os.sep)
        return text

    def expand(self, path: str) -> str:
        """Returns the path on this machine for a path from `shorten`."""
        first, separator, rest = path.partition(os.sep)
        return self._folders.get(first, first) + separator + rest


def _project_folder() -> str:
    """Returns the folder of the user's script or, if a tool or notebook runs, the current one."""
    script = getattr(sys.modules.get("__main__"), "__file__", None) or ""
    is_script = script.endswith(".py") and not script.endswith("__main__.py")
    if is_script and may_name_users_module("__main__"):
        return os.path.dirname(os.path.abspath(script))
    try:
        return os.getcwd()
    except FileNotFoundError:
        return os.sep
