"""A server other than the sequencer: it answers calls to its shard, until the sequencer goes."""

from __future__ import annotations

import pickle
from dataclasses import replace
from typing import NoReturn

import torch

from budwood.errors import TrialEnded
from budwood.strategies.parameter_server.network import ProcessSession
from budwood.strategies.parameter_server.partition import ModelPartition
from budwood.strategies.parameter_server.shard.model_shard import Shard
from budwood.trial.state.objects import Objects


class ShardSession(ProcessSession):
    def _set_up(self) -> None:
        self.job = replace(self.job, fn=self._serve, args={}, wrap=None)
        self.resumable = True  # So SIGTERM leaves it there for the sequencer's last save.

    @property
    def leads(self) -> bool:
        return False

    def _serve(self, config: object) -> NoReturn:
        board, sequencer = self._listen(), None
        while True:
            for caller, call in board.wait(60):
                if call is None and caller is sequencer:
                    raise TrialEnded
                if isinstance(call, bytes):
                    sequencer, shard = caller, self._build(call, self.launch.process_number)
                elif call is not None:
                    result = call.on(shard)
                    caller.send(self.leave_soon if call.method == "commit" else result)
                    shard.settle()

    def _build(self, objects: bytes, index: int) -> Shard:
        parts = ModelPartition(Objects(pickle.loads(objects)), self.strategy.servers)
        for name, parameter in parts.parameters.items():
            if parts.shard_of[name] != index:
                parameter.data = torch.empty(0, dtype=parameter.dtype)
                for optimizer in parts.optimizers:
                    optimizer.state.pop(parameter, None)
        return Shard(parts, index)
