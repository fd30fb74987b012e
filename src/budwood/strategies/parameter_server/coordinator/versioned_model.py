"""The model as the coordinator sees it: all shards, which go from version to version together."""

from __future__ import annotations

import pickle
import warnings

import numpy as np

from budwood.strategies.parameter_server.coordinator.training_work import Update
from budwood.strategies.parameter_server.messages import SchedulerStep
from budwood.strategies.parameter_server.partition import ModelPartition
from budwood.strategies.parameter_server.pipeline import Pipeline
from budwood.strategies.parameter_server.shard.held_version import SavedVersion
from budwood.strategies.parameter_server.shard.model_shard import Commit, Shard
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
            server.tell(pickled_objects)
        self.objects = Objects(pickle.loads(pickled_objects))
        self.partition = ModelPartition(self.objects, settings.servers)
        self.local_shard = Shard(self.partition, 0)
        self.has_terminated_server = False
        self._settings = settings
        self._shards = ShardClient([self.local_shard, *servers])
        self._remote_shards = range(1, settings.servers)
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
        args = {
            shard: (version, self.partition.parameter_states(shard))
            for shard in self._remote_shards
        }
        self._shards.call(Shard.start, args)
        self.local_shard.start(version, {})

    def gather(self) -> None:
        """Bring the objects up to date for a checkpoint. Tables are fetched as it is written."""
        no_args = dict.fromkeys(self._remote_shards, ())
        for states in self._shards.call(Shard.parameter_states, no_args).values():
            self.partition.set_parameter_states(states)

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
        by_shard = self._shards.call_all(Shard.save_held, version)
        saved = SavedVersion(tensors={}, rows={})
        for of_shard in by_shard:
            saved["tensors"].update(of_shard["tensors"])
        for name in self.partition.tables:
            ids, values = zip(*(of_shard["rows"][name] for of_shard in by_shard), strict=True)
            saved["rows"][name] = [np.concatenate(ids), np.concatenate(values)]
        return saved

    def restore_held(self, version: int, saved: SavedVersion) -> None:
        """Hold a version again that `save_held` has returned."""
        by_shard = [SavedVersion(tensors={}, rows={}) for _ in range(len(self._shards))]
        for name, tensor in saved["tensors"].items():
            by_shard[self.partition.shard_of[name]]["tensors"][name] = tensor
        for name, (ids, values) in saved["rows"].items():
            for shard, index in self._shards.split(ids).items():
                by_shard[shard]["rows"][name] = (ids[index], values[index])
        for shard, of_shard in enumerate(by_shard):
            self._shards.call_one(shard, Shard.restore_held, version, of_shard)
