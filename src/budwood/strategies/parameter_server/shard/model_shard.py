"""One server's part of the model.

An update has two phases. First, workers *stage* their gradients on each shard, which checks them.
Then the coordinator *commits* some of those gradients on all shards, which makes the next version.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from budwood.checkpoints.tensor_files import TensorSpec
from budwood.strategies.parameter_server.large_tensors import TensorPlace, empty_tensor, is_large
from budwood.strategies.parameter_server.messages import Push, Settings, Tensors
from budwood.strategies.parameter_server.partition import ModelPartition, ParameterStates
from budwood.strategies.parameter_server.shard.gradient_checks import check_push
from budwood.strategies.parameter_server.shard.held_version import SavedRows
from budwood.strategies.parameter_server.shard.row_changes import RowChanges
from budwood.strategies.parameter_server.shard.shard_tables import ShardTables
from budwood.tables.table import weighted_sum
from budwood.torch import packing

_ROW_WISE_OPTIMIZERS = (torch.optim.SGD, torch.optim.Adagrad, torch.optim.SparseAdam)
"""Without momentum, these optimizers change only the rows that a sparse gradient has."""


@dataclass
class Commit:
    """The coordinator's order to make the next version from staged gradients."""

    factors: dict[int, float]
    """For the number of each lease that is in the update, the factor of its gradient."""
    optimizers: list[int]
    """The optimizers that take a step."""
    settings: Settings
    lr_divisor: int
    """The learning rates are divided by this for one update, to damp a stale gradient."""
    open_leases: set[int]
    """The leases that may be in a later update. What is staged under any other is dropped."""


class FetchedRows(NamedTuple):
    """Rows by table, and the version that they belong to."""

    version: int
    rows: dict[str, np.ndarray]


class _WeightedPush(NamedTuple):
    """A staged gradient, and its factor in an update."""

    push: Push
    factor: float


