"""The objects that behave differently in later versions of Python."""

from __future__ import annotations

import types
import warnings
from typing import Any

_LAZY_IMPORT = getattr(types, "LazyImportType", None)


def is_a_lazy_import(value: Any) -> bool:
    """From Python 3.15 on, a module's variable holds a placeholder until `lazy import` is done."""
    return type(value) is _LAZY_IMPORT


def resolved(value: Any) -> Any:
    """Returns what a lazy import stands for, and any other value as it is."""
    return value.resolve() if is_a_lazy_import(value) else value


def reduced(value: Any, protocol: int) -> Any:
    """Returns `value.__reduce_ex__(protocol)`.

    Python 3.12 and 3.13 warn that the iterators of `itertools` will no longer have this method. The
    user has not asked for it, and the callers cope with its absence.
    """
    if type(value).__module__ != "itertools":
        return value.__reduce_ex__(protocol)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return value.__reduce_ex__(protocol)
