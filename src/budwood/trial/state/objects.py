"""The objects given to `bw.steps`: taking their state, and putting it back in place.

Inside a dict, a list or a plain object, a value that is still the very one it was at the start is
restored in place as well, because the user's code may hold it under another name. One that has been
replaced since is saved whole, and replaces its successor again.
"""

from __future__ import annotations

import random
import shutil
import sys
import types
from collections import deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

from budwood import limits
from budwood.files import copy_path
from budwood.trial.state.in_place import module_targets


@dataclass(frozen=True)
class _Kind:
    get: Callable[[Any], Any]
    put: Callable[[Any, Any], object]


def _itself(value: Any) -> Any:
    return value


def _put_array(array: Any, saved: Any) -> None:
    if array.shape != saved.shape:
        raise ValueError(f"its shape is {tuple(array.shape)}, but was {tuple(saved.shape)}")
    if hasattr(array, "detach"):
        array.detach().copy_(saved.detach())
    else:
        array[...] = saved


def _put_attributes(value: Any, saved: Any) -> None:
    if hasattr(value, "__setstate__"):
        value.__setstate__(saved.__getstate__())
    else:
        vars(value).clear()
        vars(value).update(vars(saved))


def _refill(add: str) -> Callable[[Any, Any], None]:
    def put(container: Any, saved: Any) -> None:
        container.clear()
        getattr(container, add)(saved)

    return put


STATE_DICT = _Kind(lambda value: value.state_dict(), lambda value, s: value.load_state_dict(s))
ATTRIBUTES = _Kind(_itself, _put_attributes)
ARRAY = _Kind(_itself, _put_array)
_MAPPING = _Kind(dict, _refill("update"))
_LIST = _Kind(list, _refill("extend"))
_SET = _Kind(set, _refill("update"))
_PYTHON_STREAM = _Kind(lambda stream: stream.getstate(), lambda stream, s: stream.setstate(s))
_STREAM = _Kind(lambda stream: stream.get_state(), lambda stream, s: stream.set_state(s))
_GENERATOR = _Kind(
    lambda stream: stream.bit_generator.state,
    lambda stream, saved: setattr(stream.bit_generator, "state", saved),
)
_LEFT_OUT = _Kind(lambda value: None, lambda value, saved: None)
_NEVER = (
    type,
    types.FunctionType,
    types.MethodType,
    types.ModuleType,
    str,
    int,
    float,
    tuple,
    Path,
)


