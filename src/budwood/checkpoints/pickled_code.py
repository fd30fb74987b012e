"""The compiled code in a pickle, which only the version of Python that compiled it can run.

A pickle holds the code of each lambda, and of each function and class that the script defines.
Another version of Python would take that code for its own, and might crash or compute nonsense.
"""

from __future__ import annotations

import sys
import types
from typing import Any

from budwood.checkpoints.manifest import CodeOfAnotherPython
from budwood.system.instructions import has_the_layout_of_this_python

THIS_PYTHON = f"Python {sys.version_info.major}.{sys.version_info.minor}"
_CONTENT = 6
_FILE = 10
_QUALIFIED_NAME = 12
"""These are indexes into the arguments of `types.CodeType`."""
_CURE = "Use that version for this checkpoint and its run, or start a new run"


def load_code(python: str, *arguments: Any) -> types.CodeType:
    """Pickles name this function, so its name and its arguments are a format on disk."""
    if python != THIS_PYTHON:
        raise _refusal(python, arguments)
    return types.CodeType(*arguments)


def find_builtin_type(name: str) -> Any:
    """Stands in for cloudpickle's `_builtin_type`, with which earlier releases pickled code."""
    if name == "CodeType":
        return _load_unmarked_code
    from cloudpickle.cloudpickle import _builtin_type

    return _builtin_type(name)


def _load_unmarked_code(*arguments: Any) -> types.CodeType:
    if not has_the_layout_of_this_python(arguments[_CONTENT]):
        raise _refusal("another version of Python", arguments)
    return types.CodeType(*arguments)


def _refusal(python: str, arguments: tuple[Any, ...]) -> CodeOfAnotherPython:
    code = f"the code of {arguments[_QUALIFIED_NAME]} from {arguments[_FILE]}"
    return CodeOfAnotherPython(
        f"{THIS_PYTHON} cannot run {code} in a checkpoint, which {python} has compiled. {_CURE}"
    )


def refuse_if_pythons_own(module: str, name: str) -> None:
    """Call this for a name in a pickle that was not found. Python's private names come and go."""
    if module.partition(".")[0] in sys.stdlib_module_names:
        raise CodeOfAnotherPython(
            f"{THIS_PYTHON} lacks {module}.{name}, which another version of Python has written "
            f"into a checkpoint. {_CURE}"
        )
