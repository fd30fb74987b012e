"""The objects given to `bw.steps`: capturing their state, and restoring that state in place.

A dict, a list or a plain object may hold further objects. If such a part is still the very object
that it was at the start, it is restored in place too, because the user's code may hold it under
another name. A part that the loop has replaced is saved whole, and a restore replaces it again.
"""

from __future__ import annotations

import io
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

from budwood import limits
from budwood.files import copy_path
from budwood.trial.state import kinds
from budwood.trial.state.kinds import Kind
from budwood.trial.state.torch_modules import ModuleFlags, RequiresGradChanges, tensors_to_fill

KeptParts = dict[str, Any]
"""The parts of an object that the loop has not replaced.

This maps the `repr` of each such part's key to the `KeptParts` of that part.
"""


@dataclass(frozen=True)
class Private:
    """Marks a value that is saved for its own trial alone. `bw.private` returns this."""

    value: Any


def unwrap(values: Mapping[str, Any]) -> tuple[dict[str, Any], set[str]]:
    """Returns the values without their `Private` marks, and the names that had such a mark."""
    unwrapped = {}
    private_names = set()
    for name, value in values.items():
        if isinstance(value, Private):
            unwrapped[name] = value.value
            private_names.add(name)
        else:
            unwrapped[name] = value
    return unwrapped, private_names


class TrackedObject:
    """An object that is restored in place, with the tree of such objects that it held at first."""

    def __init__(self, value: Any, kind: Kind, ancestors: tuple[TrackedObject, ...] = ()) -> None:
        if len(ancestors) > limits.NESTING:
            raise TypeError(f"it is nested more than {limits.NESTING} levels deep")
        self.value = value
        self.kind = kind
        self._children: dict[Any, TrackedObject] = {}
        self._back_references: dict[Any, Any] = {}
        """The parts that are this object or one of its ancestors, and so close a cycle."""
        self._track_parts((*ancestors, self))

    def _track_parts(self, lineage: tuple[TrackedObject, ...]) -> None:
        is_pickled = any(tracked.kind is kinds.PICKLED_OBJECT for tracked in lineage)
        for key, part in self.kind.parts(self.value):
            if isinstance(part, Private):
                raise TypeError(f"give {key!r} to bw.steps itself, to make it private")
            part_kind = kinds.kind_of(part)
            if part_kind is None:
                continue
            if is_pickled and any(part is tracked.value for tracked in lineage):
                self._back_references[key] = part
            elif not is_pickled or _can_be_restored_from_a_copy(part, part_kind):
                self._children[key] = TrackedObject(part, part_kind, lineage)

    def descendants(self, name: str) -> Iterator[tuple[str, TrackedObject]]:
        """Yield this object and every object under it, with names such as "state['model']"."""
        yield name, self
        for key, child in self._children.items():
            yield from child.descendants(f"{name}[{key!r}]")

    def _kept_children(self) -> Iterator[tuple[Any, TrackedObject]]:
        if not self._children:
            return
        for key, part in self.kind.parts(self.value):
            child = self._children.get(key)
            if child is not None and child.value is part:
                yield key, child

    def kept_parts(self) -> KeptParts:
        return {repr(key): child.kept_parts() for key, child in self._kept_children()}

    def capture(self) -> Any:
        """Returns what a checkpoint stores for the object."""
        state = self.kind.get_state(self.value)
        if self.kind is kinds.PICKLED_OBJECT:
            return state  # The pickle holds the parts as well.
        for key, child in self._kept_children():
            state[key] = child.capture()
        return state

    def arrays_to_fill(self, kept: KeptParts) -> Any:
        """Returns the live tensors and arrays that `restore` would fill, nested as in `capture`."""
        if self.kind is kinds.ARRAY:
            return self.value
        if self.kind is kinds.STATE_DICT and kinds.is_torch_module(self.value):
            return tensors_to_fill(self.value)
        if self.kind in (kinds.MAPPING, kinds.LIST):
            return {
                key: child.arrays_to_fill(kept[repr(key)])
                for key, child in self._children.items()
                if repr(key) in kept
            }
        return None

    def restore(self, saved: Any, kept: KeptParts, is_pickled: bool = False) -> None:
        """Give the object the saved state. The saved state is changed on the way.

        Inside a pickled object, `saved` holds copies of the parts rather than their states.
        """
        saved_parts = saved
        if self.kind is kinds.PICKLED_OBJECT:
            is_pickled = True
            if self._children or self._back_references:
                saved_parts = vars(saved)

        # The live parts take the place of the saved parts, so that the object goes on holding them.
        for key, child in self._children.items():
            if repr(key) not in kept:
                continue
            child_state = saved_parts[key]
            if is_pickled:
                child_state = child.kind.get_state(child_state)
            child.restore(child_state, kept[repr(key)], is_pickled)
            saved_parts[key] = child.value
        for key, ancestor in self._back_references.items():
            saved_parts[key] = ancestor

        # An array that the checkpoint was read straight into is its own saved state.
        if saved is not self.value:
            self.kind.set_state(self.value, saved)


