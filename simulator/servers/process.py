"""A virtual coordinator, server or worker of a trial with parameter servers."""

import json
from dataclasses import dataclass, replace

import msgspec
import numpy as np
import torch
from greenlet import GreenletExit

from budwood.checkpoints.streamed import StreamedTensor
from budwood.strategies.parameter_server.launch import build_process
from budwood.strategies.parameter_server.shard.gradient_checks import Rejected
from budwood.strategies.parameter_server.shard.server import ShardServer
from simulator.servers import invariants
from simulator.servers.function import TrainingFunction, learning_rate
from simulator.servers.network import VirtualNetwork
from simulator.servers.scenario import ServerFaults
from simulator.worker.function import Mishap
from simulator.worker.process import Environment, VirtualProcess
from simulator.worker.requests import Send
from simulator.worker.storage import VirtualStorage


@dataclass(frozen=True, kw_only=True)
class ServerEnvironment(Environment):
    """Adds the faults that the virtual processes bring about themselves."""

    faults: ServerFaults


class _CheckedStorage(VirtualStorage):
    """Fetches the rows from the shards as a real write does, and checks each checkpoint."""

    def __init__(self, *arguments, function, **options):
        super().__init__(*arguments, **options)
        self._function = function
        self._restored_ledger = None

    def read(self, checkpoint, **options):
        snapshot = super().read(checkpoint, **options)
        self._restored_ledger = invariants.ledger_in(snapshot.values)
        return snapshot

    def write(self, snapshot, request):
        values = dict(snapshot.values)
        values["model"] = {key: _fetched(value) for key, value in values["model"].items()}
        lr = learning_rate(json.loads(self._launch.config))
        invariants.of_checkpoint(self._function, lr, request, values, self._restored_ledger)
        return super().write(msgspec.structs.replace(snapshot, values=values), request)


def _fetched(value):
    if not isinstance(value, StreamedTensor):
        return value
    no_rows = np.empty((0, *value.size[1:]), value.kind)
    return torch.from_numpy(np.concatenate([no_rows, *value.pieces()]))


class ServerGroupProcess(VirtualProcess):
    """Runs one `Launch` of such a group."""

    _process = None

    def resume(self, value=None):
        chance = self._environment.faults.sigterm
        outlives_sigterm = self._process is not None and self._process.outlives_sigterm
        if chance and outlives_sigterm and self._environment.rng.random() < chance:
            self._process.exit_state.note_sigterm()
        return super().resume(value)

    def _run(self, _first_value):
        environment = self._environment
        network = VirtualNetwork(self.launch, self._network, self._suspender, environment.rng)
        process = build_process(self.launch, environment.function.strategy, network, self._parts)
        self._process = process
        if isinstance(process, ShardServer):
            result = process.run()
            result.event.spent = 0, 0, 0  # Such a server reads the real clock.
        else:
            result = process.run(passes=(GreenletExit, AssertionError))
        if result.error is not None and not isinstance(result.error, Mishap | Rejected):
            raise result.error
        return Send(result.event, awaits_reply=False)

    def _open_storage(self, *arguments):
        function = self._environment.function
        return _CheckedStorage(*arguments, function=function, **self._storage_options())

    def _job(self):
        environment = self._environment
        description = environment.function
        fn = TrainingFunction(description, environment.faults, self._suspender, environment.rng)
        return replace(super()._job(), fn=fn, strategy=description.strategy)
