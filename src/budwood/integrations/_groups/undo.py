"""Undoing what a training step has changed up to its backward pass, so that it can be redone."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Iterable
from typing import Any

import numpy
import torch

from budwood.integrations._attributes import GENERATORS, TORCHS_OWN, fill, fingerprint_of_tensor

_MOST_ITEMS_COPIED = 1000
_MOST_ELEMENTS_COPIED = 1 << 16
_DEEPEST_DICT = 2


class Undo:
    """The attributes of some objects as they are now. Each batch takes one, so it must be cheap.

    Parameters and large tensors are not copied. Instead, `fingerprint` shows whether a step changes
    them before its backward pass.
    """

    def __init__(self, owners: Iterable[Any]) -> None:
        """An owner is an object with attributes, or a dict."""
        self._copies: list[tuple[Any, Any]] = []
        self._lengths: list[tuple[Any, int]] = []
        self._parameters: list[tuple[Any, bool]] = []
        self._large_tensors: list[Any] = []
        for owner in owners:
            self._note_attributes(owner if isinstance(owner, dict) else vars(owner))
            if isinstance(owner, torch.nn.Module):
                self._note_weights(owner)

    def _note_attributes(self, attributes: dict[str, Any]) -> None:
        self._copies.append((attributes, attributes.copy()))
        for name in attributes.keys() - TORCHS_OWN:
            self._note(attributes[name], depth=1)

    def _note_weights(self, layer: Any) -> None:
        for parameter in layer._parameters.values():
            if parameter is not None:
                self._parameters.append((parameter, parameter.requires_grad))
        if layer._buffers:
            self._note(layer._buffers, depth=1)

    def _note(self, value: Any, depth: int) -> None:
        if type(value) is torch.Tensor:
            self._note_tensor(value)
        elif isinstance(value, list | dict | set | deque):
            self._note_container(value, depth)
        elif isinstance(value, numpy.ndarray) and value.size <= _MOST_ELEMENTS_COPIED:
            if value.flags.writeable:
                self._copies.append((value, value.copy()))
        elif isinstance(value, GENERATORS):
            self._copies.append((value, copy.deepcopy(value)))

    def _note_tensor(self, tensor: Any) -> None:
        if tensor.is_inference() or tensor.is_meta or tensor.layout != torch.strided:
            return
        if tensor.numel() <= _MOST_ELEMENTS_COPIED:
            self._copies.append((tensor, tensor.detach().clone()))
        else:
            self._large_tensors.append(tensor)

    def _note_container(self, container: Any, depth: int) -> None:
        if len(container) > _MOST_ITEMS_COPIED and not isinstance(container, deque):
            self._lengths.append((container, len(container)))
            return
        self._copies.append((container, copy.copy(container)))
        if isinstance(container, dict) and depth <= _DEEPEST_DICT:
            for item in container.values():
                self._note(item, depth + 1)

    def fingerprint(self) -> list[Any]:
        """Returns something that compares unequal once a tensor that has no copy has changed."""
        parameters = [parameter for parameter, _ in self._parameters]
        return [fingerprint_of_tensor(each) for each in parameters + self._large_tensors]

    def apply(self) -> bool:
        """Put the attributes back. Returns False if that is not possible for all of them."""
        for container, length in self._lengths:
            if isinstance(container, list):
                del container[length:]
        for target, value in self._copies:
            if not (torch.is_tensor(target) and _are_equal(target, value)):
                fill(target, value)
        for parameter, is_trained in self._parameters:
            parameter.requires_grad_(is_trained)
        return all(len(container) == length for container, length in self._lengths)


def _are_equal(tensor: Any, other: Any) -> bool:
    """An unchanged tensor is left alone, as it may be a view that takes no assignment."""
    return tensor.shape == other.shape and bool(((tensor == other) | other.isnan()).all())
