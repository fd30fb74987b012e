"""The base of every pickler that may come upon the user's functions and classes."""

from __future__ import annotations

import sys
from importlib import import_module
from operator import getitem
from types import CodeType, ModuleType
from typing import Any

import cloudpickle

from budwood.checkpoints.pickled_code import THIS_PYTHON, load_code
from budwood.system.objects import is_a_lazy_import


class CodePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles as cloudpickle does, and also the modules that cloudpickle does not recognise.

    Compiled code is marked with the version of Python, so that no other version runs it.
    """

    def reducer_override(self, value: Any) -> Any:
        if type(value) is CodeType:
            _, arguments = self.dispatch_table[CodeType](value)
            return load_code, (THIS_PYTHON, *arguments)
        if is_a_lazy_import(value):
            return getitem, ([value.resolve()], 0)
        # cloudpickle knows no subclass of a module's type, which `torch.backends.cudnn` has.
        is_odd_module = type(value) is not ModuleType and issubclass(type(value), ModuleType)
        if is_odd_module and sys.modules.get(name := value.__name__) is value:
            return import_module, (name,)
        return super().reducer_override(value)