def is_a(value: Any, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def kind_of(value: Any) -> _Kind | None:
    """How `value` is restored in place, if it can be."""
    if isinstance(value, _NEVER):
        return None
    if hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
        return STATE_DICT
    if is_a(value, "numpy", "ndarray"):
        return ARRAY if value.flags.writeable else None
    if is_a(value, "torch", "Tensor"):
        return ARRAY
    if isinstance(value, random.Random):
        return _PYTHON_STREAM
    if is_a(value, "numpy.random", "Generator"):
        return _GENERATOR
    if is_a(value, "numpy.random", "RandomState") or is_a(value, "torch", "Generator"):
        return _STREAM
    for kind, base in ((_MAPPING, MutableMapping), (_LIST, list | deque), (_SET, set)):
        if isinstance(value, base):
            return kind
    return ATTRIBUTES if hasattr(value, "__dict__") else None


def _items(value: Any, kind: _Kind) -> Iterator[tuple[Any, Any]]:
    if kind is _MAPPING or kind is _LIST:
        yield from value.items() if kind is _MAPPING else enumerate(value)
    elif kind is ATTRIBUTES and _is_plain(value):
        yield from vars(value).items()


def _is_plain(value: Any) -> bool:
    """Its attributes are its state."""
    special = ("__getstate__", "__reduce__", "__reduce_ex__")
    as_usual = all(getattr(type(value), name) is getattr(object, name) for name in special)
    return as_usual or type(value) is types.SimpleNamespace


class Tracked:
    """An object as it was handed over, with the restorable objects that it then held."""

    def __init__(self, value: Any, kind: _Kind, above: tuple[Tracked, ...] = ()) -> None:
        if len(above) > limits.NESTING:
            raise TypeError(f"it is nested more than {limits.NESTING} levels deep")
        self.value, self.kind = value, kind
        self.children: dict[Any, Tracked] = {}
        self._ancestors: dict[Any, Any] = {}
        """What it holds that holds it in turn."""
        line = (*above, self)
        in_object = any(tracked.kind is ATTRIBUTES for tracked in line)
        for key, item in _items(value, kind):
            if isinstance(item, Private):
                raise TypeError(f"give {key!r} to bw.steps itself, to make it private")
            if (inner := kind_of(item)) is None:
                continue
            if in_object and any(item is tracked.value for tracked in line):
                self._ancestors[key] = item
            elif not (in_object and inner is ATTRIBUTES) or _is_plain(item) or hasattr(item, "fit"):
                self.children[key] = Tracked(item, inner, line)

    def _still_held(self) -> Iterator[tuple[Any, Tracked]]:
        for key, item in _items(self.value, self.kind) if self.children else ():
            if (child := self.children.get(key)) is not None and child.value is item:
                yield key, child

    def same(self) -> dict[str, Any]:
        """Which of the objects inside are still the same ones."""
        return {repr(key): child.same() for key, child in self._still_held()}

    def capture(self) -> Any:
        """Its state. A plain object is its own, and is pickled with all that it holds."""
        state = self.kind.get(self.value)
        for key, child in self._still_held() if self.kind is not ATTRIBUTES else ():
            state[key] = child.capture()
        return state

    def targets(self, same: dict[str, Any]) -> Any:
        """The live tensors and arrays that `restore` would fill, nested as in `capture`."""
        if self.kind is ARRAY:
            return self.value
        if self.kind is STATE_DICT and is_a(self.value, "torch.nn", "Module"):
            return module_targets(self.value)
        if self.kind is _MAPPING or self.kind is _LIST:
            kept = {key: child for key, child in self.children.items() if repr(key) in same}
            return {key: child.targets(same[repr(key)]) for key, child in kept.items()}
        return None

    def restore(self, saved: Any, same: dict[str, Any], pickled: bool = False) -> None:
        pickled, items = pickled or self.kind is ATTRIBUTES, saved
        if self.kind is ATTRIBUTES and (self.children or self._ancestors):
            items = vars(saved)
        for key, child in self.children.items():
            if repr(key) in same:
                state = child.kind.get(items[key]) if pickled else items[key]
                child.restore(state, same[repr(key)], pickled)
                items[key] = child.value
        for key, ancestor in self._ancestors.items():
            items[key] = ancestor
        if saved is not self.value:
            self.kind.put(self.value, saved)

    def walk(self, name: str) -> Iterator[tuple[str, Tracked]]:
        yield name, self
        for key, child in self.children.items():
            yield from child.walk(f"{name}[{key!r}]")


@dataclass(frozen=True)
class Private:
    value: Any


def unwrap(values: Mapping[str, Any]) -> tuple[dict[str, Any], set[str]]:
    """The values themselves, and the names of those that were marked as private."""
    private = {name for name, value in values.items() if isinstance(value, Private)}
    return {name: v.value if name in private else v for name, v in values.items()}, private


class ObjectNotes(TypedDict, total=False):
    """What restoring the objects needs beside their values. The keys are the format on disk."""

    same: dict[str, Any]
    training: dict[str, list[bool]]
    switched: dict[str, list[tuple[int, bool]]]


class Objects:
    def __init__(self, given: dict[str, Any]) -> None:
        self.given = given
        objects, self.private = unwrap(given)
        self.shared = {name: value for name, value in objects.items() if name not in self.private}
        self._paths = {name: value for name, value in objects.items() if isinstance(value, Path)}
        self._tracked: dict[str, Tracked] = {}
        for name, value in objects.items():
            if name not in self._paths:
                self._tracked[name] = _track(name, value)
        self._trainable = {name: [p.requires_grad for p in own] for name, own in self._parameters()}

    def __bool__(self) -> bool:
        return bool(self._paths or self._tracked)

    def __contains__(self, name: str) -> bool:
        return name in self._paths or name in self._tracked

    def everything(self) -> Iterator[tuple[str, Tracked]]:
        for name, tracked in self._tracked.items():
            yield from tracked.walk(name)

    def leave_out(self, values: list[Any]) -> None:
        """From now on, these are neither captured nor restored."""
        ids = set(map(id, values))
        for _, tracked in self.everything():
            tracked.kind = _LEFT_OUT if id(tracked.value) in ids else tracked.kind

    @property
    def paths(self) -> set[str]:
        return set(self._paths)

    def modules(self) -> list[Any]:
        return [t.value for _, t in self.everything() if is_a(t.value, "torch.nn", "Module")]

    def _modules(self) -> Iterator[tuple[str, list[Any]]]:
        for name, tracked in self.everything():
            if is_a(tracked.value, "torch.nn", "Module"):
                yield name, list(tracked.value.modules())

    def _parameters(self) -> Iterator[tuple[str, list[Any]]]:
        return ((name, list(modules[0].parameters())) for name, modules in self._modules())

    def capture(self) -> tuple[dict[str, Any], ObjectNotes]:
        """The values to store, and JSON notes for `restore`."""
        values: dict[str, Any] = {
            n: path if path.exists() else None for n, path in self._paths.items()
        }
        same = {}
        for name, tracked in self._tracked.items():
            values[name], same[name] = tracked.capture(), tracked.same()
        modes = {name: [m.training for m in modules] for name, modules in self._modules()}
        # Only what the loop has frozen or thawed: a new configuration may build it otherwise.
        switched = {
            name: [
                (index, parameter.requires_grad)
                for index, (parameter, built) in enumerate(
                    zip(own, self._trainable[name], strict=False)
                )
                if parameter.requires_grad != built
            ]
            for name, own in self._parameters()
        }
        return values, {"same": same, "training": modes, "switched": switched}

    def filled_in_place(self) -> set[str]:
        """The names of the objects that keep nothing of the value that they are restored from."""
        plain = (ARRAY, STATE_DICT)
        return {
            name
            for name, tracked in self._tracked.items()
            if tracked.kind in plain and tracked.targets({}) is not None
        }

    def targets(self, notes: ObjectNotes, skip: set[str]) -> dict[str, Any]:
        """What a checkpoint with these notes may be read straight into, ahead of `restore`."""
        same = notes.get("same", {})
        return {
            name: tracked.targets(same.get(name, {}))
            for name, tracked in self._tracked.items()
            if name not in skip
        }

    def restore(
        self, values: dict[str, Any], notes: ObjectNotes, own: Path, skip: set[str]
    ) -> None:
        """Files that the checkpoint lacks are removed only from folders under `own`."""
        if missing := sorted({*self._paths, *self._tracked} - values.keys() - skip):
            raise ValueError(
                f"bw.steps was given {missing[0]!r}, but the checkpoint that the trial starts "
                f"from holds only: {', '.join(values) or 'nothing'}"
            )
        for name, path in self._paths.items():
            if name in skip:
                continue
            if path.is_dir() and path.resolve().is_relative_to(own.resolve()):
                shutil.rmtree(path)
                path.mkdir()
            if values[name] is not None:
                copy_path(values[name], path)
        for name, tracked in self._tracked.items():
            try:
                if name not in skip:
                    tracked.restore(values[name], notes.get("same", {}).get(name, {}))
            except Exception as error:
                raise ValueError(f"{name!r} does not fit the checkpoint: {error}") from error
        for name, modules in self._modules():
            for module, mode in zip(modules, notes.get("training", {}).get(name, ()), strict=False):
                module.training = mode
        for name, parameters in self._parameters():
            switched = dict(notes.get("switched", {}).get(name, ()))
            for index, (own, built) in enumerate(
                zip(parameters, self._trainable[name], strict=False)
            ):
                if own.requires_grad != switched.get(index, built):
                    own.requires_grad_(not own.requires_grad)


def _track(name: str, value: Any) -> Tracked:
    kind = kind_of(value)
    if kind is None:
        raise TypeError(
            f"bw.steps cannot restore {name}={type(value).__name__} in place. Keep such values in "
            f'a dict, as in state = {{"{name}": ...}}, and pass that; give a folder as a Path'
        )
    try:
        tracked = Tracked(value, kind)
        if objects := [inner.value for _, inner in tracked.walk(name) if inner.kind is ATTRIBUTES]:
            import cloudpickle

            cloudpickle.dumps(objects)
    except Exception as error:
        raise TypeError(f"bw.steps cannot save {name}={type(value).__name__}: {error}") from None
    return tracked
