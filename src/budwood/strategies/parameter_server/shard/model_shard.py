"""One server's part of the model. It stages gradients, and applies those that are committed."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from budwood.strategies.parameter_server.messages import Push, Settings, Tensors
from budwood.strategies.parameter_server.partition import ModelPartition, Trained
from budwood.strategies.parameter_server.shard.gradient_checks import check
from budwood.tables.rules import SGD
from budwood.tables.table import SparseGradient, Table, TableSpec, weighted_sum
from budwood.torch import packing


@dataclass
class Commit:
    shares: dict[int, float]
    """For each lease that is in the update."""
    optimizers: list[int]
    settings: Settings
    divisor: int
    """Of the rates."""
    still_open: set[int]
    """What is staged under any other lease is dropped."""


@dataclass
class _Held:
    """A past version: its tensors, and the rows of the tables that have been changed since."""

    tensors: dict[str, np.ndarray]
    rows: dict[str, Table]


class Shard:
    def __init__(self, parts: ModelPartition, index: int) -> None:
        self._parts, self._index, self.version = parts, index, 0
        self._own = {n: p for n, p in parts.parameters.items() if parts.shard_of[n] == index}
        self._shapes = {name: tuple(parameter.shape) for name, parameter in self._own.items()}
        self.tables = {name: Table(layer.table.spec) for name, layer in parts.tables.items()}
        self._staged: dict[int, Push] = {}
        self._held: dict[int, _Held] = {}
        self._due: list[tuple[str, SparseGradient, float]] = []
        self._changed = dict[str, int]()
        """The version in which each tensor was last changed, other than row by row."""
        self._rows_changed: dict[str, np.ndarray] = {}

    def _tensors(self) -> dict[str, Any]:
        return self._own if self._index else self._own | self._parts.buffers

    def start(self, version: int, trained: Trained) -> None:
        self._parts.set_trained(trained)
        self.version, self._changed = version, dict.fromkeys(self._tensors(), version)

    def pull(self, have: int, held: int | None) -> tuple[int, Tensors]:
        """The current version or a held one, as far as it differs from the version `have`."""
        past = None if held is None else self._held.get(held)
        version = self.version if past is None or held is None else held
        since, found = min(have, version), Tensors()
        for name, tensor in self._tensors().items():
            rows = None
            if self._changed[name] <= since:
                if name not in self._rows_changed:
                    continue
                rows = np.flatnonzero(self._rows_changed[name] > since)
            values = past.tensors[name] if past else packing.to_array(tensor)
            found[name] = rows, values if rows is None else values[rows]
        return version, found

    def lookup(self, name: str, ids: np.ndarray, held: int | None) -> np.ndarray:
        self.settle()
        values = self.tables[name].lookup(ids)
        if held in self._held:
            before = self._held[held].rows[name]
            changed = np.flatnonzero(before.find(ids) >= 0)
            values[changed] = before.lookup(ids[changed])
        return values

    def stage(self, lease: int, push: Push) -> None:
        check(push, self._shapes, {name: table.spec.dim for name, table in self.tables.items()})
        self._staged[lease] = push

    def commit(self, commit: Commit) -> None:
        pushes = [(self._staged[lease], share) for lease, share in commit.shares.items()]
        self._staged = {n: push for n, push in self._staged.items() if n in commit.still_open}
        self.version += 1
        rates = {key: lr / commit.divisor for key, lr in commit.settings.items() if key[2] == "lr"}
        self._parts.set_settings(commit.settings | rates)
        for number in commit.optimizers:
            optimizer = self._parts.optimizers[number]
            for name, g in self._parts.trained_by[number].items():
                group = optimizer.param_groups[g]
                if name in self._own:
                    self._gather(name, pushes, _touches_only_given_rows(optimizer, group))
                elif name in self.tables:
                    rate = self._parts.tables[name]._learning_rate(commit.settings[number, g, "lr"])
                    rows = weighted_sum((push.rows.get(name), share) for push, share in pushes)
                    self._due += [(name, rows, rate / commit.divisor)] if rows else []
            if not self._own.keys().isdisjoint(self._parts.trained_by[number]):
                optimizer.step()
            for parameter in self._own.values():
                parameter.grad = None
        self._parts.set_settings({key: commit.settings[key] for key in rates})
        self._put_buffers(pushes[-1][0], self.version)

    def commit_buffers(self, lease: int, still_open: set[int]) -> None:
        """Of a batch that made no version. Until the next one, every pull gets them."""
        self._put_buffers(self._staged[lease], self.version + 1)
        self._staged = {n: push for n, push in self._staged.items() if n in still_open}

    def _put_buffers(self, push: Push, version: int) -> None:
        for name, packed in push.buffers.items():
            self._parts.put(name, *packed)
            self._changed[name] = version

    def _gather(self, name: str, pushes: list[tuple[Push, float]], by_rows: bool) -> None:
        parameter, total = self._own[name], None
        for push, share in pushes:
            if name in push.gradients:
                total = packing.add(total, push.gradients[name], share, parameter)
        if total is None:
            return
        parameter.grad = total
        if by_rows and total.is_sparse:
            if name not in self._rows_changed:
                self._rows_changed[name] = np.full(len(parameter), -1)
            self._rows_changed[name][total.indices()[0].numpy()] = self.version
        else:
            self._changed[name] = self.version

    def settle(self) -> None:
        """Committed rows are updated once the workers have been answered, or before any read."""
        due, self._due = self._due, []
        for name, (ids, gradient), rate in due:
            table = self.tables[name]
            for before in (held.rows[name] for held in self._held.values()):
                first = ids[before.find(ids) < 0]
                before.add(first, table.lookup(first))
            table.update(ids, gradient, rate)

    def hold(self, version: int, saved: dict[str, Any] | None = None) -> None:
        """Keep the current version readable, or else one that `held` has given."""
        self.settle()
        tensors = (
            saved["tensors"]
            if saved
            else {
                name: packing.to_array(tensor, copy=True)
                for name, tensor in self._tensors().items()
            }
        )
        rows = {name: Table(replace(t.spec, rule=SGD())) for name, t in self.tables.items()}
        for name, (ids, weight) in saved["rows"].items() if saved else ():
            rows[name].add(ids, weight)
        self._held[version] = _Held(tensors, rows)

    def held(self, version: int) -> dict[str, Any]:
        self.settle()
        held = self._held[version]
        rows = {name: table.dump() for name, table in held.rows.items()}
        return {
            "tensors": held.tensors,
            "rows": {n: (r["ids"], r["weight"]) for n, r in rows.items()},
        }

    def release(self, version: int) -> None:
        del self._held[version]

    def trained(self) -> Trained:
        return self._parts.trained(self._index)

    def begin_table(self, name: str, spec: TableSpec) -> None:
        self.tables[name] = Table(spec)

    def ask_table(self, name: str, what: str, *args: Any) -> Any:
        self.settle()
        found = getattr(self.tables[name], what)
        return found(*args) if args else found


def _touches_only_given_rows(optimizer: Any, group: dict[str, Any]) -> bool:
    kinds = torch.optim.SGD, torch.optim.Adagrad, torch.optim.SparseAdam
    return type(optimizer) in kinds and not group.get("momentum")
