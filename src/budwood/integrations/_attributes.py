"""The attributes that training changes, and that a framework's own checkpoint leaves out.

Examples are a module's list of this epoch's losses, a callback's counter and a sampler's generator.
"""

from __future__ import annotations

import copy
import random
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from enum import Enum
from itertools import islice
from typing import Any

import numpy
import torch

from budwood.data.checksums import checksum_of_sample
from budwood.identity.places import is_users_class
from budwood.trial.state.kinds import is_instance, is_lazy

_SCALARS = (type(None), int, float, str, bytes, Enum, numpy.generic, torch.device, torch.dtype)
GENERATORS = (torch.Generator, random.Random, numpy.random.Generator, numpy.random.RandomState)
_SEQUENCES = (list, tuple, set, deque)
TORCHS_OWN = frozenset(vars(torch.nn.Module())) - {"training"}
_DEPTH_OF_HELPERS = 2
_NO_HELPERS = (type, Enum, torch.nn.Module, torch.utils.data.Dataset)
_ITEMS_COMPARED = (1000, 20, 5)
"""For each depth: how many of a container's first items are looked at, beside its length."""
_ELEMENTS_COMPARED = 16


class _NotPlainData(Exception):
    """The value holds something other than numbers, text, arrays and containers of these."""


class _Identity:
    """Equal to another only if both stand for the very same object."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


class ChangedAttributes:
    """Saves and restores the attributes of some objects that differ from what they are now.

    What training leaves alone is not saved, so a copy of a trial keeps its own hyperparameters.
    """

    def __init__(self, owners: Mapping[str, Any], skipped: Collection[str] = ()) -> None:
        self._owners = dict(owners)
        self._skipped = TORCHS_OWN.union(skipped)
        for _ in range(_DEPTH_OF_HELPERS):
            self._add_helpers()
        self._baseline = {key: (value, _fingerprint(value)) for key, value in self._attributes()}

    def capture(self) -> dict[str, Any]:
        """Returns copies of the changed values, and the names of those that cannot be saved."""
        changes = []
        unsaved = []
        for key, value in self._attributes():
            original, fingerprint = self._baseline.get(key, (None, None))
            if isinstance(value, GENERATORS):
                changes.append((*key, copy.deepcopy(value), True))
            elif _fingerprint(value) != fingerprint and not self.is_cache(value):
                try:
                    changes.append((*key, _copy_of_plain_data(value), value is original))
                except (_NotPlainData, RecursionError):
                    unsaved.append(".".join(key))
        return {"changes": changes, "unsaved": unsaved}

    def is_cache(self, value: Any) -> bool:
        """Whether training gives the same numbers if the changes to this value are lost."""
        return False

    def restore(self, saved: Mapping[str, Any]) -> None:
        for owner, name, value, was_changed_in_place in saved["changes"]:
            if owner not in self._owners:
                continue
            attributes = vars(self._owners[owner])
            if name in attributes.get("_parameters", ()):
                continue  # Pruning had put a plain tensor in the place of this parameter.
            if not (was_changed_in_place and fill(attributes.get(name), value)):
                attributes[name] = value

    def owners(self) -> list[Any]:
        """The objects whose attributes are looked at, together with their helpers."""
        return list(self._owners.values())

    def modules(self) -> dict[str, Any]:
        """The torch modules that the objects hold as plain attributes, by their names."""
        found = self._attributes()
        return {".".join(key): value for key, value in found if isinstance(value, torch.nn.Module)}

    def _add_helpers(self) -> None:
        """Look into the attributes that are objects of the user's own classes, such as meters."""
        known = {id(owner) for owner in self._owners.values()}
        for key, value in list(self._attributes()):
            if id(value) in known or isinstance(value, _NO_HELPERS):
                continue
            if is_instance(value, "transformers.trainer", "Trainer"):
                continue  # Callbacks often hold the Trainer, which restores itself.
            if is_users_class(type(value)) and hasattr(value, "__dict__"):
                known.add(id(value))
                self._owners[".".join(key)] = value

    def _attributes(self) -> Iterator[tuple[tuple[str, str], Any]]:
        for owner_name, owner in self._owners.items():
            for name, value in vars(owner).items():
                if name not in self._skipped:
                    yield (owner_name, name), value


