"""Keeping the ranks' models the same, and noticing when they are not."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from budwood.transport.communicator import Communicator

_SAMPLE = 256
_ALWAYS_SENT = 1 << 16
"""Elements. Batch norm changes its buffers with no trace, so small ones go unexamined."""
_versions = WeakIdKeyDictionary()


def parts_of(model: Any) -> tuple[list[Any], list[Any]]:
    """Its modules, and the parameters that are trained, each once."""
    if isinstance(model, torch.nn.Module):
        modules, loose = [model], []
    else:
        items = (
            list(model) if isinstance(model, Iterable) and not torch.is_tensor(model) else [model]
        )
        if not all(isinstance(item, torch.nn.Module | torch.Tensor) for item in items):
            raise TypeError(
                "model must be a module, or a list of modules or parameters, "
                f"not {type(model).__name__}"
            )
        modules = [item for item in items if isinstance(item, torch.nn.Module)]
        loose = [item for item in items if torch.is_tensor(item)]
    found = [p for layer in layers_of(modules) for p in layer._parameters.values()] + loose
    return modules, list({id(p): p for p in found if p is not None and p.requires_grad}.values())


def layers_of(modules: list[Any]) -> list[Any]:
    """Parents first, each once. Torch's own walk builds names too, which shows in every batch."""
    found, rest = dict[int, Any](), modules[::-1]
    while rest:
        if (layer := rest.pop()) is not None and id(layer) not in found:
            found[id(layer)] = layer
            rest += reversed(list(layer._modules.values()))
    return list(found.values())


def _buffers(modules: list[Any]) -> list[Any]:
    """Those that are state. The others are caches, which each rank fills as it needs."""
    return [
        buffer
        for layer in layers_of(modules)
        for name, buffer in layer._buffers.items()
        if buffer is not None and name not in layer._non_persistent_buffers_set
    ]


def set_buffers(modules: list[Any], values: dict[int, bytes]) -> None:
    buffers = _buffers(modules)
    for index, data in values.items():
        own = buffers[index]
        own.data.copy_(torch.frombuffer(bytearray(data), dtype=own.dtype).view(own.shape))


def may_have_changed(buffer: Any) -> bool:
    """Since the last call."""
    seen, _versions[buffer] = _versions.get(buffer), buffer._version
    return bool(buffer.numel() <= _ALWAYS_SENT or seen != buffer._version)


def checksum(parameter: Any) -> str:
    flat = parameter.detach().reshape(-1)
    return repr(flat[:: len(flat) // _SAMPLE + 1].double().sum().item())


class Replica:
    def __init__(self, team: Communicator, modules: list[Any], parameters: list[Any]) -> None:
        self._team, self._modules, self._parameters = team, modules, parameters

    def _watched(self) -> tuple[str, Any]:
        """Each operation looks at another parameter."""
        modules = dict.fromkeys(self._modules)
        named = [pair for module in modules for pair in module.named_parameters()]
        named = named or [("a parameter", parameter) for parameter in self._parameters]
        return named[hash((self._team.operations,)) % len(named)] if named else ("", torch.zeros(1))

    def checksum(self) -> str:
        return checksum(self._watched()[1])

    def require_same(self, checksums: Sequence[str]) -> None:
        if len(set(checksums)) > 1:
            rank = next(rank for rank, own in enumerate(checksums) if own != checksums[0])
            raise RuntimeError(
                f"the replicas differ: {self._watched()[0]} is not the same on ranks 0 and {rank}. "
                "Give every trained module to backward, give all state to bw.steps, and let no "
                "change of the model depend on the rank, the time or a worker's own slice"
            )

    def buffers(self) -> dict[int, bytes] | None:
        """From rank 0: those that its slice may have changed, for all to take."""
        changed = {}
        for index, buffer in enumerate(_buffers(self._modules)):
            is_due = may_have_changed(buffer)
            if is_due and self._team.rank == 0 and not buffer.is_sparse and buffer.numel():
                flat = buffer.detach().cpu().contiguous().view(-1)
                changed[index] = flat.view(torch.uint8).numpy().tobytes()
        return changed or None
