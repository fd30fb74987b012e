"""What stands in for an `Embedding`'s table once its rows are on the shards."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NoReturn

import numpy as np

from budwood.checkpoints.streamed import StreamedTensor
from budwood.errors import UnsupportedByParameterServer
from budwood.strategies.parameter_server.shard_client import ShardClient
from budwood.tables.table import Form


class Spread:
    """A worker reads rows through it, and the sequencer saves and loads them in pieces."""

    def __init__(
        self,
        name: str,
        form: Form,
        shards: ShardClient,
        held: Callable[[], int | None] = lambda: None,
    ) -> None:
        self._name, self.form, self._shards, self._held = name, form, shards, held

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
        values = np.empty((len(ids), self.form.dim), self.form.dtype)
        for n, own in split.items():
            values[own] = found[n]
        return values

    def update(self, ids: np.ndarray, gradient: np.ndarray, lr: float) -> None:
        self._refuse("is updated by an optimizer that bw.steps was not given")

    def dump(self) -> dict[str, Any]:
        form, counts = self.form, self._shards.all("ask_table", self._name, "count")

        def pieces(field: str) -> Iterator[np.ndarray]:
            for n, count in enumerate(counts):
                for rows in form.pieces(count):
                    yield self._shards.each("ask_table", {n: (self._name, "read", field, rows)})[n]

        kinds = {
            "ids": ((), "int64"),
            "weight": ((form.dim,), form.dtype),
            "state": ((form.rule.width(form.dim),), form.dtype),
        }
        return {
            field: StreamedTensor((sum(counts), *shape), dtype, partial(pieces, field))
            for field, (shape, dtype) in kinds.items()
        }

    def load(self, form: Form, ids: Any, weight: Any, state: Any = None) -> None:
        self.form, arrays = form, (ids, weight) if state is None else (ids, weight, state)
        self._shards.all("begin_table", self._name, form)
        for rows in form.pieces(len(ids)):
            split = self._shards.split(ids[rows]).items()
            added = {n: (self._name, "add", *(a[rows][own] for a in arrays)) for n, own in split}
            self._shards.each("ask_table", added)


class Remote(Spread):
    """A worker never gets the table whole."""

    def dump(self) -> NoReturn:
        self._refuse("has no state_dict on a worker")

    def load(self, form: Form, ids: Any, weight: Any, state: Any = None) -> NoReturn:
        self._refuse("cannot be loaded below bw.steps")
