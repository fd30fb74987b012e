"""Keeping the ranks' replicas of a model the same, and noticing when they are not."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from budwood.system.torch_devices import widest_float
from budwood.torch.model_parts import layers_of
from budwood.transport.communicator import Communicator
from budwood.trial.state.samples import sample_of

_LARGEST_BUFFER_ALWAYS_SENT = 1 << 16
"""Batch norm changes its buffers without a trace, so a buffer of so few elements is always sent."""
_last_seen_versions = WeakIdKeyDictionary()
"""For each buffer, torch's count of its changes at the last call of `may_have_changed`."""

BufferValues = dict[int, bytes]
"""The contents of some buffers, by each buffer's index among those of the model."""


def may_have_changed(buffer: Any) -> bool:
    """Returns whether the buffer may have changed since the last call for it."""
    last_seen = _last_seen_versions.get(buffer)
    _last_seen_versions[buffer] = buffer._version
    return bool(buffer.numel() <= _LARGEST_BUFFER_ALWAYS_SENT or last_seen != buffer._version)


def checksum(parameter: Any) -> str:
    """Returns a checksum of a sample of the elements. It is text, so that NaN equals NaN."""
    is_plain = type(parameter) is torch.nn.Parameter and parameter.layout == torch.strided
    if is_plain and parameter.is_cpu and parameter.dtype in (torch.float32, torch.float64):
        # This runs for every batch, and numpy is the quicker with so few elements.
        return str(zlib.crc32(sample_of(parameter.numpy(force=True)).tobytes()))
    sample = sample_of(parameter).to(widest_float(torch, parameter.device))
    return repr(sample.sum().item())


def _can_be_sent(buffer: Any) -> bool:
    return not buffer.is_sparse and buffer.numel() > 0


def _bytes_of(buffer: Any) -> bytes:
    flat = buffer.detach().cpu().contiguous().view(-1)
    return bytes(flat.view(torch.uint8).numpy().tobytes())


class Replica:
    """One rank's copy of the model, which must stay the same as the leader's copy."""

    def __init__(
        self, communicator: Communicator, modules: list[Any], parameters: list[Any]
    ) -> None:
        self._communicator = communicator
        self._modules = modules
        self._layers = layers_of(modules)
        self._parameters = parameters

    def checksum(self) -> str:
        """Returns the checksum of one parameter, which is another in each collective operation."""
        return checksum(self._parameter_to_compare())

    def require_same(self, checksums: Sequence[str]) -> None:
        """Raise unless every rank's result of `checksum` is the same."""
        for rank, ranks_checksum in enumerate(checksums):
            if ranks_checksum != checksums[0]:
                name = self._name_of(self._parameter_to_compare())
                raise RuntimeError(
                    f"the replicas differ: {name} is not the same on ranks 0 and {rank}. "
                    "Give every trained module to backward, give all state to bw.steps, and let no "
                    "change of the model depend on the rank, the time or a worker's own slice"
                )

    def _parameter_to_compare(self) -> Any:
        slots = [each for layer in self._layers for each in layer._parameters.values()]
        parameters = [each for each in slots if each is not None] or self._parameters
        if not parameters:
            return torch.zeros(1)
        # Unlike the count itself, its hash cannot fall into step with the operations of a batch.
        return parameters[hash((self._communicator.operations,)) % len(parameters)]

    def _name_of(self, parameter: Any) -> str:
        named = (pair for module in self._modules for pair in module.named_parameters())
        return next((name for name, each in named if each is parameter), "a parameter")

    def changed_buffers(self) -> BufferValues:
        """Returns the buffers that the leader's slice may have changed. Other ranks return none."""
        changed = {}
        is_leader = self._communicator.rank == 0
        for index, buffer in enumerate(self._persistent_buffers()):
            # Every rank keeps track of the changes, since it may become the leader.
            is_changed = may_have_changed(buffer)
            if is_changed and is_leader and _can_be_sent(buffer):
                changed[index] = _bytes_of(buffer)
        return changed

    def all_buffers(self) -> BufferValues:
        buffers = enumerate(self._persistent_buffers())
        return {index: _bytes_of(buffer) for index, buffer in buffers if _can_be_sent(buffer)}

    def set_buffers(self, values: BufferValues) -> None:
        buffers = self._persistent_buffers()
        for index, data in values.items():
            buffer = buffers[index]
            flat = torch.frombuffer(bytearray(data), dtype=buffer.dtype)
            buffer.data.copy_(flat.view(buffer.shape))

    def _persistent_buffers(self) -> list[Any]:
        """The other buffers are caches, which each rank fills as it needs them."""
        return [
            buffer
            for layer in self._layers
            for name, buffer in layer._buffers.items()
            if buffer is not None and name not in layer._non_persistent_buffers_set
        ]
