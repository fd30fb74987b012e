"""The sequencer's hold on the model: making the next version, and cutting all shards at one."""

from __future__ import annotations

import pickle
import warnings
from typing import Any

import numpy as np

from budwood.strategies.parameter_server.coordinator.training import Update
from budwood.strategies.parameter_server.messages import SchedulerStep
from budwood.strategies.parameter_server.partition import ModelPartition
from budwood.strategies.parameter_server.shard.model_shard import Commit, Shard
from budwood.strategies.parameter_server.shard_client import ShardClient
from budwood.strategies.parameter_server.sharded_tables import Spread
from budwood.strategies.settings import ParameterServer
from budwood.transport.connections import ServerConnection
from budwood.trial.state.objects import Objects


class Versions:
    def __init__(
        self, objects: bytes, lines: list[ServerConnection], strategy: ParameterServer
    ) -> None:
        """`lines` lead to the other servers."""
        for line in lines:
            line.send(objects)
        self._strategy, self.objects = strategy, Objects(pickle.loads(objects))
        self.parts = ModelPartition(self.objects, strategy.servers)
        self.own = Shard(self.parts, 0)
        self._shards = ShardClient([self.own, *lines])
        self._others = range(1, strategy.servers)
        self.is_asked_to_leave = False
        for name, layer in self.parts.tables.items():
            built, layer.table = layer.table, Spread(name, layer.table.spec, self._shards)
            layer.table.load(built.spec, **built.dump())

    @property
    def current(self) -> int:
        return self.own.version

    def start(self, version: int) -> None:
        """The objects have been restored."""
        self._shards.each("start", {n: (version, self.parts.trained(n)) for n in self._others})
        self.own.start(version, {})

    def commit(self, update: Update, still_open: set[int]) -> bool:
        """Returns whether that made a version, which it does if any optimizer took a step."""
        pushed = [(lease, done) for lease, done in update if done and done.optimizers]
        if not pushed:
            for lease in [lease for lease, done in update if done][-1:]:
                self.own.commit_buffers(lease.number, still_open)
            return False
        lease, last = pushed[-1]
        self.parts.set_settings(last.settings_at_step)
        total = sum(done.weight for _, done in pushed) or 1
        commit = Commit(
            {lease.number: done.weight / total for lease, done in pushed},
            sorted({number for _, done in pushed for number in done.optimizers}),
            self.parts.settings(),
            max(1, self.current - lease.version) if self._strategy.staleness_lr else 1,
            still_open,
        )
        self.is_asked_to_leave |= any(self._shards.all("commit", commit))
        for tick in last.scheduler_steps:
            self.tick(tick)
        self.parts.set_settings(last.settings_at_end)
        return True

    def tick(self, tick: SchedulerStep) -> None:
        with warnings.catch_warnings():  # A copy of a scheduler has lost sight of the steps.
            warnings.filterwarnings("ignore", r".*optimizer\.step\(\)")
            self.parts.schedulers[tick.scheduler].step(*tick.args, **tick.kwargs)

    def gather(self) -> None:
        """Bring the objects up to date, for a checkpoint. Tables are fetched as it is written."""
        for trained in self._shards.each("trained", dict.fromkeys(self._others, ())).values():
            self.parts.set_trained(trained)

    def hold(self) -> None:
        self._shards.all("hold", self.current)

    def release(self, version: int) -> None:
        self._shards.all("release", version)

    def held(self, version: int) -> dict[str, Any]:
        """In a form that does not depend on the number of shards."""
        found = self._shards.all("held", version)
        rows = {
            name: [np.concatenate([own["rows"][name][n] for own in found]) for n in (0, 1)]
            for name in self.parts.tables
        }
        return {"tensors": {k: v for own in found for k, v in own["tensors"].items()}, "rows": rows}

    def hold_again(self, version: int, saved: dict[str, Any]) -> None:
        splits = {name: self._shards.split(ids) for name, (ids, _) in saved["rows"].items()}
        for n in range(len(self._shards)):
            tensors = {k: v for k, v in saved["tensors"].items() if self.parts.shard_of[k] == n}
            rows = {
                name: [array[split[n]] for array in saved["rows"][name]]
                for name, split in splits.items()
                if n in split
            }
            self._shards.each("hold", {n: (version, {"tensors": tensors, "rows": rows})})
