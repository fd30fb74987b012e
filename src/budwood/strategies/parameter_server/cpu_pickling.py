"""Pickling models, optimizers and results for a process that may have no GPU."""

from __future__ import annotations

import copyreg
import io
from collections.abc import Callable
from typing import Any

import torch

from budwood.checkpoints import pickling
from budwood.checkpoints.code_pickler import CodePickler
from budwood.checkpoints.tensor_files import TensorSpec
from budwood.strategies.parameter_server.large_tensors import TensorPlace, empty_tensor
from budwood.strategies.parameter_server.partition import ModelPartition
from budwood.torch.packing import to_array

StandIn = Callable[[int, TensorPlace, TensorSpec], Any]
"""Makes what stands for the tensor that the shard of that number keeps at that place."""


def dumps(value: Any) -> bytes:
    """Pickle the value so that its tensors are loaded onto the CPU."""
    file = io.BytesIO()
    _CpuPickler(file, protocol=5).dump(value)
    return file.getvalue()


def dump_for_shard(objects: dict[str, Any], partition: ModelPartition, shard: int) -> bytes:
    """Pickle the objects of `bw.steps` without the large tensors that other shards hold."""
    left_out = {
        id(partition.tensor_at(place)): (partition.shard_of[name], place)
        for name in partition.parameters
        if partition.shard_of[name] != shard
        for place in partition.large_tensors_of(name)
    }
    file = io.BytesIO()
    _ShardPickler(file, left_out).dump(objects)
    return file.getvalue()


def load_for_shard(pickled: bytes, stand_in: StandIn) -> dict[str, Any]:
    """Unpickle what `dump_for_shard` returned."""
    stand_ins = {(__name__, empty_stand_in.__name__): stand_in}
    objects: dict[str, Any] = pickling.loads(pickled, stand_ins)
    return objects


def empty_stand_in(shard: int, place: TensorPlace, spec: TensorSpec) -> Any:
    return empty_tensor(spec)


class _CpuPickler(CodePickler):
    """Pickles dense tensors as arrays, and optimizers with all of their attributes."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided:
            is_parameter = type(value) is torch.nn.Parameter
            return rebuild_tensor, (to_array(value), value.dtype, value.requires_grad, is_parameter)
        if isinstance(value, torch.optim.Optimizer):
            # An optimizer's own pickle would drop the attributes that a subclass has added.
            state = {name: item for name, item in vars(value).items() if name != "step"}
            return copyreg.__newobj__, (type(value),), state  # type: ignore[attr-defined]
        return super().reducer_override(value)


class _ShardPickler(_CpuPickler):
    """Also leaves some tensors out. `left_out` has the shard and the place of each, by its `id`."""

    def __init__(self, file: io.BytesIO, left_out: dict[int, tuple[int, TensorPlace]]) -> None:
        super().__init__(file, protocol=5)
        self._left_out = left_out

    def reducer_override(self, value: Any) -> Any:
        if id(value) not in self._left_out:
            return super().reducer_override(value)
        args = (*self._left_out[id(value)], TensorSpec.of(value))
        is_parameter = type(value) is torch.nn.Parameter
        return _rebuild_left_out, (empty_stand_in, args, value.requires_grad, is_parameter)


def _rebuild_left_out(stand_in: StandIn, args: Any, requires_grad: bool, is_parameter: bool) -> Any:
    return _with_flags(stand_in(*args), requires_grad, is_parameter)


def rebuild_tensor(array: Any, dtype: Any, requires_grad: bool, is_parameter: bool) -> Any:
    """Mid-step checkpoints name this function, if they hold a tensor that `evaluate` returned."""
    return _with_flags(torch.from_numpy(array).to(dtype), requires_grad, is_parameter)


def _with_flags(tensor: Any, requires_grad: bool, is_parameter: bool) -> Any:
    if is_parameter:
        return torch.nn.Parameter(tensor, requires_grad)
    return tensor.requires_grad_(requires_grad)
