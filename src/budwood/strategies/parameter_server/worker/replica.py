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
    BatchResult,
    Proceed,
    Push,
    Reply,
    SchedulerStep,
    Settings,
)
from budwood.strategies.parameter_server.partition import ModelPartition
from budwood.strategies.parameter_server.shard_client import ShardClient
from budwood.strategies.parameter_server.sharded_tables import Remote
from budwood.tables.table import SparseGradient
from budwood.torch import packing, replicas


class WorkerReplica:
    def __init__(
        self,
        parts: ModelPartition,
        shards: ShardClient,
        tick: Callable[[SchedulerStep], object],
        exits: ExitStack,
    ) -> None:
        """`tick` takes a scheduler's step outside a batch. `exits` puts the objects back."""
        self._parts, self._shards, self._tick_outside = parts, shards, tick
        self.have = [-1] * len(shards)
        self._held: int | None = None
        self._told: Settings = parts.settings()
        self._groups = [len(optimizer.param_groups) for optimizer in parts.optimizers]
        self._batch: BatchResult | None = None
        self._pushes: list[Push] = []
        self._named, self._looks = list(parts.parameters.items()), 0
        self._look(False)
        self._take_over(exits)

    def _take_over(self, exits: ExitStack) -> None:
        def swap(target: Any, name: str, value: Any) -> None:
            exits.callback(setattr, target, name, getattr(target, name, False))
            setattr(target, name, value)

        for n, optimizer in enumerate(self._parts.optimizers):
            swap(optimizer, "step", partial(self._step, n))
            swap(optimizer, "_step_supports_amp_scaling", False)  # A scaler must unscale here.
        for n, scheduler in enumerate(self._parts.schedulers):
            # Not an attribute, which would be part of its state_dict.
            kind, step = type(scheduler), staticmethod(partial(self._tick, n))
            swap(scheduler, "__class__", type(kind.__name__, (kind,), {"step": step}))
        for name, layer in self._parts.tables.items():
            swap(layer, "table", Remote(name, layer.table.spec, self._shards, lambda: self._held))
        exits.enter_context(register_optimizer_step_pre_hook(self._refuse_stranger))

    def _refuse_stranger(self, *_: Any) -> None:
        if self._batch is not None:
            raise UnsupportedByParameterServer(
                "an optimizer that bw.steps was not given took a step",
                "give it to bw.steps itself, or in a list or a dict",
            )

    def refresh(self, reply: Reply) -> None:
        self._held = reply.version if reply.is_held else None
        behind = {n: (v, self._held) for n, v in enumerate(self.have) if n and v != reply.version}
        pulled = {0: (reply.version, reply.tensors)} | self._shards.each("pull", behind)
        for n, (version, tensors) in pulled.items():
            self.have[n] = version
            for name, packed in tensors.items():
                try:
                    self._parts.put(name, *packed)
                except (KeyError, RuntimeError) as error:
                    raise UnsupportedByParameterServer(
                        f"{name} of the first worker does not fit this one's model ({error!r})",
                        "all must build the same",
                    ) from None
        if reply.settings != self._parts.settings():
            self._parts.set_settings(reply.settings)
        self._told = reply.settings
        for scheduler, told in zip(self._parts.schedulers, reply.schedules, strict=True):
            vars(scheduler).update(told)
        self._look(at_all=isinstance(reply.instruction, Proceed))

    def _look(self, at_all: bool) -> None:
        """A change through `.data` shows only in a checksum. A batch pays for one of those."""
        self._looks += 1
        watched = (
            self._named if at_all else self._named[self._looks % (len(self._named) or 1) :][:1]
        )
        self._sums = [(name, own, replicas.checksum(own)) for name, own in watched]
        self._versions = [parameter._version for _, parameter in self._named]

    def require_unchanged(self) -> None:
        seen = zip(self._named, self._versions, strict=True)
        changed = [name for (name, own), version in seen if own._version != version]
        for name in changed or [n for n, own, was in self._sums if replicas.checksum(own) != was]:
            raise UnsupportedByParameterServer(
                f"the function changed {name} by itself",
                "only an optimizer that is given to bw.steps can change the servers' model",
            )

    def changed_settings(self) -> Settings:
        now, told = self._parts.settings(), self._told
        if [len(optimizer.param_groups) for optimizer in self._parts.optimizers] != self._groups:
            raise UnsupportedByParameterServer(
                "an optimizer has got a new group", "add it above bw.steps"
            )
        self._told = now
        return {} if now == told else {k: v for k, v in now.items() if told.get(k) != v}

    @property
    def has_stepped(self) -> bool:
        return bool(self._batch and self._batch.optimizers)

    def begin_batch(self) -> None:
        self._batch, self._pushes = BatchResult(None), [Push() for _ in self.have]

    def _step(self, number: int, closure: Any = None) -> None:
        if closure is not None:
            raise UnsupportedByParameterServer(
                "step() takes no closure", "the optimizer runs on the servers"
            )
        if (batch := self._batch) is None:
            raise UnsupportedByParameterServer(
                "step() needs a batch", "call it in a loop over bw.batches"
            )
        if number in batch.optimizers:
            raise UnsupportedByParameterServer(
                "an optimizer took two steps in one batch", "a batch is one gradient"
            )
        batch.optimizers.append(number)
        batch.settings_at_step |= self.changed_settings()
        parts = self._parts
        for name, g in parts.trained_by[number].items():
            if name not in parts.tables:
                if (gradient := parts.parameters[name].grad) is not None:
                    self._pushes[parts.shard_of[name]].gradients[name] = packing.pack(gradient)
            elif rows := parts.tables[name]._take_gradient(
                parts.optimizers[number].param_groups[g]
            ):
                for n, own in self._shards.split(rows.ids).items():
                    self._pushes[n].rows[name] = SparseGradient(rows.ids[own], rows.values[own])

    def _tick(self, number: int, *args: Any, **kwargs: Any) -> None:
        def plain(value: Any) -> Any:
            return value.item() if torch.is_tensor(value) else value

        tick = SchedulerStep(
            number, tuple(map(plain, args)), {k: plain(v) for k, v in kwargs.items()}
        )
        self._tick_outside(tick) if self._batch is None else self._batch.scheduler_steps.append(
            tick
        )

    def end_batch(self, lease: int, weight: float) -> BatchResult:
        """Stages the gradient on the other shards. The sequencer's part goes with the outcome."""
        batch, self._batch = self._batch, None
        assert batch is not None
        batch.settings_at_end, batch.weight = self.changed_settings(), weight
        batch.push, *others = self._pushes
        for name, own in self._parts.buffers.items():
            if replicas.may_have_changed(own):
                batch.push.buffers[name] = None, packing.to_array(own)
        if batch.optimizers:
            self._shards.each("stage", {n: (lease, push) for n, push in enumerate(others, 1)})
        return batch
