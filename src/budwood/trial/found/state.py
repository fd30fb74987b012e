"""The found state of one attempt."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from budwood.trial import frames
from budwood.trial.found import contents, facets, obstacles, stack
from budwood.trial.found.baseline import Baseline, LiveFrames
from budwood.trial.found.digests import deep_digest
from budwood.trial.found.graph import Graph
from budwood.trial.found.ignored import IgnoredNames
from budwood.trial.found.notes import VERSION, CannotSaveMidStep, FoundNotes, Source
from budwood.trial.found.notices import Notices
from budwood.trial.found.obstacles import Problem
from budwood.trial.found.rebuilt import BuiltData
from budwood.trial.found.resuming import RestoreNamed, Resumer, Saved, hook_handles
from budwood.trial.found.saving import Saver
from budwood.trial.found.shared_changes import SharedChanges
from budwood.trial.later_pythons import can_read_bytecode
from budwood.trial.state.objects import Objects

_MANY_OBJECTS = 200_000
_DIFFERENT_PLACE = "the step was entered midway, and did not come to the same line as before"


class FoundState:
    """Completes the state of a loop that has named some of its objects.

    Attributes:
        names: The variables in which the last save found changes, apart from the named objects.
        compared_bytes: The size of what has not changed, which each save has to read.
    """

    def __init__(
        self, graph: Graph, objects: Objects, ignored: IgnoredNames, notices: Notices
    ) -> None:
        self.baseline = Baseline(graph, objects)
        self.names: list[str] = []
        self.compared_bytes = 0
        self._private_names = objects.private
        self._ignored = ignored
        self._notices = notices
        self._resumer = Resumer(self.baseline, ignored, notices)
        self._shared_changes: SharedChanges | None = None
        self._data: BuiltData | None = None
        self._unsaved_at_step_ends: set[str] = set()
        self._began_without_found_state = False

    @property
    def has_frames(self) -> bool:
        return self._data is not None

    def add_frames(self, loop_frames: list[frames.Frame]) -> None:
        """The loop is about to begin, so its variables have the values that they start with."""
        graph = self.baseline.graph
        self.baseline.add_frames(loop_frames, self._ignored)
        self._data = BuiltData(graph, loop_frames)
        self._shared_changes = SharedChanges(graph, loop_frames)
        if len(graph.own) > _MANY_OBJECTS:
            self._notices.too_many_objects(graph.own[len(graph.own) // 2].variable.label)

    # Saving.

    def save(
        self,
        named_values: Mapping[str, Any],
        rebound: list[str],
        *,
        is_in_mid_step: bool,
        live: LiveFrames | None = None,
    ) -> tuple[dict[str, Any] | None, FoundNotes]:
        """Returns the value to store and its notes. In mid-step, call this from the batch loop.

        `live` names the variables to save. By default, those are the ones that matter now.
        """
        baseline = self.baseline
        assert self._data is not None
        if live is None and is_in_mid_step:
            live = baseline.liveness_in_mid_step()
        elif live is None:
            live = baseline.liveness_at_the_loop()
        findings = Saver(baseline, live, self._ignored).save(named_values, self._private_names)
        problems = [*findings.problems, *self._problems_beyond_the_graph()]
        unsaved = sorted({problem.label for problem in problems})
        self.compared_bytes = findings.compared_bytes
        if not is_in_mid_step:
            self._tell_of(findings.names, problems)
        notes = FoundNotes(
            version=VERSION,
            names=findings.names,
            unsaved=unsaved,
            rebound=rebound,
            lossy=[name for name in unsaved if self._is_named_and_lossy(name)],
            data=self._data.digests(findings.changed),
            seed=baseline.seed,
            lines=[(frame.key, frame.line_in_function) for frame in live] if is_in_mid_step else [],
            next_hook=getattr(hook_handles(), "next_id", 0),
        )
        return findings.stored, notes

    def name_without_saving(self) -> tuple[str, ...]:
        """Under a parameter server: warn of the variables that a step hands on to the next."""
        live = self.baseline.liveness_at_the_loop()
        needed = {name for each in live.values() for name in each.needed}
        names = Saver(self.baseline, live, self._ignored).find()
        carried = [name for name in names if name in needed and self.baseline.has_variable(name)]
        for name in carried:
            self._notices.cannot_save(Problem(name, obstacles.ON_SERVERS))
        return tuple(carried)

    def _problems_beyond_the_graph(self) -> Iterator[Problem]:
        assert self._shared_changes is not None
        changed = self._shared_changes.changed()
        problems = [Problem(node.variable.label, obstacles.SHARED) for node in changed]
        problems += stack.wrappers_around_the_loop(self.baseline)
        if not frames.can_write_variables():
            problems.append(Problem("its variables", obstacles.UNWRITABLE_FRAMES))
        elif not can_read_bytecode():
            problems.append(Problem("its variables", obstacles.UNREADABLE_BYTECODE))
        return (problem for problem in problems if not self._ignored.covers(problem.label))

    def _is_named_and_lossy(self, name: str) -> bool:
        node = self.baseline.named.get(name)
        return node is not None and node.layout.content is contents.LOSSY

    def _tell_of(self, names: list[str], problems: list[Problem]) -> None:
        if not set(names).issubset(self.names):
            self._notices.found(names)
        self.names = names
        for problem in problems:
            self._unsaved_at_step_ends.add(problem.label)
            self._notices.cannot_save(problem)
        if self._began_without_found_state:
            self._began_without_found_state = False
            if restarted := [name for name in names if self.baseline.has_variable(name)]:
                self._notices.began_without(restarted)
        for name, variable in self._ignored.variables().items():
            if not self.baseline.knows_name(variable):
                self._notices.ignores_nothing(name)

    # Between two batches.

    def can_enter_midway(self) -> bool:
        """As a loop over batches begins: whether a replay of the step could get back to here."""
        obstacle = stack.obstacle_in_mid_step(self.baseline, self.baseline.present_frames())
        if obstacle is not None:
            self._notices.saved_only_at_step_ends(obstacle)
        return obstacle is None

    def require_exact_mid_step(self, unsaved: tuple[str, ...]) -> None:
        """Raise `CannotSaveMidStep` if this state lacks more than the end of a step does."""
        if lacking := set(unsaved) - self._unsaved_at_step_ends:
            self._notices.saved_only_at_step_ends(f"{min(lacking)} cannot be saved there")
            raise CannotSaveMidStep

    def require_the_same_place(self, notes: FoundNotes | None) -> None:
        """A replay has come to the saved batch. Raise unless it came by the same calls."""
        lines = [(frame.key, frame.line_in_function) for frame in self.baseline.present_frames()]
        if notes is not None and lines != [tuple(line) for line in notes["lines"]]:
            raise RuntimeError(_DIFFERENT_PLACE)

    def digest_inside_a_batch(self, live_at_the_head: LiveFrames, thread: int) -> str:
        """Returns a hash of all that the rest of the batch, or a later batch, may read."""
        baseline = self.baseline
        roots = [baseline.own_state, *(node.value for node in baseline.named.values())]
        for node in baseline.graph.own:
            for facet in (facets.GLOBALS, facets.CLASS_ATTRIBUTES):
                if facet in node.parts:
                    roots.append(self._without_ignored(facet.read(node.value)))
        for frame in baseline.present_frames(thread):
            if frame.is_in_torch:
                continue
            live = frame.bytecode.live_variables(frame.position)
            if frame in live_at_the_head:
                live |= live_at_the_head[frame].saved
            variables = {name: value for name, value in frame.read().items() if name in live}
            roots.append(self._without_ignored(variables))
        return deep_digest(baseline.graph, roots)

    def _without_ignored(self, variables: facets.Parts) -> list[Any]:
        pairs = [pair for pair in facets.pairs(variables) if not self._ignored.covers(pair[0])]
        return sorted(pairs, key=lambda pair: pair[0])

    # Restoring and verifying.

    def restore(
        self,
        stored: Mapping[str, Any] | None,
        notes: FoundNotes | None,
        named_values: Mapping[str, Any],
        restore_named: RestoreNamed,
        source: Source,
    ) -> None:
        """Restore the named objects and the found state. A checkpoint with no notes has none."""
        if notes is None:
            self._began_without_found_state = source.is_own
            restore_named(set())
        else:
            saved = Saved(notes, stored, named_values)
            self._resumer.restore(saved, restore_named, source, self._data)

    def variable_digests(self) -> dict[str, str]:
        """Returns a hash of each named object, and of each variable that the loop needs."""
        graph = self.baseline.graph
        variables = {name: node.value for name, node in self.baseline.named.items()}
        for frame, (_, needed) in self.baseline.liveness_at_the_loop().items():
            variables |= {name: value for name, value in frame.read().items() if name in needed}
        for namespace in graph.namespaces():
            for name, value in facets.pairs(facets.GLOBALS.read(namespace.value)):
                if name in self.names:
                    variables.setdefault(name, value)
        return {
            name: deep_digest(graph, value)
            for name, value in variables.items()
            if not self._ignored.covers(name)
        }
