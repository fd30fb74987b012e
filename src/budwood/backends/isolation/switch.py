"""A *switch* is a setting of a whole process, such as torch's gradient mode."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

STAYS_IN_DRIVER: Any = object()
"""The `default` of a switch that is not sent to the workers."""


class Switch:
    """How to read a switch, and how to put it back."""

    def __init__(
        self,
        name: str,
        read: Callable[[], Any],
        write: Callable[[Any], object] | None = None,
        default: Any = STAYS_IN_DRIVER,
    ) -> None:
        self.name = name
        self.read = read
        """This is called after every attempt. It may return a live dict or list."""
        self.write = write
        """With None, a worker in which the switch has changed is replaced."""
        self.default = default
        """The value in a new interpreter. If the driver has another, the workers get that one."""


def attribute_switch(
    name: str, owner: Any, attribute: str, default: Any = STAYS_IN_DRIVER
) -> Switch:
    """Returns the switch that is one attribute of an object."""
    read = partial(getattr, owner, attribute)
    return Switch(name, read, partial(setattr, owner, attribute), default)


def refill(container: Any, content: Any) -> None:
    """Give a dict or a list this content, in place."""
    container.clear()
    if isinstance(content, dict):
        container.update(content)
    else:
        container.extend(content)


def copied(value: Any) -> Any:
    """Returns a copy of nested dicts and lists, which holds the very same other objects."""
    if type(value) is dict:
        return {key: copied(item) for key, item in value.items()}
    if type(value) is list:
        return list(value)
    return value