class ModelState:
    """What a model and its callbacks hold beside their `state_dict`."""

    def __init__(self, model: Any, callbacks: Iterable[Any], skipped: Collection[str] = ()) -> None:
        owners = dict(model.named_modules(prefix="model"))
        counts: Counter[str] = Counter()
        for callback in callbacks:
            name = type(callback).__name__
            owners[f"{name}[{counts[name]}]"] = callback
            counts[name] += 1
        self._attributes = ChangedAttributes(owners, skipped)
        self._model = model
        self._frozen_at_first = self._frozen()
        models_own = set(model.parameters())
        self._other_models = {
            name: (module, _fingerprint_of_weights(module))
            for name, module in self._attributes.modules().items()
            if models_own.isdisjoint(module.parameters())
        }
        """The models that are no part of the trained model, such as a callback's moving average."""

    def owners(self) -> list[Any]:
        """The model's layers, the callbacks, their helpers, and the layers of any further model."""
        others = [layer for module, _ in self._other_models.values() for layer in module.modules()]
        return self._attributes.owners() + others

    def checksums_of_arrays(self) -> dict[str, int]:
        """Returns a checksum for each changed attribute that holds tensors or arrays."""
        return {
            f"{owner}.{name}": checksum_of_sample(value)
            for owner, name, value, _ in self._attributes.capture()["changes"]
            if _holds_an_array(value)
        }

    def capture(self, *, with_gradients: bool) -> dict[str, Any]:
        gradients = {}
        if with_gradients:
            gradients = {name: each.grad for name, each in self._model.named_parameters()}
        frozen = self._frozen()
        trained = {name: name not in frozen for name in frozen ^ self._frozen_at_first}
        other_models = {
            name: module.state_dict()
            for name, (module, fingerprint) in self._other_models.items()
            if _fingerprint_of_weights(module) != fingerprint
        }
        return {
            **self._attributes.capture(),
            "gradients": gradients,
            "trained": trained,
            "other_models": other_models,
        }

    def restore(self, saved: Mapping[str, Any]) -> None:
        self._attributes.restore(saved)
        for name, (module, _) in self._other_models.items():
            if name in saved.get("other_models", ()):
                module.load_state_dict(saved["other_models"][name])
        for name, parameter in self._model.named_parameters():
            if name in saved["trained"]:
                parameter.requires_grad_(saved["trained"][name])
            if (gradient := saved["gradients"].get(name)) is not None:
                parameter.grad = gradient.to(parameter.device)

    def _frozen(self) -> set[str]:
        return {name for name, each in self._model.named_parameters() if not each.requires_grad}


def _holds_an_array(value: Any) -> bool:
    if isinstance(value, (dict, *_SEQUENCES)):
        return any(map(_holds_an_array, value.values() if isinstance(value, dict) else value))
    return bool(getattr(value, "ndim", 0) > 0)


def _fingerprint(value: Any, depth: int = 0) -> Any:
    """Returns something that compares unequal once the value has changed."""
    if isinstance(value, _SCALARS):
        return type(value), value
    if type(value) is torch.Tensor:
        return fingerprint_of_tensor(value)
    if isinstance(value, numpy.ndarray):
        return _Identity(value), value.flat[: _ITEMS_COMPARED[0]].tobytes()
    if isinstance(value, (dict, *_SEQUENCES)) and depth < len(_ITEMS_COMPARED):
        items = value.values() if isinstance(value, dict) else value
        first_items = islice(items, _ITEMS_COMPARED[depth])
        return len(value), [_fingerprint(item, depth + 1) for item in first_items]
    return _Identity(value)


def fingerprint_of_tensor(tensor: Any) -> Any:
    """A change through `.data` leaves the version as it is, so some elements are compared too."""
    version = None if tensor.is_inference() else tensor._version
    is_readable = tensor.layout == torch.strided and not (tensor.is_meta or is_lazy(tensor))
    elements = tensor.detach().flatten()[:_ELEMENTS_COMPARED].tolist() if is_readable else None
    return _Identity(tensor), version, repr(elements)  # As text, NaN equals NaN.


def _fingerprint_of_weights(module: Any) -> list[Any]:
    return [fingerprint_of_tensor(each) for each in (*module.parameters(), *module.buffers())]


def _copy_of_plain_data(value: Any) -> Any:
    if isinstance(value, _SCALARS):
        return value
    if type(value) is torch.Tensor:
        return value.detach().clone()
    if isinstance(value, numpy.ndarray):
        return value.copy()
    if isinstance(value, dict):
        mapping = copy.copy(value)
        for key, item in value.items():
            mapping[key] = _copy_of_plain_data(item)
        return mapping
    if type(value) in _SEQUENCES:
        items = [_copy_of_plain_data(item) for item in value]
        return deque(items, value.maxlen) if type(value) is deque else type(value)(items)
    raise _NotPlainData


def fill(target: Any, value: Any) -> bool:
    """Make `target` equal to `value` in place. Returns False if that is not possible."""
    if type(target) is not type(value):
        return False
    if isinstance(value, torch.Tensor | numpy.ndarray) and target.shape == value.shape:
        with torch.no_grad():
            target[...] = value
    elif isinstance(value, list | deque):
        target.clear()
        target.extend(value)
    elif isinstance(value, dict | set):
        target.clear()
        target.update(value)
    elif isinstance(value, torch.Generator | numpy.random.RandomState):
        target.set_state(value.get_state())
    elif isinstance(value, numpy.random.Generator):
        target.bit_generator.state = value.bit_generator.state
    elif isinstance(value, random.Random):
        target.setstate(value.getstate())
    else:
        return False
    return True
