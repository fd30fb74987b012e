"""The model as the coordinator sees it: all shards, which go from version to version together."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from budwood.checkpoints.streamed import StreamedTensor
from budwood.checkpoints.tensor_files import TensorSpec
from budwood.strategies.parameter_server.coordinator.remote_parameters import RemoteParameters
from budwood.strategies.parameter_server.coordinator.training_work import Update
from budwood.strategies.parameter_server.large_tensors import row_slices
from budwood.strategies.parameter_server.messages import CoordinatorArrived, SchedulerStep
from budwood.strategies.parameter_server.partition import ModelPartition
from budwood.strategies.parameter_server.pipeline import Pipeline
from budwood.strategies.parameter_server.shard.held_version import SavedRows, SavedVersion
from budwood.strategies.parameter_server.shard.model_shard import Commit, Shard
from budwood.strategies.parameter_server.shard.shard_tables import ShardTables
from budwood.strategies.parameter_server.shard_client import ShardClient
from budwood.strategies.parameter_server.sharded_tables import ShardedTable
from budwood.strategies.settings import ParameterServer
from budwood.trial.state.objects import Objects


class VersionedModel:
    """Makes each version on all shards, and holds earlier versions for the monitors.

    Attributes:
        objects: The coordinator's copy of the objects of `bw.steps`, which checkpoints save and
            restore. The parameters of other shards are up to date only after `gather`.
        local_shard: Shard 0, which is in the coordinator's own process.
        has_terminated_server: Another server has had SIGTERM, so the trial must save and end.
    """

    def __init__(
        self, pickled_objects: bytes, servers: list[Pipeline], settings: ParameterServer
    ) -> None:
        """`servers` are the connections to the other servers, which build their shards now."""
        for server in servers:
            server.tell(CoordinatorArrived())
        self._remote_parameters = RemoteParameters(servers)
        self.objects = Objects(self._remote_parameters.unpickle(pickled_objects))
        self.partition = ModelPartition(self.objects, settings.servers)
        self.local_shard = Shard(self.partition, 0)
        self.has_terminated_server = False
        self._settings = settings
        self._shards = ShardClient([self.local_shard, *servers])
        self._move_tables_to_shards()

    def _move_tables_to_shards(self) -> None:
        for name, layer in self.partition.tables.items():
            built = layer.table
            layer.table = ShardedTable(name, built.spec, self._shards)
            layer.table.load(built.spec, **built.dump())

    @property
    def version(self) -> int:
        return self.local_shard.version

    def start(self, version: int) -> None:
        """Send each shard its parameters. Call this once the objects have been restored."""
        self._remote_parameters.scatter(self.partition)
        self._copy_own_optimizer_states()
        self._shards.call_all(Shard.start, version)

    def _copy_own_optimizer_states(self) -> None:
        """A restore has only mapped them from the checkpoint's files, which will be removed."""
        for name in self.partition.parameters_of(0):
            for place in self.partition.large_tensors_of(name):
                if place.optimizer is not None:
                    state = self.partition.state_at(place)
                    state[place.key] = state[place.key].clone()

    def gather(self) -> None:
        """Bring the objects up to date for a checkpoint, which fetches all that is large itself."""
        self._remote_parameters.gather(self.partition)

    # Making versions.

    def commit(self, update: Update, open_leases: set[int]) -> bool:
        """Apply an update. Returns whether that made a version, which needs an optimizer's step."""
        not_skipped = [(lease, result) for lease, result in update if result is not None]
        stepped = [(lease, result) for lease, result in not_skipped if result.optimizers]
        if not stepped:
            if not_skipped:
                last_lease, _ = not_skipped[-1]
                self.local_shard.commit_buffers(last_lease.number, open_leases)
            return False

        # All workers run the same loop body, so the last one's settings and schedulers count.
        last_lease, last_result = stepped[-1]
        self.partition.set_settings(last_result.settings_at_step)
        total_weight = sum(result.weight for _, result in stepped) or 1
        staleness = self.version - last_lease.version
        commit = Commit(
            factors={lease.number: result.weight / total_weight for lease, result in stepped},
            optimizers=sorted({number for _, result in stepped for number in result.optimizers}),
            settings=self.partition.settings(),
            lr_divisor=max(1, staleness) if self._settings.staleness_lr else 1,
            open_leases=open_leases,
        )
        # A server answers a commit with whether it has had SIGTERM.
        if any(self._shards.call_all(Shard.commit, commit)):
            self.has_terminated_server = True
        for step in last_result.scheduler_steps:
            self.step_scheduler(step)
        self.partition.set_settings(last_result.settings_at_end)
        return True

    def step_scheduler(self, step: SchedulerStep) -> None:
        with warnings.catch_warnings():
            # A scheduler that was pickled cannot see its optimizer's steps, and would warn.
            warnings.filterwarnings("ignore", r".*optimizer\.step\(\)")
            self.partition.schedulers[step.scheduler].step(*step.args, **step.kwargs)

    # Holding versions.

    def hold(self) -> None:
        """Keep the current version readable until it is released."""
        self._shards.call_all(Shard.hold)

    def release(self, version: int) -> None:
        self._shards.call_all(Shard.release, version)

    def save_held(self, version: int) -> SavedVersion:
        """Returns a held version in a form that does not depend on the number of shards."""
        saved = SavedVersion(tensors={}, rows={})
        for shard, tensors in enumerate(self._shards.call_all(Shard.held_tensors, version)):
            for name, held in tensors.items():
                saved["tensors"][name] = self._held_tensor_to_save(shard, version, name, held)
        rows_by_shard = self._shards.call_all(ShardTables.save_held, version)
        for name in self.partition.tables:
            ids, values = zip(*(rows[name] for rows in rows_by_shard), strict=True)
            saved["rows"][name] = [np.concatenate(ids), np.concatenate(values)]
        return saved

    def _held_tensor_to_save(self, shard: int, version: int, name: str, held: Any) -> Any:
        if not isinstance(held, TensorSpec):
            return held
        pieces = partial(self._fetch_held_pieces, shard, version, name, held)
        return StreamedTensor(held.shape, held.dtype, pieces)

    def _fetch_held_pieces(
        self, shard: int, version: int, name: str, spec: TensorSpec
    ) -> Iterator[np.ndarray]:
        for rows in row_slices(spec):
            yield self._shards.call_one(shard, Shard.read_held_piece, version, name, rows)

    def restore_held(self, version: int, saved: SavedVersion) -> None:
        """Hold a version again that `save_held` has returned. This uses `saved` up."""
        while saved["tensors"]:
            name, tensor = saved["tensors"].popitem()
            args = (version, name, np.asarray(tensor).copy())
            self._shards.call_one(self.partition.shard_of[name], Shard.restore_held_tensor, *args)
        rows_by_shard: list[SavedRows] = [{} for _ in range(len(self._shards))]
        for name, (ids, values) in saved["rows"].items():
            for shard, index in self._shards.split(ids).items():
                rows_by_shard[shard][name] = (ids[index], values[index])
        for shard, rows in enumerate(rows_by_shard):
            self._shards.call_one(shard, Shard.restore_held_rows, version, rows)
