"""Calling the methods of all the shards at once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from budwood.strategies.parameter_server.shard.gradient_checks import Rejected
from budwood.strategies.parameter_server.shard.model_shard import Shard
from budwood.tables.index import shard_of
from budwood.transport.connections import ServerConnection


class Call(NamedTuple):
    method: str
    args: tuple[Any, ...]

    def on(self, shard: Shard) -> Any:
        try:
            return getattr(shard, self.method)(*self.args)
        except Rejected as rejected:
            return rejected


class ShardClient:
    def __init__(self, ends: Sequence[ServerConnection | Shard]) -> None:
        self.ends = ends

    def __len__(self) -> int:
        return len(self.ends)

    def each(self, method: str, args: dict[int, tuple[Any, ...]]) -> dict[int, Any]:
        """Call some of them, each with its own arguments. They work at the same time."""
        calls = [(n, self.ends[n], Call(method, own)) for n, own in args.items()]
        for _, end, call in calls:
            if isinstance(end, ServerConnection):
                end.send(call)
        results = {
            n: end.receive() if isinstance(end, ServerConnection) else call.on(end)
            for n, end, call in calls
        }
        for result in results.values():
            if isinstance(result, Rejected):
                raise result
        return results

    def all(self, method: str, *args: Any) -> list[Any]:
        return list(self.each(method, dict.fromkeys(range(len(self)), args)).values())

    def split(self, ids: np.ndarray) -> dict[int, Any]:
        """For each shard that has some of these ids, an index that picks them."""
        if len(self) == 1:
            return {0: slice(None)}
        owners = shard_of(ids, len(self))
        return {n: own for n in range(len(self)) if (own := np.flatnonzero(owners == n)).size}
