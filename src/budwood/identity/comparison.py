"""Digests by which two running processes find out whether they hold equal values.

No run folder stores these digests, so paths and the order of a dict count, and a large value is
read only in part.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from budwood.identity import data
from budwood.identity.digest import Detail, Digest, Digester
from budwood.identity.places import is_users_class

_MOST_PARTS = 50_000
_MOST_BYTES = 64 << 20
_MOST_DEPTH = 80
_PLAIN_HOLDERS = ("Namespace", "SimpleNamespace", "OrderedDict", "defaultdict")


class ValueDigest(NamedTuple):
    """The digest of one value."""

    value: bytes
    is_whole: bool
    """False for a value that is so large that only some of its parts count."""


def digest_of(value: Any) -> ValueDigest:
    digester = _ComparingDigester()
    return ValueDigest(digester.of(value).value, digester.is_whole)


class _ComparingDigester(Digester):
    """Reads one value within a budget. An open file, a thread or the like counts by its class."""

    def __init__(self) -> None:
        super().__init__(Detail.STATE)
        self.is_whole = True
        self._parts_left = _MOST_PARTS
        self._bytes_left = _MOST_BYTES

    def parts_of(self, value: Any, is_captured: bool = False) -> list[Digest | str]:
        self._parts_left -= 1
        if self._parts_left < 0 or self._bytes_left < 0 or self._depth > _MOST_DEPTH:
            self.is_whole = False
            return [type(value).__name__]
        if type(value) is int:
            return [hex(value)]  # Python refuses to write a long number in decimal.
        if data.is_array(value) and not getattr(value, "is_sparse", False):
            self._bytes_left -= getattr(value, "nbytes", 0)
            self.is_whole &= self._bytes_left >= 0
        return super().parts_of(value, is_captured)

    def _shorten(self, text: str) -> str:
        return text

    def _items(self, container: Any, is_captured: bool) -> list[Digest | str]:
        is_set = isinstance(container, set | frozenset)
        if len(container) > self._parts_left:
            self.is_whole = False
            if is_set:  # Each process would come upon other items first.
                return []
        all_items = container.items() if type(container) is dict else container
        items = list(islice(all_items, self._parts_left))
        if not is_set and data.PLAIN_TYPES.issuperset(map(type, items)):
            self._parts_left -= len(items)
            return [repr(items)]
        digests = self._each(items, is_captured)
        return sorted(digests) if is_set else digests

    def _can_look_into(self, kind: type, is_captured: bool) -> bool:
        return True

    def _state(self, value: Any, is_captured: bool) -> Iterator[Digest | str]:
        parts = list(super()._state(value, is_captured))
        holds_resource = any(isinstance(part, Digest) and part.has_gaps for part in parts)
        holds_settings = is_users_class(type(value)) or type(value).__name__ in _PLAIN_HOLDERS
        if holds_resource and not holds_settings:
            # A library's object that holds a resource is a resource itself.
            parts = [Digest(b"", has_gaps=True)]
        yield from parts
