"""Moving the other shards' parameters to and from the coordinator, for restores and checkpoints.

Small tensors are copied into the coordinator's objects. Each large one is a `RemoteTensor` there,
and passes through the coordinator in pieces.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from budwood.checkpoints.tensor_files import TensorSpec
from budwood.strategies.parameter_server import cpu_pickling
from budwood.strategies.parameter_server.coordinator.remote_tensor import Elements, RemoteTensor
from budwood.strategies.parameter_server.large_tensors import TensorPlace, row_slices
from budwood.strategies.parameter_server.partition import ModelPartition
from budwood.strategies.parameter_server.pipeline import Pipeline
from budwood.strategies.parameter_server.shard.model_shard import Shard
from budwood.strategies.parameter_server.shard_client import ShardCall
from budwood.torch.packing import to_array


class RemoteParameters:
    """The parameters, with their optimizer states, of all shards but the coordinator's own."""

    def __init__(self, servers: list[Pipeline]) -> None:
        self._servers = dict(enumerate(servers, start=1))

    def unpickle(self, pickled_objects: bytes) -> dict[str, Any]:
        """Returns the objects of `bw.steps`, from the pickle that a worker made for shard 0."""
        return cpu_pickling.load_for_shard(pickled_objects, self._stand_in)

    def scatter(self, partition: ModelPartition) -> None:
        """Give each shard what a restore has put into the coordinator's objects."""
        for shard in self._servers:
            for name in partition.parameters_of(shard):
                states = {name: partition.parameter_state(name)}
                self._call(shard, Shard.set_parameter_states, states)
                for place in partition.large_tensors_of(name):
                    self._send(shard, place, partition.tensor_at(place))
                    self._let_go(partition, shard, place, TensorSpec.of(partition.tensor_at(place)))

    def gather(self, partition: ModelPartition) -> None:
        """Make the coordinator's objects show the current version."""
        for shard in self._servers:
            states = self._call(shard, Shard.parameter_states)
            for place, spec in partition.set_parameter_states(states):
                self._let_go(partition, shard, place, spec)

    def _send(self, shard: int, place: TensorPlace, tensor: Any) -> None:
        slices = list(row_slices(TensorSpec.of(tensor)))
        if not isinstance(tensor, RemoteTensor):
            pieces: Any = (tensor[rows] for rows in slices)
        elif tensor.elements.local is not None:
            pieces = tensor.remote_pieces()
        else:
            return  # The restore has left the shard's tensor as it is.
        for rows, piece in zip(slices, pieces, strict=True):
            self._call(shard, Shard.write_piece, place, rows, to_array(piece))

    def _let_go(
        self, partition: ModelPartition, shard: int, place: TensorPlace, spec: TensorSpec
    ) -> None:
        """Free the coordinator's copy of a large tensor, and refer to the shard's from now on."""
        if place.optimizer is None:
            partition.parameters[place.name].elements.forget()
        else:
            partition.state_at(place)[place.key] = self._stand_in(shard, place, spec)

    def _stand_in(self, shard: int, place: TensorPlace, spec: TensorSpec) -> Any:
        return RemoteTensor(Elements(spec, partial(self._fetch, shard, place, spec)))

    def _fetch(self, shard: int, place: TensorPlace, spec: TensorSpec) -> Iterator[Any]:
        for rows in row_slices(spec):
            piece = self._call(shard, Shard.read_piece, place, rows)
            yield torch.from_numpy(piece).to(getattr(torch, spec.dtype))

    def _call(self, shard: int, method: Callable[..., Any], *args: Any) -> Any:
        """A `ShardClient` cannot be had yet while the objects, and so shard 0, are being built."""
        return self._servers[shard].ask(ShardCall.of(method, args)).wait()
