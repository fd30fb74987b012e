"""The found state of one attempt, and all that the user is told about it."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from budwood.errors import StorageError
from budwood.trial import frames
from budwood.trial.driver_client import DriverClient
from budwood.trial.found import contents, facets, stack
from budwood.trial.found.baseline import Baseline
from budwood.trial.found.digests import deep_digest
from budwood.trial.found.graph import Graph
from budwood.trial.found.notes import VERSION, CannotSaveMidStep, FoundNotes, Source
from budwood.trial.found.rebuilt import BuiltData
from budwood.trial.found.restoring import Patch, undo_changes
from budwood.trial.found.saving import Findings, Liveness, Problem, Saver, liveness
from budwood.trial.found.shared_changes import SharedChanges
from budwood.trial.found.unpickler import MissingObject
from budwood.trial.state import rng
from budwood.trial.state.objects import Objects

_SHARED = "it was made before the function was called, so trials share it"
_UNWRITABLE = "this Python does not let Budwood write to a function's variables"
_ON_SERVERS = "a parameter server saves only what is given to bw.steps"
_CURES = {
    _ON_SERVERS: "Keep it in a dict, and give that to bw.steps too",
    _SHARED: "Make it inside the function",
    _UNWRITABLE: "Keep them in a dict that is given to bw.steps",
    "it wraps": "Use the step that bw.steps gives, as in bw.steps(range(1, n + 1), ...)",
    "it is a file": "Open it above the loop",
    "it is saved only": "Give it to bw.steps too",
    "it holds gradients": "End each step with an update",
    "its loader has": "Turn persistent_workers off, and iterate over the loader anew in each step",
    "it is another process": "Do its work in this process, as a synchronous vector environment does",
    "it is a running": "Make it anew in each step, or take batches from bw.batches(count=...)",
    "its pickle": "Make a new one in each step, as lightgbm.train(init_model=...) does",
}
_USUAL_CURE = (
    "Make it anew in each step, or wrap it in an object with state_dict and load_state_dict and "
    "give that to bw.steps"
)
_ONLY_AT_STEP_ENDS = "the trial is saved at the ends of steps, and not between batches, since {}"
_MANY_OBJECTS = 200_000
_SLOW = (
    "the function builds so many objects, as in {0}, that looking through them for state is slow. "
    "Give such data in args or, if the loop does not change it, call bw.ignore({0!r}) above the loop"
)
_DIFFERS_BY_RANK = "{} differs from rank to rank, and only the leader's was saved"
_BUILT_ANEW = (
    "{} is not inherited, since this trial has built it differently than the trial that it starts "
    "from. Give it to bw.steps to inherit it all the same"
)
_STALE_SETTING = (
    "{} was computed from the configuration in an earlier step, so it keeps the donor's setting. "
    "Compute it above the loop, or in each step"
)
_DIFFERENT_PLACE = "the step was entered midway, and did not come to the same line as before"


class FoundState:
    """Completes the state of a loop that has named some of its objects.

    Attributes:
        names: The variables in which the last save found changes, apart from the named objects.
    """

    def __init__(
        self,
        graph: Graph,
        objects: Objects,
        ignored: set[str],
        driver: DriverClient,
        write_to_log: Callable[[str], None],
    ) -> None:
        self.baseline = Baseline(graph, objects)
        self.names: list[str] = []
        self.compared_bytes = 0
        """The size of the unchanged arrays, which each save has to read."""
        self._objects = objects
        self._ignored = ignored
        self._driver = driver
        self._write_to_log = write_to_log
        self._shared_changes: SharedChanges | None = None
        self._data: BuiltData | None = None
        self._first_rng = rng.own_seed()
        self._said: set[str] = set()
        self._unsaved_at_step_ends: set[str] = set()
        self._has_restored = False
        self._has_checked_data = False
        self._began_without_found_state = False

    @property
    def has_frames(self) -> bool:
        return self._shared_changes is not None

    def add_frames(self, loop_frames: list[frames.Frame]) -> None:
        """The loop is about to begin, so its variables have the values that they start with."""
        self.baseline.add_frames(loop_frames, self._ignored)
        self._data = BuiltData(self.baseline.graph, loop_frames)
        if len(self.baseline.graph.own) > _MANY_OBJECTS:
            self._warn(_SLOW.format(self.baseline.graph.own[-1].variable.label))
        self._shared_changes = SharedChanges(self.baseline.graph, loop_frames)
        for name in self.baseline.shared_models:
            self._warn(
                f"{name} was made before the function was called, so a trial may begin with what "
                "an earlier trial has left in it. Make it inside the function"
            )

    # Saving.

    def save(
        self, named_values: Mapping[str, Any], rebound: list[str], *, is_in_mid_step: bool
    ) -> tuple[dict[str, Any] | None, FoundNotes]:
        """Returns the value to store and its notes. In mid-step, call this from the batch loop."""
        live = self._frames_in_mid_step() if is_in_mid_step else self._frames_at_the_loop()
        saver = Saver(self.baseline, live, self._is_ignored if self._ignored else None)
        findings = saver.save(named_values, self._objects.private)
        problems = dict([*findings.problems, *self._problems_beyond_the_graph()])
        self.compared_bytes = findings.compared_bytes
        if not is_in_mid_step:
            self._tell_of(findings, problems)
        notes = FoundNotes(
            version=VERSION,
            names=findings.names,
            unsaved=sorted(problems),
            rebound=rebound,
            lossy=[name for name in problems if self._is_named_and_lossy(name)],
            data=self._data.digests(findings.changed) if self._data else {},
            rng=self._first_rng,
            lines=[(frame.key, frame.line_in_function) for frame in live] if is_in_mid_step else [],
            next_hook=getattr(_hook_handles(), "next_id", 0),
        )
        return findings.stored, notes

    def name_without_saving(self) -> tuple[str, ...]:
        """Under a parameter server: warn of the variables that a step hands on to the next."""
        live = self._frames_at_the_loop()
        names = Saver(self.baseline, live, self._is_ignored if self._ignored else None).find()
        needed = {name for each in live.values() for name in each.needed}
        carried = [name for name in names if name in needed and self._was_bound_at_first(name)]
        for name in carried:
            self._warn_of(name, _ON_SERVERS)
        return tuple(carried)

    def can_enter_midway(self) -> bool:
        """As a loop over batches begins: whether a replay of the step could get back to here."""
        obstacle = stack.obstacle_in_mid_step(self.baseline, self._present_frames())
        if obstacle is not None:
            self._log(_ONLY_AT_STEP_ENDS.format(obstacle))
        return obstacle is None

    def require_exact_mid_step(self, unsaved: tuple[str, ...]) -> None:
        """Raise `CannotSaveMidStep` if this state lacks more than the end of a step does."""
        if lacking := set(unsaved) - self._unsaved_at_step_ends:
            self._log(_ONLY_AT_STEP_ENDS.format(f"{min(lacking)} cannot be saved there"))
            raise CannotSaveMidStep

    def _frames_at_the_loop(self) -> dict[frames.Frame, Liveness]:
        return {frame: liveness(frame, frame.first_position) for frame in self.baseline.frames}

    def _frames_in_mid_step(self) -> dict[frames.Frame, Liveness]:
        live = self._frames_at_the_loop()
        for frame in self._present_frames():
            needed = liveness(frame, frame.position).needed
            # The replay runs the top of the step again, which reads what was live there.
            at_the_loop = live.get(frame, Liveness(needed, needed))
            live[frame] = Liveness(needed | at_the_loop.needed, needed)
        return live

    def _present_frames(self) -> list[frames.Frame]:
        known = {frame: frame for frame in self.baseline.frames}
        present = frames.frames_of_the_trial()
        for frame in present:
            self.baseline.skip_shared_cells(frame)
        return [known.get(frame, frame) for frame in present]

    def _problems_beyond_the_graph(self) -> Iterator[Problem]:
        assert self._shared_changes is not None
        problems = [
            Problem(each.variable.label, _SHARED) for each in self._shared_changes.changed()
        ]
        problems += stack.wrappers_around_the_loop(self.baseline)
        if not frames.can_write_variables():
            problems.append(Problem("its variables", _UNWRITABLE))
        return (problem for problem in problems if not self._is_ignored(problem.label))

    def _is_named_and_lossy(self, name: str) -> bool:
        node = self.baseline.named.get(name)
        return node is not None and node.layout.content is contents.LOSSY

    def _is_ignored(self, label: str) -> bool:
        return any(
            label == name or label.startswith((f"{name}.", f"{name}[")) for name in self._ignored
        )

    def _tell_of(self, findings: Findings, problems: dict[str, str]) -> None:
        if not set(findings.names).issubset(self.names):
            self._log(f"checkpoints also hold {', '.join(findings.names)}")
        self.names = findings.names
        self._unsaved_at_step_ends.update(problems)
        for label, reason in problems.items():
            self._warn_of(label, reason)
        if self._began_without_found_state:
            self._began_without_found_state = False
            if restarted := [name for name in findings.names if self._was_bound_at_first(name)]:
                self._report_inexact(f"its checkpoint was saved without {', '.join(restarted)}")
        for name in self._ignored:
            if not self._is_a_variable(re.split(r"[.\[]", name)[0]):
                self._warn(f"bw.ignore({name!r}) names no variable of the loop")

    def _warn_of(self, label: str, reason: str) -> None:
        cures = (cure for start, cure in _CURES.items() if reason.startswith(start))
        self._warn(
            f"{label} changes in the loop, and cannot be saved: {reason}. So trials are not "
            "paused, and a trial that must go on from a checkpoint is marked as inexact. "
            f"{next(cures, _USUAL_CURE)}. If it does not matter, call bw.ignore({label!r})"
        )

    def _was_bound_at_first(self, name: str) -> bool:
        roots = self.baseline.graph.roots.values()
        namespaces = (facets.VARIABLES, facets.GLOBALS)
        return any(name in root.parts.get(facet, ()) for root in roots for facet in namespaces)

    def _is_a_variable(self, name: str) -> bool:
        if any(name in key for key in self.baseline.graph.roots) or self._was_bound_at_first(name):
            return True
        codes = [frame.code for frame in self.baseline.frames]
        return any(name in code.co_varnames + code.co_cellvars + code.co_names for code in codes)

    # Restoring.

    def restore(
        self,
        stored: Mapping[str, Any] | None,
        notes: FoundNotes | None,
        named_values: Mapping[str, Any],
        restore_named: Callable[[set[str]], None],
        source: Source,
    ) -> None:
        """Restore the named objects and the found state. `restore_named` takes names to skip."""
        if notes is None:
            self._began_without_found_state = source.is_own
            restore_named(set())
            return
        if notes["version"] > VERSION:
            raise StorageError("a later Budwood saved this trial's state: upgrade Budwood")
        if self._has_restored:
            undo_changes(self.baseline.graph)
        self._has_restored = True
        if not self.has_frames:
            self._restore_ahead_of_the_loop(restore_named, set(notes["rebound"]))
            return
        patch = self._read(stored, notes, named_values, source) if stored else None
        if patch is None:
            restore_named(set())
        else:
            patch.apply(lambda: restore_named(set(notes["rebound"])))
            self._tell_of_gaps(patch, source)
        if source.is_from_a_peer and notes["unsaved"]:
            self._report_inexact(f"a worker has joined without {', '.join(notes['unsaved'])}")
        if handles := _hook_handles():
            handles.next_id = max(handles.next_id, notes["next_hook"])
        if patch is not None or stored is None:
            self._check_what_was_built(notes, patch, source)

    def _restore_ahead_of_the_loop(
        self, restore_named: Callable[[set[str]], None], rebound: set[str]
    ) -> None:
        """The code between `bw.steps` and the `for` sees the named objects, where they fit."""
        try:
            restore_named(rebound)
        except ValueError:
            return  # The error comes again as the loop begins, unless the found state mends it.

    def _read(
        self,
        stored: Mapping[str, Any],
        notes: FoundNotes,
        named_values: Mapping[str, Any],
        source: Source,
    ) -> Patch | None:
        present = self._present_frames()
        try:
            return Patch(
                self.baseline,
                stored,
                named_values,
                notes["rebound"],
                present,
                source,
                self._report_inexact,
            )
        except MissingObject as missing:
            cause = f"the function no longer builds {missing} as it did"
        self._report_gap(f"only the named objects were restored, since {cause}", source)
        return None

    def require_the_same_place(self, notes: FoundNotes | None) -> None:
        """A replay has come to the saved batch. Raise unless it came by the same calls."""
        lines = [[frame.key, frame.line_in_function] for frame in self._present_frames()]
        if notes is not None and lines != [list(line) for line in notes["lines"]]:
            raise RuntimeError(_DIFFERENT_PLACE)

    def _tell_of_gaps(self, patch: Patch, source: Source) -> None:
        # A mutation may well leave an object out, as when it chooses another optimizer.
        if gone := patch.lacking | (set() if source.mutations else patch.missing):
            names = ", ".join(sorted(gone))
            text = f"the state of {names} was not restored, as the function has changed"
            self._report_gap(text, source)
        for name in sorted(patch.kept_as_built):
            self._report_gap(
                _DIFFERS_BY_RANK.format(name) if source.is_own else _BUILT_ANEW.format(name), source
            )
        if source.mutations:
            self._tell_of_stale_settings(patch, source)

    def _tell_of_stale_settings(self, patch: Patch, source: Source) -> None:
        """Warn of a variable that the donor's loop has computed from a setting, and still needs."""
        restored = patch.variables
        for frame, (_, needed) in self._frames_at_the_loop().items():
            computed = frame.bytecode.computed_from(source.mutations.words, frame.first_position)
            for name in sorted(computed & needed & restored.keys()):
                value = restored[name]
                is_renewed = source.mutations.is_a_new_value(value)
                if not is_renewed and "param_groups" not in getattr(value, "__dict__", ()):
                    self._warn(_STALE_SETTING.format(name))

    def _check_what_was_built(self, notes: FoundNotes, patch: Patch | None, source: Source) -> None:
        if source.is_own and source.is_from_another_rank and notes["rng"] != self._first_rng:
            self._report_inexact(_DIFFERS_BY_RANK.format("the global random number generator"))
        if self._has_checked_data or not source.rebuilds_the_same_data:
            return
        assert self._data is not None
        self._has_checked_data = True
        for label in self._data.built_differently(notes["data"], patch.changed if patch else ()):
            if not self._is_ignored(label):
                self._report_inexact(
                    f"the function has built {label} differently than before it was continued. "
                    "Seed whatever makes it, or give it to bw.steps"
                )

    def _report_gap(self, text: str, source: Source) -> None:
        if source.is_own:
            self._report_inexact(text)
        else:
            self._warn(text)

    def _report_inexact(self, reason: str) -> None:
        if reason not in self._said:
            self._said.add(reason)
            self._driver.report_inexact(reason)

    def _log(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._write_to_log(f"budwood: {text}")

    def _warn(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._driver.warn(text)

    def variable_digests(self) -> dict[str, str]:
        """Returns a hash of each named object, and of each variable that the loop needs."""
        variables = {name: node.value for name, node in self.baseline.named.items()}
        for frame, (_, needed) in self._frames_at_the_loop().items():
            variables |= {name: value for name, value in frame.read().items() if name in needed}
        for namespace in self.baseline.graph.namespaces():
            for name, value in facets.pairs(facets.GLOBALS.read(namespace.value)):
                if name in self.names:
                    variables.setdefault(name, value)
        return {
            name: deep_digest(self.baseline.graph, value)
            for name, value in variables.items()
            if not self._is_ignored(name)
        }


def _hook_handles() -> Any:
    """Returns the class that numbers torch's hooks. A restored hook's number must not recur."""
    return getattr(sys.modules.get("torch.utils.hooks"), "RemovableHandle", None)
