"""Bringing the objects of a baseline to the state that a checkpoint has found in them.

The named objects are first restored in their own way, as by `load_state_dict`. That may put copies
in the place of objects which the loop also holds elsewhere, so those links are then put back. Last
come the changes that were found, which cover whatever a state dict has left out.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Mapping
from typing import Any

from budwood.trial.found import contents, facets
from budwood.trial.found.baseline import Baseline
from budwood.trial.found.changes import Changes, ContentChange, PartsChange, compare_parts
from budwood.trial.found.graph import Graph, Node
from budwood.trial.found.inheritance import Inheritance
from budwood.trial.found.links import put_back_links
from budwood.trial.found.notes import Source
from budwood.trial.found.unpickler import GraphUnpickler, label_of_row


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

    Raises `MissingObject` if it cannot be read without an object that the function has not built.

    Attributes:
        missing: The variables that have changed in the checkpoint, and that the function lacks.
        lacking: The variables that other saved values refer to, and that the function lacks.
        kept_as_built: What this process has built otherwise than the one that saved the changes.
    """

    def __init__(
        self,
        baseline: Baseline,
        stored: Mapping[str, Any],
        named_values: Mapping[str, Any],
        rebound_names: list[str],
        source: Source,
        report_inexact: Callable[[str], None],
    ) -> None:
        self._baseline = baseline
        self._graph = baseline.graph
        self._frames = {frame.key: frame for frame in baseline.present_frames()}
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
        of_content, of_parts, of_frames = unpickler.read()
        self._objects = unpickler.objects
        self._lacking = unpickler.lacking
        self._inheritance = Inheritance(baseline, source, rebound_names)
        self.missing: set[str] = set()
        self.lacking: set[str] = set()
        self._changes = Changes()
        for mark, row, signatures, name, state in of_content:
            if node := self._target(row):
                content_change = ContentChange(node, contents.BY_NAME[name], state)
                if self._inheritance.takes_content(content_change, signatures) and self._is_whole(
                    mark
                ):
                    self._changes.of_content.append(content_change)
        for mark, row, signatures, name, *fields in of_parts:
            if node := self._target(row):
                change = PartsChange(node, facets.BY_NAME[name], *fields)
                if self._inheritance.takes_parts(change, signatures) and self._is_whole(mark):
                    self._changes.of_parts.append(change)
        self._of_frames = [entry for mark, *entry in of_frames if self._is_whole(mark)]
        self.changed = self._changes.nodes()
        self.kept_as_built = self._inheritance.kept_as_built

    @property
    def variables(self) -> dict[str, Any]:
        """The values that the loop's variables are given."""
        changes = [each for each in self._changes.of_parts if each.facet is facets.VARIABLES]
        return {name: value for each in changes for name, value in facets.pairs(each.parts)}

    def _is_whole(self, mark: int) -> bool:
        if mark in self._lacking:
            self.lacking.add(self._lacking[mark])
        return mark not in self._lacking

    def _target(self, row: int) -> Node | None:
        """Returns the node that a change is to be made to, or None if it is to be left out."""
        node = self._graph.nodes.get(id(self._objects[row]))
        if node is None:
            self.missing.add(label_of_row(self._addresses, row))
            return None
        is_private = not self._baseline.private.isdisjoint(node.lineage())
        return None if is_private and not self._source.takes_private else node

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
