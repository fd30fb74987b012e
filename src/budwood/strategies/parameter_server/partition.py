"""Sorting the objects of `bw.steps`: what the servers hold, and which server holds what."""

from __future__ import annotations

import copyreg
import io
from collections.abc import Iterator
from typing import Any

import cloudpickle
import torch

from budwood.errors import UnsupportedByParameterServer
from budwood.strategies.parameter_server.messages import Settings
from budwood.torch.embedding import Embedding
from budwood.torch.packing import to_array
from budwood.trial.inherit.optimizer_settings import is_lr_scheduler
from budwood.trial.state.objects import Objects

Trained = dict[str, tuple[Any, list[Any]]]
"""Parameters by name, each with the state that each optimizer has for it."""


def _distinct(values: Iterator[Any]) -> list[Any]:
    return list({id(value): value for value in values}.values())


class ModelPartition:
    """The servers hold the optimizers, their schedulers, and every module that those train."""

    def __init__(self, objects: Objects, shards: int) -> None:
        found = objects.all_values()
        self.optimizers = _distinct(v for _, v in found if isinstance(v, torch.optim.Optimizer))
        self.schedulers = _distinct(value for _, value in found if is_lr_scheduler(value))
        self.served = [*self.optimizers, *self.schedulers]
        self.parameters: dict[str, Any] = {}
        self.tables: dict[str, Embedding] = {}
        self._buffers: dict[str, tuple[Any, str]] = {}
        self._names: dict[int, str] = {}
        trained = [id(p) for o in self.optimizers for g in o.param_groups for p in g["params"]]
        for name, value in found:
            self._consider(name, value, set(trained))
        self._check(trained)
        self.trained_by = [
            {self._names[id(p)]: g for g, own in enumerate(o.param_groups) for p in own["params"]}
            for o in self.optimizers
        ]
        """For each optimizer: its parameters and tables, each with the number of its group."""
        self.shard_of, loads = dict.fromkeys(self._buffers, 0), [0] * shards
        for name, parameter in sorted(self.parameters.items(), key=lambda p: -p[1].numel()):
            self.shard_of[name] = lightest = loads.index(min(loads))
            loads[lightest] += parameter.numel()

    def _consider(self, name: str, value: Any, trained: set[int]) -> None:
        if torch.is_tensor(value) and id(value) in trained:
            self.served.append(value)
            self._add(name, value, self.parameters, value)
        if not isinstance(value, torch.nn.Module):
            return
        has_a_table = any(isinstance(layer, Embedding) for layer in value.modules())
        if trained and not has_a_table and trained.isdisjoint(map(id, value.parameters())):
            return
        self.served.append(value)
        for path, layer in value.named_modules(prefix=name):
            if isinstance(layer, Embedding):
                self._add(path, layer.anchor, self.tables, layer)
            for key, parameter in layer.named_parameters(recurse=False):
                if torch.nn.parameter.is_lazy(parameter):
                    raise UnsupportedByParameterServer(
                        f"{path} has no shape yet", "call it once above bw.steps"
                    )
                self._add(f"{path}.{key}", parameter, self.parameters, parameter)
            for key, buffer in layer.named_buffers(recurse=False):
                if key not in layer._non_persistent_buffers_set and not buffer.is_sparse:
                    self._add(f"{path}.{key}", buffer, self._buffers, (layer, key))

    def _add(self, name: str, tensor: Any, into: dict[str, Any], value: Any) -> None:
        if id(tensor) not in self._names:
            self._names[id(tensor)], into[name] = name, value

    def _check(self, trained: list[int]) -> None:
        if not self.served:
            raise UnsupportedByParameterServer(
                "bw.steps has no torch model", "give it the model and the optimizer"
            )
        if not self._names.keys() >= set(trained):
            raise UnsupportedByParameterServer(
                "an optimizer has parameters of a module that bw.steps was not given", "give it"
            )
        if len(set(trained)) < len(trained):
            raise UnsupportedByParameterServer(
                "two optimizers share a parameter", "give each its own"
            )
        scheduled = [scheduler.optimizer for scheduler in self.schedulers]
        if any(optimizer not in self.optimizers for optimizer in scheduled):
            raise UnsupportedByParameterServer(
                "a scheduler's optimizer was not given to bw.steps", "give it"
            )
        for optimizer in self.optimizers:
            if hasattr(optimizer.step, "_wrapped_by_lr_sched") and optimizer not in scheduled:
                raise UnsupportedByParameterServer(
                    "an LR scheduler was not given to bw.steps",
                    "give it, or each worker would count only its own batches",
                )

    @property
    def buffers(self) -> dict[str, Any]:
        """Looked up each time, as a layer may replace one."""
        return {name: layer._buffers[key] for name, (layer, key) in self._buffers.items()}

    def put(self, name: str, rows: Any, values: Any) -> None:
        """Set a parameter or a buffer, or those rows of it."""
        if name in self._buffers:
            layer, key = self._buffers[name]
            own = layer._buffers[key]
            own.data = torch.tensor(values).to(own)
        elif rows is None:
            self.parameters[name].detach().copy_(torch.from_numpy(values))
        else:
            own = self.parameters[name].detach()
            own[torch.from_numpy(rows)] = torch.from_numpy(values).to(own)

    def trained(self, shard: int) -> Trained:
        return {
            name: (to_array(own), [optimizer.state.get(own) for optimizer in self.optimizers])
            for name, own in self.parameters.items()
            if self.shard_of[name] == shard
        }

    def set_trained(self, trained: Trained) -> None:
        for name, (values, states) in trained.items():
            self.put(name, None, values)
            for optimizer, state in zip(self.optimizers, states, strict=True):
                if state is not None:
                    optimizer.state[self.parameters[name]] = state

    def settings(self) -> Settings:
        return {
            (o, g, key): value.item() if torch.is_tensor(value) else value
            for o, optimizer in enumerate(self.optimizers)
            for g, group in enumerate(optimizer.param_groups)
            for key, value in group.items()
            if isinstance(value, int | float | tuple) or getattr(value, "shape", None) == ()
        }

    def set_settings(self, settings: Settings) -> None:
        for (o, g, key), value in settings.items():
            group = self.optimizers[o].param_groups[g]
            group[key] = group[key].fill_(value) if torch.is_tensor(group.get(key)) else value

    def schedules(self) -> list[dict[str, Any]]:
        """What workers are told of each scheduler."""
        return [
            {k: v for k, v in vars(own).items() if isinstance(v, int | float) or k == "_last_lr"}
            for own in self.schedulers
        ]


def _rebuild(array: Any, dtype: Any, requires_grad: bool, is_parameter: bool) -> Any:
    tensor = torch.from_numpy(array).to(dtype)
    if is_parameter:
        return torch.nn.Parameter(tensor, requires_grad)
    return tensor.requires_grad_(requires_grad)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided:
            facts = value.dtype, value.requires_grad, type(value) is torch.nn.Parameter
            return _rebuild, (to_array(value), *facts)
        if isinstance(value, torch.optim.Optimizer):  # By itself, it would drop its attributes.
            state = {name: item for name, item in vars(value).items() if name != "step"}
            return copyreg.__newobj__, (type(value),), state  # type: ignore[attr-defined]
        return super().reducer_override(value)


def dumps(value: Any) -> bytes:
    """For a process that has no GPU."""
    file = io.BytesIO()
    _Pickler(file, protocol=5).dump(value)
    return file.getvalue()
