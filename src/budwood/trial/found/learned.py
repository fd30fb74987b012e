"""Reading what a donor's loop has learned out of its found state, without restoring that state."""

from __future__ import annotations

import pickle
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from budwood.trial.found import facets, memory
from budwood.trial.found.baseline import Baseline
from budwood.trial.found.graph import MISSING, Node, Origin
from budwood.trial.found.unpickler import GraphUnpickler
from budwood.trial.inherit.estimators import is_estimator
from budwood.trial.inherit.optimizer_settings import (
    OptimizedParameters,
    is_optimizer,
    is_optimizer_state,
)
from budwood.trial.inherit.optimizer_state import States


class _Unpickler(GraphUnpickler):
    """Keeps the objects that the function lacks apart, as each may be the key of some state."""

    def persistent_load(self, reference: tuple[Any, ...]) -> Any:
        if reference[0] == "node" and self.objects[reference[1]] is MISSING:
            return reference
        return super().persistent_load(reference)


class Learned:
    """The changes of a donor's found state that are more than counters.

    Attributes:
        optimizers: The states of the optimizers that were not named, by their variables.
        others: The models, arrays and vocabularies that were not named, and that the loop changed.
    """

    def __init__(
        self,
        baseline: Baseline,
        stored: Mapping[str, Any],
        named_values: Mapping[str, Any],
        parameters: Mapping[str, OptimizedParameters],
    ) -> None:
        self.optimizers: dict[str, States] = defaultdict(dict)
        self.others: set[str] = set()
        self._parameters = parameters
        self._addresses = pickle.loads(stored["addresses"])
        unpickler = _Unpickler(
            stored,
            self._addresses,
            baseline.graph,
            frames={},
            named_values=named_values,
            borrowed_names=(),
            report_inexact=lambda reason: None,
        )
        self._nodes = [baseline.graph.nodes.get(id(each)) for each in unpickler.objects]
        of_content, of_parts, _ = unpickler.read()
        for _, row, _, _, content in of_content:
            self._read_content(row, content)
        for _, row, _, facet_name, parts, *_ in of_parts:
            if (node := self._nodes[row]) is not None:
                self._read_parts(node, facets.BY_NAME[facet_name], parts)

    def _read_content(self, row: int, content: Any) -> None:
        """An optimizer that makes its state at once, as Adagrad does, changes it in place."""
        holder_row, _, key, _, _ = self._addresses[row]
        if holder_row is not None:
            state_row, _, index, _, _ = self._addresses[holder_row]
            name = None if state_row is None else _optimizer_with_state(self._nodes[state_row])
            if name is not None and name in self._parameters:
                position = self._parameters[name]["with_state"][index]
                self.optimizers[name].setdefault(position, {})[key] = content
                return
        node = self._nodes[row]
        if node is None or node.origin is not Origin.FOUND:
            return
        if memory.is_dense(node.value) and node.value.ndim > 0 and _may_be_learned(node):
            self.others.add(node.variable.label)

    def _read_parts(self, node: Node, facet: facets.Facet, parts: facets.Parts) -> None:
        if (name := _optimizer_with_state(node)) is not None:
            self._note_states(name, parts)
        elif facet in (facets.VARIABLES, facets.GLOBALS):
            for name, value in facets.pairs(parts):
                if is_optimizer(value):  # The donor's loop has made this optimizer.
                    self._note_states(name, value.state)
        elif _may_be_learned(node):
            was_empty = facet in (facets.ITEMS, facets.MEMBERS) and not node.parts.get(facet)
            is_fitted = is_estimator(node.value) and node.origin is Origin.FOUND
            if was_empty or is_fitted:
                self.others.add(node.label)

    def _note_states(self, name: str, by_parameter: facets.Parts) -> None:
        """The keys may stand for other parameters by now, so only their order is used."""
        positions = self._parameters[name]["with_state"] if name in self._parameters else []
        if len(positions) == len(by_parameter):
            self.optimizers[name] = dict(zip(positions, facets.values(by_parameter), strict=True))


def _optimizer_with_state(node: Node | None) -> str | None:
    """Returns the name of the optimizer whose attribute `state` the node is, if there is one."""
    if node is None or node.holder is None or node.key != "state":
        return None
    return node.holder.label if is_optimizer(node.holder.value) else None


def _may_be_learned(node: Node) -> bool:
    """The bookkeeping of an optimizer, of torch's hooks and of Budwood itself is not."""
    lineage = list(node.lineage())
    if lineage[-1].key[0] == "budwood" or "hooks" in str(node.key):
        return False
    return not any(is_optimizer_state(each.value) for each in lineage)
