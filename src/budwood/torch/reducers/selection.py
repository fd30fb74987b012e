"""Choosing the transport for gradients, and keeping a reducer for as long as it fits."""

from __future__ import annotations

from typing import Any

from budwood.torch.model_parts import ModelParts, layers_of
from budwood.torch.reducers.base import Reducer
from budwood.torch.reducers.shared_memory import SharedMemoryReducer
from budwood.transport.communicator import GroupCommunicator


def reducer_for(communicator: GroupCommunicator, model: ModelParts) -> Reducer:
    """Returns a reducer that lasts while the membership and the parameters' shapes do."""
    parameters = model.parameters
    layout = tuple((parameter.shape, parameter.dtype) for parameter in parameters)
    reducer: Reducer | None = communicator.mesh.cache.get(layout)
    if reducer is None:
        # This raises if the ranks' models differ in size, which a transport would not notice.
        size = sum(parameter.numel() for parameter in parameters)
        communicator.gather(f"backward of {size} numbers", None)
        reducer_class = _reducer_class(communicator, parameters)
        reducer = reducer_class(communicator, parameters, _sparse_indexes(model))
        communicator.mesh.cache[layout] = reducer
    reducer.parameters = parameters
    return reducer


def _sparse_indexes(model: ModelParts) -> frozenset[int]:
    """Returns the indexes of the weights of layers such as `nn.Embedding(sparse=True)`."""
    sparse_ids = {
        id(layer.weight)
        for layer in layers_of(model.modules)
        if getattr(layer, "sparse", None) is True and hasattr(layer, "weight")
    }
    return frozenset(
        index for index, parameter in enumerate(model.parameters) if id(parameter) in sparse_ids
    )


def _reducer_class(communicator: GroupCommunicator, parameters: list[Any]) -> type[Reducer]:
    is_on_gpus = bool(parameters) and all(parameter.is_cuda for parameter in parameters)
    transport = communicator.transport
    if transport == "auto":
        transport = _best_transport(communicator, is_on_gpus)
    if transport == "shared":
        if not communicator.on_one_host:
            raise ValueError('transport="shared" cannot join workers on several hosts: use "auto"')
        return SharedMemoryReducer

    # This import is late, since some builds of torch lack `torch.distributed`.
    from budwood.torch.reducers.process_groups import GlooReducer, NcclReducer

    if transport == "gloo":
        return GlooReducer
    if not is_on_gpus:
        raise ValueError('transport="nccl" needs a model that is on a GPU')
    return NcclReducer


def _best_transport(communicator: GroupCommunicator, is_on_gpus: bool) -> str:
    if is_on_gpus and communicator.has_whole_gpus:
        return "nccl"
    return "shared" if communicator.on_one_host else "gloo"
