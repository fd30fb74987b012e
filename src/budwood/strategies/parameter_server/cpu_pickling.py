"""Pickling models, optimizers and results for a process that may have no GPU."""

from __future__ import annotations

import copyreg
import io
from typing import Any

import torch

from budwood.checkpoints.code_pickler import CodePickler
from budwood.torch.packing import to_array


def dumps(value: Any) -> bytes:
    """Pickle the value so that its tensors are loaded onto the CPU."""
    file = io.BytesIO()
    _CpuPickler(file, protocol=5).dump(value)
    return file.getvalue()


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


def rebuild_tensor(array: Any, dtype: Any, requires_grad: bool, is_parameter: bool) -> Any:
    """Mid-step checkpoints name this function, if they hold a tensor that `evaluate` returned."""
    tensor = torch.from_numpy(array).to(dtype)
    if is_parameter:
        return torch.nn.Parameter(tensor, requires_grad)
    return tensor.requires_grad_(requires_grad)
