"""Reading the `model` argument of `backward`, `evaluate` and the like."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch


class ModelParts(NamedTuple):
    """What a `model` argument consists of."""

    modules: list[Any]
    """The modules that were given, without the layers inside them."""
    parameters: list[Any]
    """The parameters that are trained, each once."""


def parts_of(model: Any) -> ModelParts:
    """`model` is a module or a parameter, or several of these."""
    if isinstance(model, torch.nn.Module):
        return ModelParts([model], _trained_parameters([model], []))
    is_collection = isinstance(model, Iterable) and not torch.is_tensor(model)
    items = list(model) if is_collection else [model]
    if not all(isinstance(item, torch.nn.Module | torch.Tensor) for item in items):
        raise TypeError(
            "model must be a module, or a list of modules or parameters, "
            f"not {type(model).__name__}"
        )
    modules = [item for item in items if isinstance(item, torch.nn.Module)]
    tensors = [item for item in items if torch.is_tensor(item)]
    return ModelParts(modules, _trained_parameters(modules, tensors))


def _trained_parameters(modules: list[Any], tensors: list[Any]) -> list[Any]:
    in_layers = [each for layer in layers_of(modules) for each in layer._parameters.values()]
    by_id = {
        id(parameter): parameter
        for parameter in in_layers + tensors
        if parameter is not None and parameter.requires_grad
    }
    return list(by_id.values())


def layers_of(modules: list[Any]) -> list[Any]:
    """Returns the modules and all the layers inside them, each once, with parents first.

    torch's own `modules` also builds each layer's name, which is too slow for every batch.
    """
    layers_by_id: dict[int, Any] = {}
    stack = modules[::-1]
    while stack:
        layer = stack.pop()
        if layer is not None and id(layer) not in layers_by_id:
            layers_by_id[id(layer)] = layer
            stack.extend(reversed(list(layer._modules.values())))
    return list(layers_by_id.values())