def _can_be_restored_from_a_copy(part: Any, kind: Kind) -> bool:
    """An object that pickles itself in a way of its own is replaced, unless it is an estimator."""
    if kind is not kinds.PICKLED_OBJECT:
        return True
    return kinds.is_plain_object(part) or hasattr(part, "fit")


def _track(name: str, value: Any) -> TrackedObject:
    """Track an argument of `bw.steps`, and refuse it at once if it could not be saved later."""
    described = f"{name}={type(value).__name__}"
    kind = kinds.kind_of(value)
    if kind is None:
        raise TypeError(
            f"bw.steps cannot restore {described} in place. Keep such values in "
            f'a dict, as in state = {{"{name}": ...}}, and pass that; give a folder as a Path'
        )
    try:
        tracked = TrackedObject(value, kind)
        to_pickle = [
            each.value for _, each in tracked.descendants(name) if each.kind is kinds.PICKLED_OBJECT
        ]
        if to_pickle:
            from budwood.checkpoints.code_pickler import CodePickler  # It is slow to import.

            CodePickler(io.BytesIO()).dump(to_pickle)
    except Exception as error:
        raise TypeError(f"bw.steps cannot save {described}: {error}") from None
    return tracked


class ObjectNotes(TypedDict, total=False):
    """What restoring the objects needs beside their values. The keys are the format on disk."""

    same: dict[str, KeptParts]
    """For each object, the parts that the loop has not replaced."""
    training: dict[str, list[bool]]
    """For each torch module, the `training` flag of each layer."""
    switched: dict[str, RequiresGradChanges]
    """For each torch module, the parameters that the loop has frozen or unfrozen."""


