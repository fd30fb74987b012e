"""What stands in for an `Embedding`'s table once its rows are on the shards."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NoReturn

import numpy as np

from budwood.checkpoints.streamed import StreamedTensor
from budwood.errors import UnsupportedByParameterServer
from budwood.strategies.parameter_server.shard_client import ShardClient
from budwood.tables.table import TableSpec


class Spread:
    """A worker reads rows through it, and the sequencer saves and loads them in pieces."""

    def __init__(
        self,
        name: str,
        spec: TableSpec,
        shards: ShardClient,
        held: Callable[[], int | None] = lambda: None,
    ) -> None:
        self._name, self.spec, self._shards, self._held = name, spec, shards, held

    def __reduce__(self) -> NoReturn:
        self._refuse("cannot be copied or pickled")

    def _refuse(self, what: str) -> NoReturn:
        raise UnsupportedByParameterServer(
            f"the Embedding {self._name} {what}",
            "its rows are on the servers. The trial's checkpoints have them",
        )

    def lookup(self, ids: np.ndarray) -> np.ndarray:
        split, held = self._shards.split(ids), self._held()
        found = self._shards.each(
            "lookup", {n: (self._name, ids[i], held) for n, i in split.items()}
        )
        if len(found) == 1:
            return next(iter(found.values()))  # type: ignore[no-any-return]
        values = np.empty((len(ids), self.spec.dim), self.spec.dtype)
        for n, own in split.items():
            values[own] = found[n]
        return values

    def update(self, ids: np.ndarray, gradient: np.ndarray, lr: float) -> None:
        self._refuse("is updated by an optimizer that bw.steps was not given")

    def dump(self) -> dict[str, Any]:
        spec, counts = self.spec, self._shards.all("ask_table", self._name, "count")

        def pieces(field: str) -> Iterator[np.ndarray]:
            for n, count in enumerate(counts):
                for rows in spec.pieces(count):
                    yield self._shards.each("ask_table", {n: (self._name, "read", field, rows)})[n]

        kinds = {
            "ids": ((), "int64"),
            "weight": ((spec.dim,), spec.dtype),
            "state": ((spec.rule.width(spec.dim),), spec.dtype),
        }
        return {
            field: StreamedTensor((sum(counts), *shape), dtype, partial(pieces, field))
            for field, (shape, dtype) in kinds.items()
        }

    def load(self, spec: TableSpec, ids: Any, weight: Any, state: Any = None) -> None:
        self.spec, arrays = spec, (ids, weight) if state is None else (ids, weight, state)
        self._shards.all("begin_table", self._name, spec)
        for rows in spec.pieces(len(ids)):
            split = self._shards.split(ids[rows]).items()
            added = {n: (self._name, "add", *(a[rows][own] for a in arrays)) for n, own in split}
            self._shards.each("ask_table", added)


class Remote(Spread):
    """A worker never gets the table whole."""

    def dump(self) -> NoReturn:
        self._refuse("has no state_dict on a worker")

    def load(self, spec: TableSpec, ids: Any, weight: Any, state: Any = None) -> NoReturn:
        self._refuse("cannot be loaded below bw.steps")
