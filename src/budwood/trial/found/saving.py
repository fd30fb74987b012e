"""Turning what a loop has changed into a part of a checkpoint, and naming what will not go in."""

from __future__ import annotations

import io
import pickle
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

from budwood.trial.found import contents, facets, memory, obstacles
from budwood.trial.found.baseline import Baseline, Liveness
from budwood.trial.found.changes import Changes, ContentChange, PartsChange, compare
from budwood.trial.found.graph import Node, Origin, label_of
from budwood.trial.found.ignored import IgnoredNames
from budwood.trial.found.inheritance import signatures_of
from budwood.trial.found.obstacles import Obstacle, Problem, Unsaveable
from budwood.trial.found.pickler import LARGE_ARRAY, Elements, GraphPickler, Mark, NamedArray
from budwood.trial.frames import Frame
from budwood.trial.inherit.estimators import is_estimator
from budwood.trial.state import kinds, walk
from budwood.trial.state.functions import names_in

_LONGEST_SEARCHED = 10_000


@dataclass
class Findings:
    """The found state of one checkpoint."""

    stored: dict[str, Any] | None
    """The value that the checkpoint stores. It is None if the loop has changed nothing."""
    names: list[str]
    """The variables in which changes were found, apart from the named objects."""
    problems: list[Problem]
    changed: set[Node]
    compared_bytes: int


class _FrameChange(NamedTuple):
    """The variables of a frame that was called within the step, and so has no baseline."""

    frame: Frame
    parts: dict[str, Any]


