"""Sorting the objects of `bw.steps`: what the servers hold, and which shard holds what."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from budwood.checkpoints.tensor_files import TensorSpec
from budwood.errors import UnsupportedByParameterServer
from budwood.strategies.parameter_server.large_tensors import TensorPlace, is_large, spec_if_large
from budwood.strategies.parameter_server.messages import Settings
from budwood.torch.embedding import Embedding
from budwood.torch.packing import to_array
from budwood.trial.inherit.optimizer_settings import is_lr_scheduler
from budwood.trial.state.objects import Objects


class ParameterState(NamedTuple):
    """All that training has made of one parameter. Each large tensor is only a `TensorSpec`."""

    values: Any
    optimizer_states: list[Any]
    """The state that each optimizer has for the parameter, or None where it has no state."""


ParameterStates = dict[str, ParameterState]


class _BufferPlace(NamedTuple):
    """Where a buffer is kept. The tensor itself is not remembered, as its layer may replace it."""

    layer: Any
    key: str


class ModelPartition:
    """Names the tensors and tables that the servers hold, and assigns each tensor to a shard.

    The servers hold the optimizers, their schedulers, and every module that an optimizer trains.
    Each process of a trial builds this from its own copy of the objects, and gets the same names.

    Attributes:
        served: The objects that the servers hold.
        parameters: The parameters of those objects by name, whether or not they are trained.
        tables: The `Embedding` layers by name. The rows of each are spread over all shards.
        trained_by: For each optimizer, the names of its parameters and tables, each with the
            number of its parameter group.
        shard_of: The number of the shard that holds each parameter and each buffer.
    """

    def __init__(self, objects: Objects, shard_count: int) -> None:
        self.shard_count = shard_count
        named_values = objects.all_values()
        values = _distinct(value for _, value in named_values)
        self.optimizers = [value for value in values if isinstance(value, torch.optim.Optimizer)]
        self.schedulers = [value for value in values if is_lr_scheduler(value)]
        self.served = [*self.optimizers, *self.schedulers]
        self.parameters: dict[str, Any] = {}
        self.tables: dict[str, Embedding] = {}
        self._buffers: dict[str, _BufferPlace] = {}
        self._names_by_id: dict[int, str] = {}

        trained_ids = {id(parameter) for parameter in self._trained_parameters()}
        for name, value in named_values:
            if torch.is_tensor(value) and id(value) in trained_ids:
                self._add_tensor(name, value)
            elif isinstance(value, torch.nn.Module) and _is_served(value, trained_ids):
                self._add_module(name, value)
        self._check_optimizers()
        self._check_schedulers()
        self._check_tables()
        self._require_a_table_for_each_layer()
        self.trained_by = [self._group_numbers(optimizer) for optimizer in self.optimizers]
        self.shard_of = self._assign_shards(shard_count)

    # Building the partition.

    def _trained_parameters(self) -> list[Any]:
        groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]
        return [parameter for group in groups for parameter in group["params"]]

    def _add_tensor(self, name: str, tensor: Any) -> None:
        self.served.append(tensor)
        if self._give_name(tensor, name):
            self.parameters[name] = tensor

    def _add_module(self, name: str, module: Any) -> None:
        self.served.append(module)
        for path, layer in module.named_modules(prefix=name):
            self._add_layer(path, layer)

    def _add_layer(self, path: str, layer: Any) -> None:
        # An optimizer holds a table by its anchor, so the anchor gets the table's name.
        if isinstance(layer, Embedding) and self._give_name(layer.anchor, path):
            self.tables[path] = layer
        for key, parameter in layer.named_parameters(recurse=False):
            if torch.nn.parameter.is_lazy(parameter):
                raise UnsupportedByParameterServer(
                    f"{path} has no shape yet", "call it once above bw.steps"
                )
            if self._give_name(parameter, f"{path}.{key}"):
                self.parameters[f"{path}.{key}"] = parameter
        for key, buffer in layer.named_buffers(recurse=False):
            if key in layer._non_persistent_buffers_set or buffer.is_sparse:
                continue
            if self._give_name(buffer, f"{path}.{key}"):
                self._buffers[f"{path}.{key}"] = _BufferPlace(layer, key)

    def _give_name(self, tensor: Any, name: str) -> bool:
        """Returns False if the tensor has a name already, as tied weights do."""
        if id(tensor) in self._names_by_id:
            return False
        self._names_by_id[id(tensor)] = name
        return True

    def _check_optimizers(self) -> None:
        if not self.served:
            raise UnsupportedByParameterServer(
                "bw.steps has no torch model", "give it the model and the optimizer"
            )
        trained = self._trained_parameters()
        if any(id(parameter) not in self._names_by_id for parameter in trained):
            raise UnsupportedByParameterServer(
                "an optimizer has parameters of a module that bw.steps was not given", "give it"
            )
        if len(_distinct(trained)) < len(trained):
            raise UnsupportedByParameterServer(
                "two optimizers share a parameter", "give each its own"
            )

    def _check_schedulers(self) -> None:
        scheduled = [scheduler.optimizer for scheduler in self.schedulers]
        if any(optimizer not in self.optimizers for optimizer in scheduled):
            raise UnsupportedByParameterServer(
                "a scheduler's optimizer was not given to bw.steps", "give it"
            )
        for optimizer in self.optimizers:
            has_a_scheduler = hasattr(optimizer.step, "_wrapped_by_lr_sched")
            if has_a_scheduler and optimizer not in scheduled:
                raise UnsupportedByParameterServer(
                    "an LR scheduler was not given to bw.steps",
                    "give it, or each worker would count only its own batches",
                )

    def _check_tables(self) -> None:
        """Each shard has an equal share of a table's `max_memory`, which must hold something."""
        for name, layer in self.tables.items():
            for section in layer.table.spec.sections().values():
                if section.capacity is not None and section.capacity < self.shard_count:
                    raise UnsupportedByParameterServer(
                        f"the max_memory of {name} has room for {section.capacity} rows, which "
                        f"{self.shard_count} servers cannot share",
                        "raise it, or use fewer servers",
                    )

    def _require_a_table_for_each_layer(self) -> None:
        name_of_table: dict[int, str] = {}
        for name, layer in self.tables.items():
            first_name = name_of_table.setdefault(id(layer.table), name)
            if first_name != name:
                raise UnsupportedByParameterServer(
                    f"{first_name} and {name} have one table, which the servers would train as two",
                    "call one Embedding for both features",
                )

    def _group_numbers(self, optimizer: Any) -> dict[str, int]:
        return {
            self._names_by_id[id(parameter)]: number
            for number, group in enumerate(optimizer.param_groups)
            for parameter in group["params"]
        }

    def _assign_shards(self, shard_count: int) -> dict[str, int]:
        """Shard 0 gets all buffers. Each parameter, largest first, goes to the emptiest shard."""
        shard_of = dict.fromkeys(self._buffers, 0)
        sizes = {name: parameter.numel() for name, parameter in self.parameters.items()}
        loads = [0] * shard_count
        for name in sorted(sizes, key=lambda name: -sizes[name]):
            emptiest = loads.index(min(loads))
            shard_of[name] = emptiest
            loads[emptiest] += sizes[name]
        return shard_of

    # Reading and changing this process's copy of the objects.

    @property
    def buffers(self) -> dict[str, Any]:
        return {name: layer._buffers[key] for name, (layer, key) in self._buffers.items()}

    def parameters_of(self, shard: int) -> dict[str, Any]:
        return {
            name: parameter
            for name, parameter in self.parameters.items()
            if self.shard_of[name] == shard
        }

    def set_tensor(self, name: str, rows: Any, values: Any) -> None:
        """Set a buffer or a parameter from an array. With `rows`, only those rows are set."""
        if name in self._buffers:
            layer, key = self._buffers[name]
            buffer = layer._buffers[key]
            buffer.data = torch.tensor(values).to(buffer)
            return
        parameter = self.parameters[name].detach()
        if rows is None:
            parameter.copy_(torch.from_numpy(values))
        else:
            parameter[torch.from_numpy(rows)] = torch.from_numpy(values).to(parameter)

    def parameter_state(self, name: str) -> ParameterState:
        parameter = self.parameters[name]
        values = TensorSpec.of(parameter) if is_large(parameter) else to_array(parameter)
        states = [optimizer.state.get(parameter) for optimizer in self.optimizers]
        for number, state in enumerate(states):
            if type(state) is dict:
                states[number] = {key: spec_if_large(item) for key, item in state.items()}
        return ParameterState(values, states)

    def set_parameter_states(self, states: ParameterStates) -> list[tuple[TensorPlace, TensorSpec]]:
        """Returns the large tensors, which are left to the caller: they keep their old values."""
        large_tensors = []
        for name, (values, optimizer_states) in states.items():
            if isinstance(values, TensorSpec):
                large_tensors.append((TensorPlace(name), values))
            else:
                self.set_tensor(name, None, values)
            for number, state in enumerate(optimizer_states):
                if state is not None:
                    large_tensors += self._set_optimizer_state(name, number, state)
        return large_tensors

    def _set_optimizer_state(
        self, name: str, number: int, state: Any
    ) -> list[tuple[TensorPlace, TensorSpec]]:
        states = self.optimizers[number].state
        old_state = states.get(self.parameters[name], {})
        states[self.parameters[name]] = state
        items = state.items() if type(state) is dict else ()
        specs = {key: item for key, item in items if isinstance(item, TensorSpec)}
        for key in specs:
            state[key] = old_state.get(key)
        return [(TensorPlace(name, number, key), spec) for key, spec in specs.items()]

    def large_tensors_of(self, name: str) -> list[TensorPlace]:
        """Returns the places of the large ones among a parameter and its optimizer states."""
        parameter = self.parameters[name]
        places = [TensorPlace(name)]
        for number, optimizer in enumerate(self.optimizers):
            if type(state := optimizer.state.get(parameter)) is dict:
                places += [TensorPlace(name, number, key) for key in state]
        return [place for place in places if is_large(self.tensor_at(place))]

    def tensor_at(self, place: TensorPlace) -> Any:
        if place.optimizer is None:
            return self.parameters[place.name]
        return self.state_at(place)[place.key]

    def state_at(self, place: TensorPlace) -> dict[Any, Any]:
        """Returns the optimizer's state that holds the place."""
        assert place.optimizer is not None
        state: dict[Any, Any] = self.optimizers[place.optimizer].state[self.parameters[place.name]]
        return state

    def settings(self) -> Settings:
        """Returns the numbers and tuples in the optimizers' parameter groups."""
        settings: Settings = {}
        for optimizer_number, optimizer in enumerate(self.optimizers):
            for group_number, group in enumerate(optimizer.param_groups):
                for key, value in group.items():
                    if isinstance(value, int | float | tuple):
                        settings[optimizer_number, group_number, key] = value
                    elif getattr(value, "shape", None) == ():
                        number = value.item() if torch.is_tensor(value) else value
                        settings[optimizer_number, group_number, key] = number
        return settings

    def set_settings(self, settings: Settings) -> None:
        for (optimizer_number, group_number, key), value in settings.items():
            group = self.optimizers[optimizer_number].param_groups[group_number]
            if torch.is_tensor(group.get(key)):
                group[key].fill_(value)
            else:
                group[key] = value

    def scheduler_states(self) -> list[dict[str, Any]]:
        """Returns the attributes of each scheduler that the function on a worker may read."""
        return [
            {
                name: value
                for name, value in vars(scheduler).items()
                if isinstance(value, int | float) or name == "_last_lr"
            }
            for scheduler in self.schedulers
        ]

    def set_scheduler_states(self, states: list[dict[str, Any]]) -> None:
        for scheduler, state in zip(self.schedulers, states, strict=True):
            vars(scheduler).update(state)


def _distinct(values: Iterable[Any]) -> list[Any]:
    return list({id(value): value for value in values}.values())


def _is_served(module: Any, trained_ids: set[int]) -> bool:
    """If no parameter is trained at all, the servers hold every module."""
    if not trained_ids or any(isinstance(layer, Embedding) for layer in module.modules()):
        return True
    return any(id(parameter) in trained_ids for parameter in module.parameters())
