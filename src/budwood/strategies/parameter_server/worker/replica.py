"""A worker's copy of the model: keeping it at a version, and turning `step()` into a push."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from budwood.errors import UnsupportedByParameterServer
from budwood.strategies.parameter_server.messages import (
    BatchJob,
    BatchResult,
    Proceed,
    Push,
    Reply,
    SchedulerStep,
    Settings,
    Tensors,
)
from budwood.strategies.parameter_server.partition import ModelPartition
from budwood.strategies.parameter_server.shard.model_shard import Shard
from budwood.strategies.parameter_server.shard_client import ShardClient
from budwood.strategies.parameter_server.worker.change_detector import ChangeDetector
from budwood.strategies.parameter_server.worker.row_prefetcher import RowPrefetcher
from budwood.strategies.parameter_server.worker.worker_table import WorkerTable
from budwood.tables.table import SparseGradient
from budwood.torch import packing
from budwood.torch.replicas import may_have_changed
from budwood.trial.batch_loop import Batch

_NO_VERSION = -1


class WorkerReplica:
    """Patches the function's objects, so that their steps are recorded for the servers to take.

    Attributes:
        known_versions: For each shard, the version of the shard's tensors that the worker has.
    """

    def __init__(
        self,
        partition: ModelPartition,
        shards: ShardClient,
        step_scheduler: Callable[[SchedulerStep], object],
        undo_patches: ExitStack,
    ) -> None:
        """`step_scheduler` is called for a scheduler's step that comes outside a batch."""
        self.known_versions = [_NO_VERSION] * len(shards)
        self.prefetcher = RowPrefetcher(shards)
        self._partition = partition
        self._shards = shards
        self._step_scheduler_outside_batch = step_scheduler
        self._held_version: int | None = None
        """The earlier version that the worker scores for a monitor, if any."""
        self._known_settings = partition.settings()
        """The optimizers' settings, as they last went to or came from the coordinator."""
        self._group_counts = self._count_groups()
        self._change_detector = ChangeDetector(partition.parameters)
        self._batch: BatchResult | None = None
        """What the loop's body has done with the open batch so far. None between batches."""
        self._pushes: list[Push] = []
        """Each shard's part of the open batch's gradient."""
        self._patch_objects(undo_patches)

    def _patch_objects(self, undo_patches: ExitStack) -> None:
        def patch(target: Any, name: str, value: Any) -> None:
            # The only attribute that may be missing is a flag, which then counts as False.
            undo_patches.callback(setattr, target, name, getattr(target, name, False))
            setattr(target, name, value)

        for number, optimizer in enumerate(self._partition.optimizers):
            patch(optimizer, "step", partial(self._on_optimizer_step, number))
            # A scaler must unscale the gradients on the worker, and not leave that to `step`.
            patch(optimizer, "_step_supports_amp_scaling", False)
        for number, scheduler in enumerate(self._partition.schedulers):
            # A subclass gets the method, since an attribute would be in the scheduler's state dict.
            step = staticmethod(partial(self._on_scheduler_step, number))
            cls = type(scheduler)
            patch(scheduler, "__class__", type(cls.__name__, (cls,), {"step": step}))
        for name, layer in self._partition.tables.items():
            table = WorkerTable(
                name, layer.table.spec, self._shards, self.prefetcher, lambda: self._held_version
            )
            patch(layer, "table", table)
        undo_patches.enter_context(register_optimizer_step_pre_hook(self._on_unpatched_step))

    # Following the servers.

    def refresh(self, reply: Reply) -> None:
        """Bring the objects to the reply's version. The reply itself holds shard 0's tensors."""
        self._held_version = reply.version if reply.is_held else None
        pull_args = {
            shard: (known_version, self._held_version)
            for shard, known_version in enumerate(self.known_versions)
            if shard != 0 and known_version != reply.version
        }
        pulled = self._shards.call(Shard.pull, pull_args)
        self._set_tensors(0, reply.version, reply.tensors)
        for shard, (version, tensors) in pulled.items():
            self._set_tensors(shard, version, tensors)

        if reply.settings != self._partition.settings():
            self._partition.set_settings(reply.settings)
        self._known_settings = reply.settings
        self._partition.set_scheduler_states(reply.scheduler_states)
        self._change_detector.remember(all_checksums=isinstance(reply.instruction, Proceed))

    def _set_tensors(self, shard: int, version: int, tensors: Tensors) -> None:
        self.known_versions[shard] = version
        for name, (rows, values) in tensors.items():
            try:
                self._partition.set_tensor(name, rows, values)
            except (KeyError, RuntimeError) as error:
                raise UnsupportedByParameterServer(
                    f"{name} of the first worker does not fit this one's model ({error!r})",
                    "all must build the same",
                ) from None

    # Noticing what the function has changed.

    def require_unchanged(self) -> None:
        """Raise if the function has changed a parameter since the last refresh."""
        self._change_detector.require_unchanged()

    def take_changed_settings(self) -> Settings:
        """Returns the optimizers' settings that the coordinator has yet to be told."""
        if self._count_groups() != self._group_counts:
            raise UnsupportedByParameterServer(
                "an optimizer has got a new group", "add it above bw.steps"
            )
        known = self._known_settings
        current = self._partition.settings()
        self._known_settings = current
        if current == known:
            return {}
        return {key: value for key, value in current.items() if known.get(key) != value}

    def _count_groups(self) -> list[int]:
        return [len(optimizer.param_groups) for optimizer in self._partition.optimizers]

    # Recording a batch.

    @property
    def has_stepped(self) -> bool:
        """An optimizer's `step` has been called in the open batch."""
        return self._batch is not None and bool(self._batch.optimizers)

    @property
    def has_unused_gradient(self) -> bool:
        """No optimizer has stepped in the open batch, and no overflow of a gradient explains it."""
        if self.has_stepped:
            return False
        gradients = [parameter.grad for parameter in self._partition.parameters.values()]
        return all(each.sum().isfinite() for each in gradients if each is not None)

    def begin_batch(self, batch: Batch, job: BatchJob) -> None:
        self.prefetcher.begin_batch(batch, job, version=self.known_versions[0])
        self._batch = BatchResult(push=None)
        self._pushes = [Push() for _ in range(len(self._shards))]

    def end_batch(self, lease: int, weight: float) -> BatchResult:
        """Stage the gradient on all shards but shard 0, whose part goes with the result."""
        batch = self._batch
        assert batch is not None
        self._batch = None
        self.prefetcher.end_batch()
        batch.weight = weight
        batch.settings_at_end = self.take_changed_settings()
        batch.push = self._pushes[0]
        for name, buffer in self._partition.buffers.items():
            if may_have_changed(buffer):
                batch.push.buffers[name] = (None, packing.to_array(buffer))
        if batch.optimizers:
            args = {shard: (lease, self._pushes[shard]) for shard in range(1, len(self._shards))}
            self._shards.call(Shard.stage, args)
        return batch

    def _on_optimizer_step(self, number: int, closure: Any = None) -> None:
        batch = self._batch
        if closure is not None:
            raise UnsupportedByParameterServer(
                "step() takes no closure", "the optimizer runs on the servers"
            )
        if batch is None:
            raise UnsupportedByParameterServer(
                "step() needs a batch", "call it in a loop over bw.batches"
            )
        if number in batch.optimizers:
            raise UnsupportedByParameterServer(
                "an optimizer took two steps in one batch", "a batch is one gradient"
            )
        batch.optimizers.append(number)
        batch.settings_at_step |= self.take_changed_settings()
        groups = self._partition.optimizers[number].param_groups
        for name, group_number in self._partition.trained_by[number].items():
            if name in self._partition.tables:
                self._record_table_gradient(name, groups[group_number])
            else:
                self._record_parameter_gradient(name)

    def _record_parameter_gradient(self, name: str) -> None:
        gradient = self._partition.parameters[name].grad
        if gradient is not None:
            shard = self._partition.shard_of[name]
            self._pushes[shard].gradients[name] = packing.pack(gradient)

    def _record_table_gradient(self, name: str, group: dict[str, Any]) -> None:
        gradient = self._partition.tables[name]._take_gradient(group)
        if gradient is None:
            return
        ids, values = gradient
        for shard, index in self._shards.split(ids).items():
            self._pushes[shard].rows[name] = SparseGradient(ids[index], values[index])

    def _on_scheduler_step(self, number: int, *args: Any, **kwargs: Any) -> None:
        step = SchedulerStep(
            scheduler=number,
            args=tuple(_without_tensor(value) for value in args),
            kwargs={name: _without_tensor(value) for name, value in kwargs.items()},
        )
        if self._batch is None:
            self._step_scheduler_outside_batch(step)
        else:
            self._batch.scheduler_steps.append(step)

    def _on_unpatched_step(self, *_: Any) -> None:
        """torch calls this before the `step` of any optimizer that the servers do not hold."""
        if self._batch is not None:
            raise UnsupportedByParameterServer(
                "an optimizer that bw.steps was not given took a step",
                "give it to bw.steps itself, or in a list or a dict",
            )


def _without_tensor(value: Any) -> Any:
    return value.item() if torch.is_tensor(value) else value
