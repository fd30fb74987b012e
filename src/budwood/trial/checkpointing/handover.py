"""The state of a group as one message, for a worker that joins.

The message is an index, and then the raw bytes of each tensor. The sender makes no copy of a
tensor, and the receiver copies only the tensors that it will keep.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Container
from typing import Any

from budwood.checkpoints import pickling
from budwood.checkpoints.tensor_files import raw_bytes
from budwood.system.torch_devices import device_for

_LENGTH_BYTES = 8
_ALIGNMENT = 64
_Pickled = tuple[bytes, list[str]]
"""A pickle, and the keys of the arrays that were taken out of it."""


def _padding(length: int) -> bytes:
    return bytes(-length % _ALIGNMENT)


def pack(facts: Any, values: dict[str, Any], only_read: Container[str]) -> list[Any]:
    """The pieces of the message. The values must not change until the pieces have been sent.

    The receiver will keep nothing of the values whose names are in `only_read`.
    """
    pieces: list[Any] = []
    spans: dict[str, tuple[int, int]] = {}
    length = 0

    def store(tensor: Any) -> str:
        nonlocal length
        key = str(len(spans))
        data = raw_bytes(tensor)
        spans[key] = length, length + len(data)
        pieces.extend([data, _padding(len(data))])
        length += len(data) + len(pieces[-1])
        return key

    def pickled(some: dict[str, Any]) -> _Pickled:
        file = io.BytesIO()
        buffer_keys = pickling.dump(some, file, store)
        return file.getvalue(), buffer_keys

    borrowed = pickled({name: value for name, value in values.items() if name in only_read})
    kept = pickled({name: value for name, value in values.items() if name not in only_read})
    index = pickle.dumps((facts, borrowed, kept, spans))
    index += _padding(_LENGTH_BYTES + len(index))
    return [len(index).to_bytes(_LENGTH_BYTES), index, *pieces]


class Handover:
    """A message that has been received. Its values can be taken out more than once."""

    def __init__(self, message: bytearray) -> None:
        view = memoryview(message)
        end_of_index = _LENGTH_BYTES + int.from_bytes(view[:_LENGTH_BYTES])
        index = pickle.loads(view[_LENGTH_BYTES:end_of_index])
        self.facts, self._borrowed, self._kept, self._spans = index
        self._data = view[end_of_index:]

    def values(self) -> dict[str, Any]:
        return {**self._load(self._borrowed, copy=False), **self._load(self._kept, copy=True)}

    def _load(self, pickled: _Pickled, copy: bool) -> Any:
        import numpy

        def borrow(key: str) -> Any:
            start, end = self._spans[key]
            return numpy.asarray(self._data[start:end])

        def array(key: str) -> Any:
            return borrow(key).copy() if copy else borrow(key)

        def tensor(key: str, device: str) -> Any:
            import torch

            return torch.from_numpy(borrow(key)).to(device_for(torch, device), copy=copy)

        text, buffer_keys = pickled
        return pickling.load(io.BytesIO(text), map(array, buffer_keys), tensor)
