"""Noticing that the weights have changed between a step's score and its checkpoint."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from budwood.checkpoints.tensor_files import raw_bytes
from budwood.trial.state import kinds, walk
from budwood.trial.state.samples import sample_of

_MOST_VALUES = 200
"""The search for weights ends after so many values, which bounds the cost of a report."""
_Key = tuple[str, str, int]
"""The path of a module or an array, what was noted of it, and the index of a parameter."""


class ScoredWeights:
    """A fingerprint of the modules and the arrays of floats in the objects of `bw.steps`.

    If one object is named "model", only that one counts. The others then tend to be records, such
    as the best weights so far, which a loop rightly updates after its report.
    """

    def __init__(self, objects: Mapping[str, Any], step: int) -> None:
        self.step = step
        self._fingerprint = dict(_fingerprint(objects))

    def caveat(self, objects: Mapping[str, Any]) -> str | None:
        """Returns a warning if the objects no longer have the weights that they had."""
        for key, now in _fingerprint(objects):
            if self._fingerprint.get(key, now) != now:
                return (
                    f"{key[0]!r} changed after step {self.step} had reported its score, so this "
                    "checkpoint, from the end of that step, is not the state that was scored. "
                    "Train first in each step, and then evaluate and report"
                )
        return None


def _fingerprint(objects: Mapping[str, Any]) -> Iterator[tuple[_Key, object]]:
    roots = {"model": objects["model"]} if "model" in objects else objects
    for node in islice(walk.search(roots, stop_at=_is_a_module_or_optimizer), _MOST_VALUES):
        if kinds.is_torch_module(node.value):
            yield from _of_module(node.name, node.value)
        elif _holds_floats(node.value) and node.value.ndim > 0:
            yield (node.name, "sample", 0), _sample(node.value)


def _of_module(name: str, module: Any) -> Iterator[tuple[_Key, object]]:
    """torch counts most changes. A sample of two parameters shows those made through `.data`."""
    parameters = [each for each in module.parameters() if type(each).__name__ == "Parameter"]
    for index, parameter in enumerate(parameters):
        if not parameter.is_inference():
            yield (name, "changes", index), parameter._version
    trained = [index for index, parameter in enumerate(parameters) if parameter.requires_grad]
    for index in {*trained[:1], *trained[-1:]}:
        if _holds_floats(parameters[index]):
            yield (name, "sample", index), _sample(parameters[index])


def _is_a_module_or_optimizer(value: Any) -> bool:
    """An optimizer and its scheduler lead only to the same parameters, and to their own state."""
    return kinds.is_torch_module(value) or kinds.is_instance(value, "torch.optim", "Optimizer")


def _holds_floats(value: Any) -> bool:
    """Subclasses of tensors do not count, as they may be lazy or spread over several workers."""
    if kinds.is_instance(value, "numpy", "ndarray"):
        return bool(value.dtype.kind == "f")
    if type(value).__name__ not in ("Tensor", "Parameter"):
        return False
    if not kinds.is_instance(value, "torch", "Tensor"):
        return False
    is_dense = str(value.layout) == "torch.strided" and not (value.is_nested or value.is_meta)
    return is_dense and bool(value.is_floating_point())


def _sample(array: Any) -> bytes:
    """As bytes, NaN equals NaN."""
    # After `Tensor.numpy`, a parameter's memory could not be resized, as FSDP2 needs to.
    return bytes(raw_bytes(sample_of(array)).tobytes())
