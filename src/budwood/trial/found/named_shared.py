"""Noticing that an object of `bw.steps` is shared, and so carries one trial's state to the next."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from budwood.trial.found import memory
from budwood.trial.found.digests import deep_digest
from budwood.trial.found.graph import Graph, Origin
from budwood.trial.found.shared import is_trained
from budwood.trial.state import kinds
from budwood.trial.state.objects import Objects


class NamedSharedObjects:
    """The named objects, and the parts of named objects, that were there before the call.

    Make this before the `Baseline`, which turns those objects into the trial's own.

    Attributes:
        models: The names of the models, optimizers and estimators, which are there to be changed.
    """

    def __init__(self, graph: Graph, objects: Objects) -> None:
        self.models: list[str] = []
        self._watched: list[tuple[str, Any, str]] = []
        holders: tuple[str, ...] = ()
        for name, value in objects.all_values():
            if name.startswith(holders) or not _is_shared(graph, value):
                continue
            holders = (f"{name}[",)  # The parts of an object follow it, and need no watch.
            if not _is_a_model(graph, value):
                self._watched.append((name, value, _digest(value)))
            elif name in objects:  # `SharedChanges` watches a model that is only a part.
                self.models.append(name)

    def changed(self) -> Iterator[str]:
        """Yield the names of the other objects that differ from what `bw.steps` was given."""
        for name, value, at_first in self._watched:
            if _digest(value) != at_first:
                yield name


def _is_shared(graph: Graph, value: Any) -> bool:
    node = graph.nodes.get(id(value))
    if node is None:
        is_an_array = memory.is_dense(value) and memory.has_plain_buffer(value)
        return is_an_array and graph.is_in_shared_memory(value)
    is_seeded_for_each_trial = node.holder is None and node.key[0] == "process"
    return node.origin is Origin.SHARED and not is_seeded_for_each_trial


def _is_a_model(graph: Graph, value: Any) -> bool:
    node = graph.nodes.get(id(value))
    return kinds.is_torch_module(value) or (node is not None and is_trained(node))


def _digest(value: Any) -> str:
    """An empty graph knows no object as shared, so the digest covers all that the value holds."""
    return deep_digest(Graph(), value)
