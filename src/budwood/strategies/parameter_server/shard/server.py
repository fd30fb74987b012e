"""A server other than the coordinator. It holds one shard of the model, and nothing of a trial."""

from __future__ import annotations

import pickle
import time
from contextlib import closing

import torch

from budwood.errors import TrialEnded
from budwood.protocol.commands import Launch
from budwood.protocol.events import AttemptEnded
from budwood.strategies.parameter_server.messages import CoordinatorArrived, ShardSpec
from budwood.strategies.parameter_server.network import Network
from budwood.strategies.parameter_server.partition import ModelPartition
from budwood.strategies.parameter_server.shard.model_shard import Shard
from budwood.strategies.parameter_server.shard_client import ShardCall
from budwood.strategies.settings import ParameterServer
from budwood.transport.connections import ClientConnection
from budwood.trial.exit_state import ExitState
from budwood.trial.process import AttemptResult
from budwood.trial.state import rng
from budwood.trial.state.objects import Objects
from budwood.trial.tracebacks import describe_error

_LONGEST_WAIT_SECONDS = 60


class ShardServer:
    """The `AttemptProcess` that answers calls to one shard, until the coordinator is gone."""

    outlives_sigterm = True
    """The coordinator needs the shard for its last save."""

    def __init__(self, launch: Launch, settings: ParameterServer, network: Network) -> None:
        self.exit_state = ExitState()
        self._launch = launch
        self._settings = settings
        self._network = network
        self._coordinator: ClientConnection | None = None
        self._pickled_objects = b""
        self._shard: Shard | None = None

    def run(self) -> AttemptResult:
        launch = self._launch
        began = time.monotonic()
        ended = AttemptEnded(
            launch.trial, launch.attempt, launch.process_number, 1, "obeyed", resumable=True
        )
        raised = None
        rng.seed(launch.seed, gpus=bool(launch.gpus))
        try:
            with closing(self._network):
                self._serve()
        except TrialEnded:
            pass
        except BaseException as error:
            raised = error
            ended.outcome = "error"
            ended.reason, ended.error = describe_error(error)
        ended.spent = time.monotonic() - began, 0, 0
        return AttemptResult(ended, raised)

    def _serve(self) -> None:
        server = self._network.listen()
        while True:
            for client, message in server.wait(_LONGEST_WAIT_SECONDS):
                if isinstance(message, ShardCall):
                    self._answer(client, message)
                elif isinstance(message, ShardSpec):
                    # If that worker dies before the coordinator has the model, another sends it.
                    self._pickled_objects = message.objects
                    client.send(None)
                elif isinstance(message, CoordinatorArrived):
                    self._coordinator = client
                    self._shard = self._build_shard()
                elif client is self._coordinator:  # It has closed its connection.
                    return

    def _answer(self, client: ClientConnection, call: ShardCall) -> None:
        assert self._shard is not None
        result = call.on(self._shard)
        if call.method == "commit":
            # The answer tells the coordinator if this server must exit, so that it saves in time.
            result = self.exit_state.got_sigterm
        client.send(result)
        self._shard.tables.apply_deferred_updates()

    def _build_shard(self) -> Shard:
        """Unpickle the model, and free the parameters that other shards hold."""
        index = self._launch.process_number
        objects = Objects(pickle.loads(self._pickled_objects))
        self._pickled_objects = b""
        partition = ModelPartition(objects, self._settings.servers)
        for name, parameter in partition.parameters.items():
            if partition.shard_of[name] != index:
                parameter.data = torch.empty(0, dtype=parameter.dtype)
                for optimizer in partition.optimizers:
                    optimizer.state.pop(parameter, None)
        return Shard(partition, index)
