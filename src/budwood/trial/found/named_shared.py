"""Noticing that an object of `bw.steps` is shared, and so carries one trial's state to the next."""

from __future__ import annotations

from typing import Any

from budwood.trial.found import memory
from budwood.trial.found.digests import deep_digest
from budwood.trial.found.graph import Graph, Origin
from budwood.trial.found.notices import Notices
from budwood.trial.found.shared import is_trained
from budwood.trial.state import kinds
from budwood.trial.state.objects import Objects


class NamedSharedObjects:
    """The named objects, and the parts of named objects, that the trials of a process share.

    Make this before the `Baseline`, which turns those objects into the trial's own.
    """

    def __init__(
        self, graph: Graph, objects: Objects, lasting_ids: set[int], notices: Notices
    ) -> None:
        self._notices = notices
        self._watched: list[tuple[str, Any, str]] = []
        holders: tuple[str, ...] = ()
        for name, value in objects.all_values():
            if name.startswith(holders) or _is_seeded_for_each_trial(graph, value):
                continue
            is_in_the_graph = _is_shared(graph, value)
            if not is_in_the_graph and id(value) not in lasting_ids:
                continue
            holders = (f"{name}[",)  # The parts of an object follow it, and need no watch.
            is_a_model = _is_a_model(graph, value)
            if is_a_model and name in objects:
                notices.named_but_shared(name)  # A model is there to be changed.
            elif not (is_a_model and is_in_the_graph):  # `SharedChanges` watches such a part.
                self._watched.append((name, value, _digest(value)))

    def warn_of_changes(self) -> None:
        """The function has ended. The worker's next trial will find what it has left."""
        for name, value, at_first in self._watched:
            if _digest(value) != at_first:
                self._notices.named_but_shared(name)


def _is_seeded_for_each_trial(graph: Graph, value: Any) -> bool:
    node = graph.nodes.get(id(value))
    return node is not None and node.holder is None and node.key[0] == "process"


def _is_shared(graph: Graph, value: Any) -> bool:
    node = graph.nodes.get(id(value))
    if node is None:
        is_an_array = memory.is_dense(value) and memory.has_plain_buffer(value)
        return is_an_array and graph.is_in_shared_memory(value)
    return node.origin is Origin.SHARED


def _is_a_model(graph: Graph, value: Any) -> bool:
    node = graph.nodes.get(id(value))
    return kinds.is_torch_module(value) or (node is not None and is_trained(node))


def _digest(value: Any) -> str:
    """An empty graph knows no object as shared, so the digest covers all that the value holds."""
    return deep_digest(Graph(), value)
