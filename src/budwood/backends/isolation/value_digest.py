"""A digest by which two processes find out whether they hold equal values.

Their pickles would not do: those differ in the order of sets and in the addresses of tensors.
"""

from __future__ import annotations

import copyreg
import os
import sys
import zlib
from collections.abc import Iterable
from hashlib import blake2b
from pickle import PickleBuffer
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from budwood.identity.places import is_users_class
from budwood.trial.state import functions

_MOST_PARTS = 50_000
_MOST_BYTES = 64 << 20
_MOST_DEPTH = 40
_SCALARS = (type(None), bool, float, complex, type(Ellipsis))
_PLAIN_HOLDERS = ("Namespace", "SimpleNamespace", "OrderedDict", "defaultdict")


class Digest(NamedTuple):
    """The digest of one value."""

    text: str
    is_whole: bool
    """False for a value that is so large that only its first parts count."""


def digest_of(value: Any) -> Digest:
    describer = _Describer()
    description = repr(describer.describe(value)).encode(errors="replace")
    return Digest(blake2b(description, digest_size=12).hexdigest(), describer.is_whole)


class _Describer:
    """Turns a value into plain data. An open file, a thread or the like counts by its type."""

    def __init__(self) -> None:
        self.is_whole = True
        self._parts_left = _MOST_PARTS
        self._bytes_left = _MOST_BYTES
        self._enclosing_ids: list[int] = []
        self._resources_seen = 0

    def describe(self, value: Any) -> Any:
        self._parts_left -= 1
        cls = type(value)
        if cls in _SCALARS or cls is str:
            return value
        if cls is int:
            return hex(value), cls.__name__  # Python refuses to write a long number in decimal.
        if cls in (bytes, bytearray, PickleBuffer):
            return self._describe_bytes(PickleBuffer(value).raw())
        if issubclass(cls, type) or (cls is FunctionType and "<" not in value.__qualname__):
            return value.__module__, value.__qualname__
        if issubclass(cls, ModuleType):
            return object.__getattribute__(value, "__name__")
        if id(value) in self._enclosing_ids:
            return self._enclosing_ids.index(id(value))
        if len(self._enclosing_ids) >= _MOST_DEPTH:
            self.is_whole = False
            return None
        self._enclosing_ids.append(id(value))
        try:
            return cls.__name__, self._describe_content(value)
        except Exception:  # The value cannot be pickled.
            self._resources_seen += 1
            return cls.__name__
        finally:
            self._enclosing_ids.pop()

    def _describe_content(self, value: Any) -> Any:
        cls = type(value)
        if cls in (list, tuple):
            return len(value), self._describe_each(value)
        if cls is dict:
            return len(value), self._describe_each(value.items())
        if cls is FunctionType:  # Lambdas and inner functions share their names with others.
            held = functions.closure_variables(value) + functions.defaults(value)
            parts = self._describe_each(variable.value for variable in held)
            return value.__module__, value.__qualname__, value.__code__.co_firstlineno, parts
        if issubclass(cls, set | frozenset):
            if len(value) > self._parts_left:  # Each process would come upon other items first.
                self.is_whole = False
                return len(value)
            return sorted(map(repr, self._describe_each(value)))
        if issubclass(cls, os.PathLike):
            return os.fspath(value)
        torch = sys.modules.get("torch")
        if torch is not None and issubclass(cls, torch.Tensor):
            data = value.detach().reshape(-1)[:_MOST_BYTES].cpu().contiguous().view(torch.uint8)
            return str(value.dtype), tuple(value.shape), self._describe_bytes(data.numpy().data)
        return self._describe_object(value)

    def _describe_object(self, value: Any) -> Any:
        cls = type(value)
        reduce = copyreg.dispatch_table.get(cls)
        reduced: Any = reduce(value) if reduce else value.__reduce_ex__(5)
        if isinstance(reduced, str):
            return reduced
        resources_before = self._resources_seen
        _, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
        parts = [self._describe_each(part or ()) for part in ([arguments, state], items, pairs)]
        holds_settings = is_users_class(cls) or cls.__name__ in _PLAIN_HOLDERS
        if self._resources_seen > resources_before and not holds_settings:
            return None  # A library's object that holds a resource is a resource itself.
        return parts

    def _describe_each(self, values: Iterable[Any]) -> list[Any]:
        descriptions = []
        for value in values:
            if self._parts_left <= 0:
                self.is_whole = False
                break
            descriptions.append(self.describe(value))
        return descriptions

    def _describe_bytes(self, data: memoryview) -> tuple[int, int]:
        first_bytes = data[: self._bytes_left]
        self._bytes_left -= len(first_bytes)
        if self._bytes_left == 0:
            self.is_whole = False
        return len(data), zlib.crc32(first_bytes)
