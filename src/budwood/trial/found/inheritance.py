"""Deciding which of another process's changes this process takes.

A copy in a population, a trial with `start_from` and another rank of a group may all have built an
object otherwise than the process that saved it. The saved changes to such an object, such as a new
order of its samples, would replace this trial's own data or settings. So the object stays as built.
"""

from __future__ import annotations

from typing import Any

from budwood.identity.places import is_users_file
from budwood.trial.found import contents, facets
from budwood.trial.found.baseline import Baseline
from budwood.trial.found.changes import ContentChange, PartsChange
from budwood.trial.found.graph import Graph, Node, Origin, label_of
from budwood.trial.found.notes import Source
from budwood.trial.found.signatures import Signature, signature
from budwood.trial.inherit.mutations import carried_over
from budwood.trial.state.kinds import is_instance, is_torch_module

_MOST_SIGNED_PARTS = 1000

Signatures = tuple[Signature | None, dict[Any, Signature]]
"""What a changed object was at first: the whole, and by its key each part that was replaced."""


def signatures_of(graph: Graph, change: PartsChange | ContentChange) -> Signatures:
    node = change.node
    if node.origin is not Origin.FOUND:
        return None, {}
    if isinstance(change, ContentChange) or change.is_whole:
        return signature(graph, node.value), {}
    first = dict(facets.pairs(node.parts[change.facet]))
    keys = [key for key in change.parts if type(key) in (str, int) and key in first]
    by_key = {key: signature(graph, first[key]) for key in keys[:_MOST_SIGNED_PARTS]}
    return (len(first) if change.facet is facets.ITEMS else None), by_key


class Inheritance:
    """Filters the changes of a checkpoint that this very process has not built the baseline of.

    Attributes:
        kept_as_built: The labels of the objects and the variables that have taken no change.
    """

    def __init__(self, baseline: Baseline, source: Source, rebound_names: list[str]) -> None:
        self._graph = baseline.graph
        self._source = source
        self._applies = not source.is_own or source.is_from_another_rank
        self._rebound_named = {
            id(baseline.named[name].value) for name in rebound_names if name in baseline.named
        }
        self.kept_as_built: set[str] = set()

    def takes_content(self, change: ContentChange, theirs: Signatures) -> bool:
        node = change.node
        if not self._source.is_own and any(map(_chooses_what_it_loads, node.lineage())):
            return False
        if not self._is_subject(node) or _is_a_weight(node):
            return True
        if change.content in contents.RNGS and not self._source.is_from_another_rank:
            return True
        return self._is_built_alike(node, theirs[0], signature(self._graph, node.value))

    def takes_parts(self, change: PartsChange, theirs: Signatures) -> bool:
        """This may drop some of the change's parts, and adjust the numbers among them."""
        node = change.node
        if not self._is_subject(node):
            return True
        whole, by_key = theirs
        if change.is_whole:
            return self._is_built_alike(node, whole, signature(self._graph, node.value))
        first = dict(facets.pairs(node.parts[change.facet]))
        if whole is not None and not self._is_built_alike(node, whole, len(first)):
            return False
        for key, saved in list(facets.pairs(change.parts)):
            if key in by_key and key in first and id(first[key]) not in self._rebound_named:
                self._adjust(change, key, by_key[key], signature(self._graph, first[key]))
            if (
                key in change.parts
                and change.parts[key] is saved
                and change.facet is facets.VARIABLES
            ):
                change.parts[key] = self._source.mutations.renewed(saved)
        return True

    def _adjust(self, change: PartsChange, key: Any, theirs: Signature, ours: Signature) -> None:
        if repr(theirs) == repr(ours):
            return
        is_a_setting = not self._source.is_own and not isinstance(theirs, str)
        value = carried_over(change.parts[key], theirs, ours) if is_a_setting else None
        if value is None:
            del change.parts[key]
            self.kept_as_built.add(change.node.label + label_of(change.facet, key))
        else:
            change.parts[key] = value

    def _is_subject(self, node: Node) -> bool:
        """The user has asked for the named objects, and `OptimizerSettings` has the optimizers."""
        if not self._applies or node.origin is not Origin.FOUND:
            return False
        return not any(map(_is_optimizer_or_scheduler, node.lineage()))

    def _is_built_alike(self, node: Node, theirs: Signature | None, ours: Signature) -> bool:
        if theirs is None or theirs == ours:
            return True
        self.kept_as_built.add(node.variable.label)
        return False


def _chooses_what_it_loads(node: Node) -> bool:
    """A module's own `load_state_dict` may reset or perturb a donor's weights on purpose."""
    if node.origin is not Origin.NAMED or not is_torch_module(node.value):
        return False
    code = getattr(node.value.load_state_dict, "__code__", None)
    return code is not None and is_users_file(code.co_filename)


def _is_a_weight(node: Node) -> bool:
    """A weight is inherited however it was initialised."""
    if is_instance(node.value, "torch.nn", "Parameter"):
        return True
    return any(is_torch_module(each.value) for each in node.lineage())


def _is_optimizer_or_scheduler(node: Node) -> bool:
    attributes = node.parts.get(facets.ATTRIBUTES, {})
    return "param_groups" in attributes or "last_epoch" in attributes
