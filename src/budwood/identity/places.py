"""Where code and files are: whose a module is, and paths that hold on another machine."""

from __future__ import annotations

import os
import sys

_PROJECT = "<project>"


def is_users_module(module_name: object) -> bool:
    """Returns False for Budwood, for the standard library and for installed packages."""
    package = str(module_name).partition(".")[0]
    if package == "budwood" or package in sys.stdlib_module_names:
        return False
    file = getattr(sys.modules.get(str(module_name)), "__file__", None) or ""
    return "-packages" not in file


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
    if is_script and is_users_module("__main__"):
        return os.path.dirname(os.path.abspath(script))
    try:
        return os.getcwd()
    except FileNotFoundError:
        return os.sep