class Shard:
    """Holds some of the parameters and some rows of each table. Shard 0 also holds all buffers.

    Other processes call the public methods through a `ShardClient`.
    """

    def __init__(self, partition: ModelPartition, number: int) -> None:
        self.version = 0
        self._partition = partition
        self._number = number
        self._parameters = partition.parameters_of(number)
        self._shapes = {name: tuple(each.shape) for name, each in self._parameters.items()}
        specs = {name: layer.table.spec for name, layer in partition.tables.items()}
        self.tables = ShardTables(specs, number, partition.shard_count)
        self._row_changes = RowChanges()
        self.tables.watchers.append(self._note_changed_rows)
        self._staged: dict[int, Push] = {}
        """The gradients that wait for a commit, by the number of their lease."""
        self._held: dict[int, dict[str, np.ndarray]] = {}
        """A copy of every tensor, for each version that is held."""
        self._changed_at: dict[str, int] = {}
        """For each tensor, the version in which it last changed as a whole."""
        self._rows_changed_at: dict[str, np.ndarray] = {}
        """For each parameter that is updated by rows, the version of each row's last change."""

    def start(self, version: int) -> None:
        """Begin at this version, once the parameters have been restored."""
        self.version = version
        self._changed_at = dict.fromkeys(self._tensors(), version)

    def _tensors(self) -> dict[str, Any]:
        if self._number == 0:
            return self._parameters | self._partition.buffers
        return self._parameters

    # Reading, for workers.

    def pull(self, known_version: int, held_version: int | None) -> tuple[int, Tensors]:
        """Returns the held or else the current version, and how it differs from the known one."""
        held = None
        version = self.version
        if held_version is not None and held_version in self._held:
            held = self._held[held_version]
            version = held_version

        older_version = min(known_version, version)
        changes: Tensors = {}
        for name, tensor in self._tensors().items():
            has_changed_whole = self._changed_at[name] > older_version
            if not has_changed_whole and name not in self._rows_changed_at:
                continue
            values = packing.to_array(tensor) if held is None else held[name]
            if has_changed_whole:
                changes[name] = (None, values)
            else:
                rows = np.flatnonzero(self._rows_changed_at[name] > older_version)
                changes[name] = (rows, values[rows])
        return version, changes

    def fetch_rows(self, ids_by_table: dict[str, np.ndarray]) -> FetchedRows:
        rows = {name: self.tables.lookup(name, ids, None) for name, ids in ids_by_table.items()}
        return FetchedRows(self.version, rows)

    def fetch_changed_rows(
        self, ids_by_table: dict[str, np.ndarray], old: int, new: int
    ) -> Tensors:
        """Of the rows of these sorted ids, returns those that changed between the two versions."""
        self.tables.apply_deferred_updates()
        changes: Tensors = {}
        for name, ids in ids_by_table.items():
            places = self._row_changes.changed_places(name, ids, old, new)
            if places.size:
                changes[name] = (places, self.tables.lookup(name, ids[places], None))
        return changes

    def _note_changed_rows(self, name: str, ids: np.ndarray) -> None:
        self._row_changes.note(self.version, name, ids)

    # Updating.

    def stage(self, lease: int, push: Push) -> None:
        """Keep a gradient for a later commit. Raises `Rejected` if it could not be applied."""
        check_push(push, self._shapes, self.tables.dims)
        self._staged[lease] = push

    def commit(self, commit: Commit) -> None:
        """Make the next version. The tables are updated later."""
        self.tables.apply_deferred_updates()  # Each change is noted under its own version.
        pushes = [
            _WeightedPush(self._staged[lease], factor) for lease, factor in commit.factors.items()
        ]
        self._drop_staged_except(commit.open_leases)
        self.version += 1

        rates = {key: value for key, value in commit.settings.items() if key[-1] == "lr"}
        damped_rates = {key: rate / commit.lr_divisor for key, rate in rates.items()}
        self._partition.set_settings(commit.settings | damped_rates)
        for number in commit.optimizers:
            self._step_optimizer(number, pushes, commit)
        self._partition.set_settings(rates)
        self._set_buffers(pushes[-1].push, self.version)

    def commit_buffers(self, lease: int, open_leases: set[int]) -> None:
        """Take the buffers of a batch in which no optimizer took a step.

        The buffers count as changed in the next version, so every pull gets them until then.
        """
        self._set_buffers(self._staged[lease], self.version + 1)
        self._drop_staged_except(open_leases)

    def _drop_staged_except(self, leases: set[int]) -> None:
        self._staged = {lease: push for lease, push in self._staged.items() if lease in leases}

    def _set_buffers(self, push: Push, changed_at: int) -> None:
        for name, (rows, values) in push.buffers.items():
            self._partition.set_tensor(name, rows, values)
            self._changed_at[name] = changed_at

    def _step_optimizer(self, number: int, pushes: list[_WeightedPush], commit: Commit) -> None:
        optimizer = self._partition.optimizers[number]
        trains_own_parameters = False
        for name, group_number in self._partition.trained_by[number].items():
            if name in self._parameters:
                trains_own_parameters = True
                is_row_wise = _is_row_wise(optimizer, optimizer.param_groups[group_number])
                self._set_gradient(name, pushes, is_row_wise)
            elif name in self._partition.tables:
                group_lr = commit.settings[number, group_number, "lr"]
                lr = self._partition.tables[name]._learning_rate(group_lr)
                self._defer_table_update(name, pushes, lr / commit.lr_divisor)
        if trains_own_parameters:
            optimizer.step()
        for parameter in self._parameters.values():
            parameter.grad = None

    def _set_gradient(self, name: str, pushes: list[_WeightedPush], is_row_wise: bool) -> None:
        """Give the parameter the sum of its gradients, and note what the step will change."""
        parameter = self._parameters[name]
        total = None
        for push, factor in pushes:
            if name in push.gradients:
                total = packing.add(total, push.gradients[name], factor, parameter)
        if total is None:
            return
        parameter.grad = total
        if not (is_row_wise and total.is_sparse):
            self._changed_at[name] = self.version
            return
        if name not in self._rows_changed_at:
            self._rows_changed_at[name] = np.full(len(parameter), -1)
        rows = total.indices()[0].numpy()
        self._rows_changed_at[name][rows] = self.version

    def _defer_table_update(self, name: str, pushes: list[_WeightedPush], lr: float) -> None:
        gradient = weighted_sum((push.rows.get(name), factor) for push, factor in pushes)
        if gradient is not None:
            self.tables.defer_update(name, gradient, lr)

    # Holding versions for monitors.

    def hold(self) -> None:
        """Keep the current version readable until it is released."""
        copies = {name: packing.to_array(each, copy=True) for name, each in self._tensors().items()}
        self._held[self.version] = copies
        self.tables.hold(self.version)

    def release(self, version: int) -> None:
        del self._held[version]
        self.tables.release(version)

    def held_tensors(self, version: int) -> dict[str, np.ndarray | TensorSpec]:
        """Of a large tensor, only the spec is returned."""
        return {
            name: TensorSpec.of(array) if is_large(torch.from_numpy(array)) else array
            for name, array in self._held[version].items()
        }

    def read_held_piece(self, version: int, name: str, rows: slice) -> np.ndarray:
        return self._held[version][name][rows]

    def restore_held_tensor(self, version: int, name: str, array: np.ndarray) -> None:
        self._held.setdefault(version, {})[name] = array

    def restore_held_rows(self, version: int, rows: SavedRows) -> None:
        self._held.setdefault(version, {})
        self.tables.restore_held(version, rows)

    # Saving and loading the parameters. Large tensors travel in pieces.

    def parameter_states(self) -> ParameterStates:
        return {name: self._partition.parameter_state(name) for name in self._parameters}

    def set_parameter_states(self, states: ParameterStates) -> None:
        for place, spec in self._partition.set_parameter_states(states):
            tensor = self._partition.tensor_at(place)
            if not is_large(tensor) or TensorSpec.of(tensor) != spec:
                self._partition.state_at(place)[place.key] = empty_tensor(spec)

    def read_piece(self, place: TensorPlace, rows: slice) -> Any:
        return packing.to_array(self._partition.tensor_at(place).detach()[rows])

    def write_piece(self, place: TensorPlace, rows: slice, values: np.ndarray) -> None:
        self._partition.tensor_at(place).detach()[rows] = torch.from_numpy(values)


def _is_row_wise(optimizer: Any, group: dict[str, Any]) -> bool:
    return type(optimizer) in _ROW_WISE_OPTIMIZERS and not group.get("momentum")
