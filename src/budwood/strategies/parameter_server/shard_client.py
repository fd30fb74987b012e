"""Calling a method of `Shard` or `ShardTables` on several shards at once, wherever they are."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from budwood.strategies.parameter_server.pipeline import Pipeline
from budwood.strategies.parameter_server.shard.gradient_checks import Rejected
from budwood.strategies.parameter_server.shard.model_shard import Shard
from budwood.strategies.parameter_server.shard.shard_tables import ShardTables
from budwood.tables.index import shard_of

T = TypeVar("T")


class ShardCall(NamedTuple):
    """The message that asks a server to call a method of its shard, or of the shard's tables."""

    method: str
    args: tuple[Any, ...]
    is_for_tables: bool

    @classmethod
    def of(cls, method: Callable[..., Any], args: tuple[Any, ...]) -> ShardCall:
        is_for_tables = getattr(ShardTables, method.__name__, None) is method
        return cls(method.__name__, args, is_for_tables)

    def on(self, shard: Shard) -> Any:
        """Make the call. A rejection is returned rather than raised, as it is for the caller."""
        target = shard.tables if self.is_for_tables else shard
        try:
            return getattr(target, self.method)(*self.args)
        except Rejected as rejected:
            return rejected


class PendingCall(Generic[T]):
    """A call of some shards, which work on it while the caller goes on."""

    def __init__(self, waits: dict[int, Callable[[], Any]]) -> None:
        self._waits = waits
        self._results: dict[int, T] | None = None

    def results(self) -> dict[int, T]:
        """Wait for the result of each shard."""
        if self._results is None:
            self._results = {number: wait() for number, wait in self._waits.items()}
        for result in self._results.values():
            if isinstance(result, Rejected):
                raise result
        return self._results


class ShardClient:
    """Calls the shards by their numbers. The length of this object is the number of shards."""

    def __init__(self, shards: Sequence[Pipeline | Shard]) -> None:
        """A shard that is in this process is given as itself, and any other by its connection."""
        self._shards = shards

    def __len__(self) -> int:
        return len(self._shards)

    def call(
        self, method: Callable[..., T], args_by_shard: dict[int, tuple[Any, ...]]
    ) -> dict[int, T]:
        """Call some shards, each with arguments of its own. Returns the result of each shard."""
        return self.start(method, args_by_shard).results()

    def start(
        self, method: Callable[..., T], args_by_shard: dict[int, tuple[Any, ...]]
    ) -> PendingCall[T]:
        """Like `call`, but without waiting. A shard in this process works once it is waited for."""
        waits: dict[int, Callable[[], Any]] = {}
        for number, args in args_by_shard.items():
            call = ShardCall.of(method, args)
            shard = self._shards[number]
            if isinstance(shard, Shard):
                waits[number] = partial(call.on, shard)
            else:
                waits[number] = shard.ask(call).wait
        return PendingCall(waits)

    def call_one(self, number: int, method: Callable[..., T], *args: Any) -> T:
        return self.call(method, {number: args})[number]

    def call_all(self, method: Callable[..., T], *args: Any) -> list[T]:
        """Call every shard with the same arguments."""
        return list(self.call(method, dict.fromkeys(range(len(self)), args)).values())

    def split(self, ids: np.ndarray) -> dict[int, Any]:
        """For each shard that holds the rows of some of the ids, returns an index of those ids."""
        if len(self) == 1:
            return {0: slice(None)}
        owners = shard_of(ids, len(self))
        indexes = {number: np.flatnonzero(owners == number) for number in range(len(self))}
        return {number: index for number, index in indexes.items() if index.size > 0}
