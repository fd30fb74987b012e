"""Bringing the objects of a baseline to the state that a checkpoint has found in them.

The named objects are first restored in their own way, as by `load_state_dict`. That may put copies
in the place of objects which the loop also holds elsewhere, so those links are then put back. Last
come the changes that were found, which cover whatever a state dict has left out.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Mapping
from typing import Any

from budwood.identity.places import is_users_file
from budwood.trial.found import contents, facets
from budwood.trial.found.baseline import Baseline
from budwood.trial.found.changes import Changes, ContentChange, PartsChange, compare_parts
from budwood.trial.found.graph import Graph, Node, Origin
from budwood.trial.found.links import put_back_links
from budwood.trial.found.notes import Source
from budwood.trial.found.unpickler import GraphUnpickler, label_of_row
from budwood.trial.frames import Frame
from budwood.trial.state.kinds import is_torch_module


def undo_changes(graph: Graph) -> None:
    """Make each object hold what it held at first. Outputs, such as progress bars, stay."""
    for node in graph.own:
        for change in compare_parts(graph, node, set()):
            first = node.parts[change.facet]
            if isinstance(first, dict) and change.facet is not facets.ITEMS:
                changed = facets.pairs(change.parts)
                first = first | {
                    key: part for key, part in changed if graph.layouts.is_left_alone(part)
                }
            change.facet.write(node.value, first)


class Patch:
    """The changes of one checkpoint, read back and tied to the live objects.

    Raises `MissingObject` if a saved value refers to an object that the function no longer builds.

    Attributes:
        missing: The variables that have changed in the checkpoint, and that the function lacks.
        own_to_rank: The RNGs that were left alone, as this rank seeds them unlike the leader.
    """

    def __init__(
        self,
        baseline: Baseline,
        stored: Mapping[str, Any],
        named_values: Mapping[str, Any],
        frames: list[Frame],
        source: Source,
        report_inexact: Callable[[str], None],
    ) -> None:
        self._baseline = baseline
        self._graph = baseline.graph
        self._frames = {frame.key: frame for frame in frames}
        self._source = source
        self._addresses = pickle.loads(stored["addresses"])
        unpickler = GraphUnpickler(
            stored,
            self._addresses,
            self._graph,
            frames=self._frames,
            named_values=named_values,
            borrowed_names=source.borrowed_names,
            report_inexact=report_inexact,
        )
        of_content, of_parts, self._of_frames = unpickler.load()
        self._objects = unpickler.objects
        self.missing: set[str] = set()
        self.own_to_rank: set[str] = set()
        self._changes = Changes()
        for row in of_content:
            self._add_content(*row)
        for row in of_parts:
            self._add_parts(*row)
        self.changed = self._changes.nodes()

    def _target(self, row: int) -> Node | None:
        """Returns the node that a change is to be made to, or None if it is to be left out."""
        node = self._graph.nodes.get(id(self._objects[row]))
        if node is None:
            self.missing.add(label_of_row(self._addresses, row))
            return None
        is_private = not self._baseline.private.isdisjoint(node.lineage())
        return None if is_private and not self._source.takes_private else node

    def _add_content(self, row: int, name: str, state: Any, first_rng_state: Any) -> None:
        node = self._target(row)
        if node is None:
            return
        if not self._source.is_own and any(_chooses_what_it_loads(each) for each in node.lineage()):
            return
        is_seeded_otherwise = first_rng_state is not None and first_rng_state != node.digest
        if (
            is_seeded_otherwise
            and self._source.is_from_another_rank
            and node.origin is Origin.FOUND
        ):
            self.own_to_rank.add(node.variable.label)
            return
        self._changes.of_content.append(ContentChange(node, contents.BY_NAME[name], state))

    def _add_parts(
        self,
        row: int,
        name: str,
        parts: facets.Parts,
        is_whole: bool,
        removed: list[Any],
        first_numbers: dict[str, float],
    ) -> None:
        node = self._target(row)
        if node is None:
            return
        change = PartsChange(node, facets.BY_NAME[name], parts, is_whole, removed)
        if self._source.mutations and node.origin is Origin.FOUND:
            self._take_new_settings(change, first_numbers)
        self._changes.of_parts.append(change)

    def _take_new_settings(self, change: PartsChange, donors_first: dict[str, float]) -> None:
        """A number that began as a mutated setting keeps its progress, from the new start."""
        mutations = self._source.mutations
        first = change.node.parts[change.facet]
        if not isinstance(first, dict) or not isinstance(change.parts, dict):
            return
        if any(_is_torch_holder(each) for each in change.node.lineage()):
            return  # `OptimizerSettings` looks after those.
        for key, saved in change.parts.items():
            if key in donors_first and key in first:
                change.parts[key] = mutations.carried_over(saved, donors_first[key], first[key])
            elif change.facet is facets.VARIABLES:
                change.parts[key] = mutations.renewed(saved)

    def apply(self, restore_named: Callable[[], None]) -> None:
        try:
            restore_named()
        except ValueError:
            # The loop may have changed the object's shape, as by adding a parameter group.
            self._make_changes()
            restore_named()
        self._make_changes()

    def _make_changes(self) -> None:
        put_back_links(self._graph, self._changes)
        for content_change in self._changes.of_content:
            node = content_change.node
            try:
                content_change.content.set(node.value, content_change.state)
            except ValueError as error:
                raise ValueError(f"{node.label!r} does not fit the checkpoint: {error}") from error
            node.has_changed = True
        for change in self._changes.of_parts:
            _make_change(change)
        for key, variables in self._of_frames:
            if key in self._frames:
                for name, value in variables.items():
                    self._frames[key].write(name, value)


def _chooses_what_it_loads(node: Node) -> bool:
    """A module's own `load_state_dict` may reset or perturb a donor's weights on purpose."""
    if node.origin is not Origin.NAMED or not is_torch_module(node.value):
        return False
    code = getattr(node.value.load_state_dict, "__code__", None)
    return code is not None and is_users_file(code.co_filename)


def _is_torch_holder(node: Node) -> bool:
    attributes = node.parts.get(facets.ATTRIBUTES, {})
    return "param_groups" in attributes or "last_epoch" in attributes


def _make_change(change: PartsChange) -> None:
    value = change.node.value
    if change.is_whole:
        change.facet.write(value, change.parts)
        return
    parts = dict(facets.pairs(change.facet.read(value)))
    parts.update(facets.pairs(change.parts))
    for key in change.removed:
        parts.pop(key, None)
    change.facet.write(value, parts)
