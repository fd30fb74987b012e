"""Keeping the ranks' replicas of a model the same, and noticing when they are not."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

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
    """Returns the sum of a sample of the elements. The sum is text, so that NaN equals NaN."""
    return repr(sample_of(parameter).double().sum().item())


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
        self._parameters = parameters

    def checksum(self) -> str:
        """Returns the checksum of one parameter, which is another in each collective operation."""
        _, parameter = self._parameter_to_compare()
        return checksum(parameter)

    def require_same(self, checksums: Sequence[str]) -> None:
        """Raise unless every rank's result of `checksum` is the same."""
        for rank, ranks_checksum in enumerate(checksums):
            if ranks_checksum != checksums[0]:
                name, _ = self._parameter_to_compare()
                raise RuntimeError(
                    f"the replicas differ: {name} is not the same on ranks 0 and {rank}. "
                    "Give every trained module to backward, give all state to bw.steps, and let no "
                    "change of the model depend on the rank, the time or a worker's own slice"
                )

    def _parameter_to_compare(self) -> tuple[str, Any]:
        distinct_modules = dict.fromkeys(self._modules)
        named: list[tuple[str, Any]] = [
            pair for module in distinct_modules for pair in module.named_parameters()
        ]
        if not named:
            named = [("a parameter", parameter) for parameter in self._parameters]
        if not named:
            return "", torch.zeros(1)
        # Unlike the count itself, its hash cannot fall into step with the operations of a batch.
        return named[hash((self._communicator.operations,)) % len(named)]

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
            for layer in layers_of(self._modules)
            for name, buffer in layer._buffers.items()
            if buffer is not None and name not in layer._non_persistent_buffers_set
        ]
