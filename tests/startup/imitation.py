"""Showing Budwood the modules of another system, while all other code keeps those of Linux.

The standard library and psutil choose their code for the real system, and would break if they too
lost names or saw another `sys.platform`.
"""

import builtins
import errno
import os
from types import ModuleType

_real_import = builtins.__import__


def os_error(name):
    """Returns the error that a system call raises for the code with this name."""
    code = getattr(errno, name)
    return OSError(code, os.strerror(code))


def changed(module, missing="", **replacements):
    """Returns a view of a module that lacks the names in the text `missing`, and has new values."""
    missing_names = set(missing.split())

    class View(ModuleType):
        def __getattr__(self, name):
            if name in missing_names:
                raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
            return replacements[name] if name in replacements else getattr(module, name)

        def __setattr__(self, name, value):
            setattr(module, name, value)

    return View(module.__name__)


def show_to_budwood(platform, modules):
    """Have Budwood's imports get these modules. None stands for a module that does not exist."""
    system = changed(_real_import("sys"), platform=platform)

    def import_module(name, globals=None, locals=None, fromlist=(), level=0):
        importer = str((globals or {}).get("__name__"))
        if importer.startswith("budwood.") and level == 0:
            if name == "sys" and importer.startswith("budwood.system."):
                return system
            if name in modules:
                if modules[name] is None:
                    raise ModuleNotFoundError(f"No module named {name!r}", name=name)
                return modules[name]
        return _real_import(name, globals, locals, fromlist, level)

    builtins.__import__ = import_module


def path_of(descriptor):
    return os.readlink(f"/proc/self/fd/{descriptor}")