class Objects:
    """The state of a trial: the objects, files and folders that were given to `bw.steps`.

    Attributes:
        given: The arguments as they were given, with their `Private` marks.
        private: The names of the values that no other trial may inherit.
        shared: The values that another trial may inherit, by name.
    """

    def __init__(self, given: dict[str, Any]) -> None:
        values, private = unwrap(given)
        self.given = given
        self.private = private
        self.shared = {name: value for name, value in values.items() if name not in private}
        self._paths: dict[str, Path] = {}
        self._tracked: dict[str, TrackedObject] = {}
        for name, value in values.items():
            if isinstance(value, Path):
                self._paths[name] = value
            else:
                self._tracked[name] = _track(name, value)
        self._modules = {
            name: value for name, value in self.all_values() if kinds.is_torch_module(value)
        }
        self._module_flags = {name: ModuleFlags(module) for name, module in self._modules.items()}

    def __bool__(self) -> bool:
        return bool(self._paths or self._tracked)

    def __contains__(self, name: str) -> bool:
        return name in self._paths or name in self._tracked

    @property
    def paths(self) -> set[str]:
        """The names of the files and folders."""
        return set(self._paths)

    def _all_tracked(self) -> Iterator[tuple[str, TrackedObject]]:
        for name, tracked in self._tracked.items():
            yield from tracked.descendants(name)

    def all_values(self) -> list[tuple[str, Any]]:
        """Returns the name and the value of each object that is restored in place, at any depth."""
        return [(name, tracked.value) for name, tracked in self._all_tracked()]

    def tracked_values(self) -> dict[str, Any]:
        """Returns the objects that were given, by name, without the files and folders."""
        return {name: tracked.value for name, tracked in self._tracked.items()}

    def modules(self) -> list[Any]:
        """Returns the torch modules, without the layers inside them."""
        return list(self._modules.values())

    def leave_out(self, values: list[Any]) -> None:
        """Stop capturing and restoring these objects."""
        ids = {id(value) for value in values}
        for _, tracked in self._all_tracked():
            if id(tracked.value) in ids:
                tracked.kind = kinds.LEFT_OUT

    def capture(self, rebound: Mapping[str, Any] = {}) -> tuple[dict[str, Any], ObjectNotes]:
        """Returns the values to store, and the notes that `restore` needs as JSON data.

        `rebound` has the objects that have taken the place of some of those that were given.
        """
        values: dict[str, Any] = {}
        notes = ObjectNotes(same={}, training={}, switched={})
        for name, path in self._paths.items():
            values[name] = path if path.exists() else None
        for name, tracked in self._tracked.items():
            if name in rebound:
                values[name] = _state_of(rebound[name])
                continue
            values[name] = tracked.capture()
            notes["same"][name] = tracked.kept_parts()
        for name, flags in self._module_flags.items():
            notes["training"][name] = flags.training_modes()
            notes["switched"][name] = flags.requires_grad_changes()
        return values, notes

    def filled_in_place(self) -> set[str]:
        """Returns the names of the objects that copy their saved state, and keep no part of it."""
        return {
            name
            for name, tracked in self._tracked.items()
            if tracked.kind in (kinds.ARRAY, kinds.STATE_DICT)
            and tracked.arrays_to_fill({}) is not None
        }

    def targets(self, notes: ObjectNotes, skip: set[str]) -> dict[str, Any]:
        """Returns the arrays that a checkpoint may be read straight into, ahead of `restore`."""
        kept = notes.get("same", {})
        return {
            name: tracked.arrays_to_fill(kept.get(name, {}))
            for name, tracked in self._tracked.items()
            if name not in skip
        }

    def restore(
        self, values: dict[str, Any], notes: ObjectNotes, trial_folder: Path, skip: set[str]
    ) -> None:
        """Restore all but the names in `skip` from what `capture` returned.

        Files that the checkpoint lacks are removed only from folders inside `trial_folder`.
        """
        missing = {*self._paths, *self._tracked} - values.keys() - skip
        if missing:
            raise ValueError(
                f"bw.steps was given {min(missing)!r}, but the checkpoint that the trial starts "
                f"from holds only: {', '.join(values) or 'nothing'}"
            )
        for name, path in self._paths.items():
            if name not in skip:
                _restore_path(path, values[name], trial_folder)
        for name, tracked in self._tracked.items():
            if name in skip:
                continue
            try:
                tracked.restore(values[name], notes.get("same", {}).get(name, {}))
            except Exception as error:
                raise ValueError(f"{name!r} does not fit the checkpoint: {error}") from error
        for name, flags in self._module_flags.items():
            flags.set_training_modes(notes.get("training", {}).get(name, []))
            flags.set_requires_grad_changes(notes.get("switched", {}).get(name, []))


def _state_of(value: Any) -> Any:
    kind = kinds.kind_of(value)
    assert kind is not None
    return TrackedObject(value, kind).capture()


def _restore_path(path: Path, saved: Path | None, trial_folder: Path) -> None:
    if path.is_dir() and path.resolve().is_relative_to(trial_folder.resolve()):
        shutil.rmtree(path)
        path.mkdir()
    if saved is not None:
        copy_path(saved, path)