class Saver:
    """Makes the `Findings` of one moment."""

    def __init__(
        self,
        baseline: Baseline,
        frames: Mapping[Frame, Liveness],
        ignored: IgnoredNames,
    ) -> None:
        self._baseline = baseline
        self._graph = baseline.graph
        self._frames = frames
        self._ignored = ignored
        self._changes = Changes()
        self._frame_changes: list[_FrameChange] = []
        self._problems: list[Problem] = []
        self._reachable: set[int] | None = None

    def find(self) -> list[str]:
        """Returns the variables that `save` would save, without saving them."""
        self._changes = compare(self._graph)
        self._drop_what_does_not_matter()
        unsaveable = [node for node in self._changes.unsaveable if node.origin is Origin.FOUND]
        labels = [node.variable.label for node in unsaveable if self._matters(node)]
        return sorted({*self._found_names(), *labels})

    def save(self, named_values: Mapping[str, Any], private_names: set[str]) -> Findings:
        changes = self._changes = compare(self._graph)
        changed = changes.nodes()
        self._frame_changes = [
            _FrameChange(frame, frame.read())
            for frame in self._frames
            if frame not in self._baseline.frames
        ]
        self._drop_what_does_not_matter()
        for node, obstacle in changes.unsaveable.items():
            self._note_problem(node, None, None, obstacle)

        stored = None
        if changes.of_parts or changes.of_content or self._frame_changes:
            named_arrays = dict(_large_arrays_in(named_values, private_names))
            try:
                stored = self._store(named_arrays)
            except Unsaveable:
                self._drop_what_cannot_be_pickled()
                stored = self._store(named_arrays)
        names = sorted(set(self._found_names()))
        return Findings(stored, names, self._problems, changed, changes.compared_bytes)

    # Choosing what to save.

    def _drop_what_does_not_matter(self) -> None:
        changes = self._changes
        for frame, variables in self._frame_changes:
            self._drop_variables(frame, variables)
        for change in changes.of_parts:
            if change.facet is facets.VARIABLES:
                assert isinstance(change.parts, dict)
                self._drop_variables(change.node.value, change.parts)
                change.removed.clear()
            elif change.facet is facets.TENSOR:
                _compact_gradient(change)
            elif not change.is_whole and change.facet is not facets.ITEMS:
                self._drop_parts(change)
        changes.of_parts = [
            change
            for change in changes.of_parts
            if (change.parts or change.removed or change.is_whole) and self._matters(change.node)
        ]
        changes.of_content = [each for each in changes.of_content if self._matters(each.node)]

    def _drop_variables(self, frame: Frame, variables: dict[str, Any]) -> None:
        saved, needed = self._frames[frame]
        for name, value in list(variables.items()):
            if name not in saved or self._ignored.covers(name):
                del variables[name]
            elif self._is_new_output(value):
                del variables[name]
                if name in needed and self._is_missed_as_a_file(frame, name, value):
                    self._problems.append(Problem(name, obstacles.FILE_BEING_WRITTEN))

    def _is_missed_as_a_file(self, frame: Frame, name: str, value: Any) -> bool:
        """A replay opens a file of its own step again. Nothing opens that of an earlier step."""
        if not isinstance(value, io.IOBase) or value.closed or frame not in self._baseline.frames:
            return False
        is_in_mid_step = frame.position != frame.first_position
        first_variables = self._graph.roots["frame", frame.key].parts[facets.VARIABLES]
        return not is_in_mid_step and name not in first_variables

    def _drop_parts(self, change: PartsChange) -> None:
        for key, part in list(facets.pairs(change.parts)):
            if self._is_new_output(part) or not self._matters(change.node, change.facet, key):
                del change.parts[key]

    def _is_new_output(self, value: Any) -> bool:
        return id(value) not in self._graph.nodes and self._graph.layouts.is_left_alone(value)

    def _matters(self, node: Node, facet: facets.Facet | None = None, key: Any = None) -> bool:
        return not (self._ignored and self._ignored.covers(_label(node, facet, key)))

    # Pickling.

    def _new_pickler(self, file: io.BytesIO, named_arrays: Any = None) -> GraphPickler:
        return GraphPickler(
            file,
            self._graph,
            replaced=self._changes.replaced,
            frames=self._frames,
            named_arrays=named_arrays,
        )

    def _store(self, named_arrays: dict[memory.Placement, NamedArray]) -> dict[str, Any]:
        """The keys and the tuples here are the format on disk. `patch.py` reads them."""
        file = io.BytesIO()
        pickler = self._new_pickler(file, named_arrays)
        marks = map(Mark, count())
        of_content = [
            (
                *(next(marks), pickler.row_of(each.node), signatures_of(self._graph, each)),
                *(each.content.name, _state_of(each)),
            )
            for each in self._changes.of_content
        ]
        of_parts = [
            (
                *(next(marks), pickler.row_of(each.node), signatures_of(self._graph, each)),
                *(each.facet.name, each.parts, each.is_whole, each.removed),
            )
            for each in _one_for_each_variable(self._changes.of_parts)
        ]
        of_frames = [
            (next(marks), frame.key, variables) for frame, variables in self._frame_changes
        ]
        pickler.write((of_content, of_parts, of_frames))
        addresses = pickle.dumps(pickler.addresses)
        stored = {"addresses": addresses, "pickle": file.getvalue(), "arrays": pickler.arrays}
        return stored | {"sharded": pickler.sharded} if pickler.sharded else stored

    def _drop_what_cannot_be_pickled(self) -> None:
        changes = self._changes
        for content_change in list(changes.of_content):
            if obstacle := self._why_not_picklable(_state_of(content_change)):
                changes.of_content.remove(content_change)
                self._note_problem(content_change.node, None, None, obstacle)
        for change in list(changes.of_parts):
            if not (obstacle := self._why_not_picklable(change.parts)):
                continue
            if change.is_whole:
                changes.of_parts.remove(change)
                self._note_problem(change.node, None, None, obstacle)
                continue
            for key, part in list(facets.pairs(change.parts)):
                if obstacle := self._why_not_picklable((key, part)):
                    del change.parts[key]
                    self._note_problem(change.node, change.facet, key, obstacle)
        for frame, variables in self._frame_changes:
            for name, value in list(variables.items()):
                if obstacle := self._why_not_picklable(value):
                    del variables[name]
                    if name in self._frames[frame].needed:
                        self._problems.append(Problem(name, obstacle))

    def _why_not_picklable(self, value: Any) -> Obstacle | None:
        try:
            self._new_pickler(io.BytesIO()).write(value)
        except Unsaveable as error:
            return error.obstacle
        return None

    # Telling the user.

    def _note_problem(
        self, node: Node, facet: facets.Facet | None, key: Any, obstacle: Obstacle
    ) -> None:
        """Note that an object, or one of its parts, is not saved, unless nothing will miss it."""
        if facet is facets.VARIABLES:
            is_needed = key in self._frames[node.value].needed
        else:
            is_needed = facet is facets.GLOBALS or id(node.value) in self._reachable_ids()
        if is_needed and self._matters(node, facet, key) and not _loads_itself(node, facet, key):
            self._problems.append(Problem(_label(node, facet, key), obstacle))

    def _reachable_ids(self) -> set[int]:
        if self._reachable is None:
            roots = [node.value for node in self._baseline.named.values()]
            roots.append(self._baseline.own_state)
            for namespace in self._graph.namespaces():
                roots += facets.values(facets.GLOBALS.read(namespace.value))
            for frame, (_, needed) in self._frames.items():
                roots += [value for name, value in frame.read().items() if name in needed]
            self._reachable = self._graph.reachable_from(roots)
        return self._reachable

    def _found_names(self) -> Iterator[str]:
        for frame_change in self._frame_changes:
            yield from frame_change.parts
        for content_change in self._changes.of_content:
            if content_change.node.origin is Origin.FOUND:
                yield content_change.node.variable.label
        for change in self._changes.of_parts:
            if change.facet in (facets.VARIABLES, facets.GLOBALS):
                yield from change.parts
            elif change.node.origin is Origin.FOUND:
                yield change.node.variable.label


