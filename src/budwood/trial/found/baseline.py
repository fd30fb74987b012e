"""The trial as its loop found it: the named objects, the frames, and all that these lead to."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

from budwood.trial.found import facets, shared
from budwood.trial.found.changes import note_first_content
from budwood.trial.found.graph import MISSING, Graph, Node, Origin
from budwood.trial.found.layouts import Layout
from budwood.trial.frames import Frame, frames_of_the_trial
from budwood.trial.inherit.estimators import is_estimator
from budwood.trial.state import kinds, rng
from budwood.trial.state.objects import Objects

_FRAME = Layout((facets.VARIABLES,))
_FACETS_WITH_NAMES = frozenset({facets.VARIABLES, facets.GLOBALS, facets.ATTRIBUTES})
_FAITHFUL_PICKLES = ("builtins", "types", "torch", "sklearn")


class Liveness(NamedTuple):
    """The variables of a frame that matter at one moment."""

    saved: frozenset[str]
    """The function may read these again."""
    needed: frozenset[str]
    """The function may read these even if the loop's body runs once more."""


LiveFrames = dict[Frame, Liveness]


def _liveness(frame: Frame, position: int) -> Liveness:
    bytecode = frame.bytecode
    live = bytecode.live_variables(position)
    if bytecode.is_loop_head(position):
        # The loop goes on using its iterable, which only the stack holds by now.
        iterable = {operand.name for operand in bytecode.iterable_of(position).operands}
        return Liveness(live, bytecode.variables_live_in_the_body(position) | iterable)
    return Liveness(live, live)


