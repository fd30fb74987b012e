"""Changing a framework's objects for the length of one call."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any


class Overrides(ExitStack):
    """A context manager that sets attributes of single objects, and puts them back at its end."""

    def set(self, owner: Any, name: str, value: Any) -> None:
        attributes = vars(owner)
        if name in attributes:
            self.callback(attributes.__setitem__, name, attributes[name])
        else:
            self.callback(attributes.pop, name, None)
        attributes[name] = value

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Have `wrapper` called in place of a method, with that method as its first argument."""
        self.set(owner, name, partial(wrapper, getattr(owner, name)))