def _label(node: Node, facet: facets.Facet | None, key: Any) -> str:
    return node.label + (label_of(facet, key) if facet else "")


def _state_of(change: ContentChange) -> Any:
    if change.content is contents.ELEMENTS:
        return Elements(change.state, change.node)
    return change.state


def _one_for_each_variable(changes: list[PartsChange]) -> Iterator[PartsChange]:
    """A variable whose value cannot be restored then takes no other variable with it."""
    for change in changes:
        if change.facet is not facets.VARIABLES:
            yield change
            continue
        for name, value in facets.pairs(change.parts):
            yield PartsChange(change.node, change.facet, {name: value})


def _compact_gradient(change: PartsChange) -> None:
    """A reducer may keep the gradient in a far larger buffer of its own."""
    assert isinstance(change.parts, dict)
    gradient: Any = change.parts.get("grad")
    if memory.is_dense(gradient) and gradient.nbytes < gradient.untyped_storage().nbytes():
        change.parts["grad"] = memory.copy_of(gradient)


def _loads_itself(node: Node, facet: facets.Facet | None, key: Any) -> bool:
    """Whether a named object's own `load_state_dict` sets the attribute that leads here."""
    edges = [(node, facet, key)]
    edges += [(each.holder, each.facet, each.key) for each in node.lineage() if each.holder]
    for holder, holders_facet, name in edges:
        if holder.origin is not Origin.NAMED or holders_facet is not facets.ATTRIBUTES:
            continue
        cls = type(holder.value)
        used = _names_used_by(cls, "load_state_dict")
        if name in used or any(name in _names_used_by(cls, method) for method in used):
            return not getattr(cls.load_state_dict, "__module__", "").startswith("torch.")
    return False


def _names_used_by(cls: type, method: str) -> list[str]:
    code = getattr(getattr(cls, method, None), "__code__", None)
    return names_in(code) if code else []


def _large_arrays_in(
    named_values: Mapping[str, Any], private_names: set[str]
) -> Iterator[tuple[memory.Placement, NamedArray]]:
    """Yield the arrays that the checkpoint holds anyway, at paths that reading it keeps."""
    visited: set[int] = set()

    def parts_to_visit(node: walk.Node) -> walk.Parts:
        value = node.value
        if id(value) in visited:
            return ()
        visited.add(id(value))
        if isinstance(value, dict | list | tuple):
            parts = walk.items(value) if len(value) <= _LONGEST_SEARCHED else ()
        elif _keeps_its_attributes(value):
            parts = walk.parts(value)
        else:
            return ()
        return [
            (key, part)
            for key, part in parts
            if type(key) in (str, int) and not isinstance(part, str | int | float | None)
        ]

    for path, value in walk.walk(named_values.items(), parts_to_visit):
        if memory.is_dense(value) and value.nbytes >= LARGE_ARRAY and _is_contiguous(value):
            yield memory.placement(value), NamedArray(path, path[0] in private_names)


def _keeps_its_attributes(value: Any) -> bool:
    if isinstance(value, Mapping) or not hasattr(value, "__dict__"):
        return False
    return kinds.is_plain_object(value) or kinds.is_torch_module(value) or is_estimator(value)


def _is_contiguous(array: Any) -> bool:
    """Only then does the array come back from the checkpoint with the same strides."""
    if memory.is_tensor(array):
        return bool(array.is_contiguous())
    return bool(array.flags.c_contiguous or array.flags.f_contiguous)
