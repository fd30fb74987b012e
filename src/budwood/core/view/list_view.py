"""Handing out the core's lists so that nobody can change them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar, overload

T = TypeVar("T")


class ListView(Sequence[T]):
    """A read-only view of a list. It copies nothing, and converts an item only when it is read."""

    def __init__(self, source: Sequence[Any], convert: Callable[[Any], T] | None = None) -> None:
        self._source = source
        self._convert = convert

    def __len__(self) -> int:
        return len(self._source)

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[T]: ...
    def __getitem__(self, index: int | slice) -> Any:
        found = self._source[index]
        if self._convert is None:
            return found
        if isinstance(index, slice):
            return list(map(self._convert, found))
        return self._convert(found)