class Baseline:
    """What every checkpoint of an attempt is compared with. It is taken before any restore.

    Attributes:
        frames: The user's frames, from the trial's function down to the loop.
        named: The node of each object that was given to `bw.steps`, by its name.
        private: The nodes of the named objects that no other trial may inherit.
        own_state: What Budwood itself keeps beside the variables. Set it before `add_frames`.
        seed: The seed of torch's global RNG, which tells whether the ranks are seeded alike.
    """

    def __init__(self, graph: Graph, objects: Objects) -> None:
        self.graph = graph
        self.seed = rng.own_seed()
        self.own_state: dict[str, Any] = {}
        self.frames: list[Frame] = []
        self.named: dict[str, Node] = {}
        self._nodes_with_digests = 0
        self._shared_code: set[CodeType] = set()
        self._variables_of_named: dict[str, Node] = {}
        self._holders_of_settings: list[Node] = []

        shared.add_process_objects(graph)
        values = objects.tracked_values()
        for name in sorted(values, key=lambda name: name not in objects.private):
            self._add_named(name, values[name])
        self.private = {self.named[name] for name in objects.private if name in self.named}
        for node in graph.own:
            is_in_such_an_object = node.holder is not None and node.holder.is_saved_whole
            node.is_saved_whole = is_in_such_an_object or _may_have_a_lossy_pickle(node)
        self._note_first_contents()

    def _add_named(self, name: str, value: Any) -> None:
        graph = self.graph
        graph.add_root(("named", name), value, Origin.NAMED)
        node = graph.nodes.get(id(value))
        if node is None:
            return
        self.named[name] = node
        if node.origin is Origin.SHARED:
            graph.take_over(node, Origin.NAMED)
            graph.walk(takes_shared=True)

    def add_frames(self, frames: list[Frame], ignored: set[str]) -> None:
        """Add the variables of the frames, and the globals of the user's modules."""
        graph = self.graph
        self.frames = frames
        self._shared_code = shared.shared_closures(graph)
        for frame in frames:
            self._skip_shared_cells(frame)
            frame.skipped += tuple(ignored)
            if not frame.is_a_function:
                graph.add_namespace(frame.globals, Origin.FOUND)
            graph.start_at(("frame", frame.key), frame, _FRAME, Origin.FOUND)
        if (torch := sys.modules.get("torch")) is not None:
            graph.start_at(("modes", "torch"), torch, Layout((facets.DEFAULT_DTYPE,)), Origin.FOUND)
        graph.walk()
        graph.add_root(("budwood", "prepare"), self.own_state, Origin.FOUND)
        while unwatched := [each for each in graph.namespaces() if each.origin is Origin.SHARED]:
            for namespace in unwatched:
                graph.take_over(namespace, Origin.FOUND)
            graph.walk()
        self._note_first_contents()
        self._variables_of_named = dict(self._find_variables_of_named())
        self._holders_of_settings = [node for node in graph.own if _holds_settings(node)]

    def _skip_shared_cells(self, frame: Frame) -> None:
        if frame.code in self._shared_code:
            frame.skipped = frame.code.co_freevars

    def _note_first_contents(self) -> None:
        for node in self.graph.own[self._nodes_with_digests :]:
            if node.layout.content is not None:
                note_first_content(self.graph, node)
        self._nodes_with_digests = len(self.graph.own)

    # The frames and their variables.

    def present_frames(self, thread: int | None = None) -> list[Frame]:
        """Returns the user's frames as they are now. In mid-step, those go below the loop."""
        known = {frame: frame for frame in self.frames}
        present = frames_of_the_trial(thread)
        for frame in present:
            self._skip_shared_cells(frame)
        return [known.get(frame, frame) for frame in present]

    def liveness_at_the_loop(self) -> LiveFrames:
        return {frame: _liveness(frame, frame.first_position) for frame in self.frames}

    def liveness_in_mid_step(self) -> LiveFrames:
        live = self.liveness_at_the_loop()
        for frame in self.present_frames():
            needed = _liveness(frame, frame.position).needed
            # The replay runs the top of the step again, which reads what was live there.
            at_the_top = live[frame].needed if frame in live else needed
            live[frame] = Liveness(needed | at_the_top, needed)
        return live

    def has_variable(self, name: str) -> bool:
        """Whether a variable or a global of this name was bound when the loop began."""
        roots = self.graph.roots.values()
        namespaces = (facets.VARIABLES, facets.GLOBALS)
        return any(name in root.parts.get(facet, ()) for root in roots for facet in namespaces)

    def knows_name(self, name: str) -> bool:
        """Whether the name is that of a root, or occurs anywhere in the code of the frames."""
        if any(name in key for key in self.graph.roots) or self.has_variable(name):
            return True
        codes = [frame.code for frame in self.frames]
        return any(name in code.co_varnames + code.co_cellvars + code.co_names for code in codes)

    # A name follows its variable: after `model = Net()`, the checkpoint's "model" is the new one.

    def _find_variables_of_named(self) -> Iterator[tuple[str, Node]]:
        """Yield a node for the place from which each named object was passed, if that is clear."""
        places: dict[int, list[Node]] = {id(node.value): [] for node in self.named.values()}
        for holder in self.graph.own:
            if holder.origin is not Origin.FOUND:
                continue
            for facet in _FACETS_WITH_NAMES.intersection(holder.parts):
                for key, part in facets.pairs(holder.parts[facet]):
                    if id(part) in places:
                        places[id(part)].append(_place(holder, facet, key))
        for name, node in self.named.items():
            candidates = places[id(node.value)]
            variables = [place for place in candidates if place.facet is facets.VARIABLES]
            same_name = [place for place in candidates if place.key == name]
            if same_name:
                # The innermost variable of that name is the one that was passed.
                innermost = [place for place in same_name if place in variables][-1:]
                yield name, (innermost or same_name)[0]
            elif len(variables or candidates) == 1:
                yield name, (variables or candidates)[0]

    def rebound_named(self) -> dict[str, Any]:
        """Returns the present value of each named object whose variable the loop has rebound."""
        rebound = {}
        for name, place in self._variables_of_named.items():
            value = self.graph.now_at(place)
            is_another = value is not MISSING and value is not self.named[name].value
            if is_another and kinds.kind_of(value) is not None:
                rebound[name] = value
        return rebound

    def holders_of_settings(self) -> dict[str, Any]:
        """Returns the found optimizers, LR schedulers and estimators, or what has replaced them."""
        holders = {node.label: self.graph.now_at(node) for node in self._holders_of_settings}
        return holders | self.rebound_named()


def _place(holder: Node, facet: facets.Facet, key: Any) -> Node:
    """Returns a node that is only an address."""
    place = Node(None, Layout(), Origin.FOUND)
    place.holder = holder
    place.facet = facet
    place.key = key
    return place


def _may_have_a_lossy_pickle(node: Node) -> bool:
    cls = type(node.value)
    if facets.ATTRIBUTES not in node.layout.facets or cls.__module__.startswith(_FAITHFUL_PICKLES):
        return False
    own_getstate = getattr(cls.__getstate__, "__module__", None) or "builtins"
    is_only_attributes = set(node.layout.facets) <= {facets.ATTRIBUTES, facets.CLASS}
    has_own_reduce = is_only_attributes and kinds.overrides(cls, "__reduce__", "__reduce_ex__")
    return has_own_reduce or not own_getstate.startswith(_FAITHFUL_PICKLES)


def _holds_settings(node: Node) -> bool:
    if facets.ATTRIBUTES not in node.parts or node.origin is not Origin.FOUND:
        return False
    if node.layout.content is not None or not shared.is_trained(node):
        return False
    return not any(is_estimator(each.value) for each in list(node.lineage())[1:])
