"""A warm start: taking the donor's tensors whose names and shapes match this trial's tensors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from budwood import limits
from budwood.trial.inherit import estimators
from budwood.trial.inherit.optimizer_settings import is_optimizer_state
from budwood.trial.state import kinds, layers, walk
from budwood.trial.state.walk import Node


def take(roots: dict[str, Any], donor: Mapping[str, Any]) -> list[str]:
    """Change `roots` in place. Returns the dotted names of the weights that were taken."""
    return _WeightTransfer().run(roots, donor)


def take_whole_models(roots: dict[str, Any], donor: Mapping[str, Any]) -> list[str]:
    """Like `take`, but with all of a module's state dict, and with the tensors that have grown."""
    return _ModelTransfer().run(roots, donor)


def has_grown(shape: Sequence[int], old_shape: Sequence[int]) -> bool:
    """Returns whether a tensor is longer than it was in some dimension, and shorter in none."""
    if len(shape) != len(old_shape) or tuple(shape) == tuple(old_shape):
        return False
    return all(new >= old for new, old in zip(shape, old_shape, strict=True))


def with_leading_block(tensor: Any, block: Any) -> Any:
    """Returns a copy of the tensor, with `block` in its first rows and columns."""
    copy = tensor.detach().clone()
    copy[tuple(slice(length) for length in block.shape)] = block.detach()
    return copy


class _WeightTransfer:
    """Goes through this trial's objects and the donor's side by side, and notes what it takes."""

    def __init__(self) -> None:
        self.taken_names: list[str] = []

    def run(self, roots: dict[str, Any], donor: Mapping[str, Any]) -> list[str]:
        for name, value in roots.items():
            if name in donor:
                self.merge(Node((name,), value), donor[name], in_place=True)
        return self.taken_names

    def merge(self, node: Node, donors: Any, in_place: bool, depth: int = 0) -> Any:
        """Take the weights in `donors`. Returns the node's value, or the value that replaces it.

        `in_place` is False inside a state dict, whose owner copies the tensors when it loads them.
        """
        value = node.value
        if is_optimizer_state(value) or depth > limits.NESTING:
            return value
        kind = kinds.kind_of(value)
        if (weights := self._weights_for(value, donors)) is not None:
            self.taken_names.append(node.name)
            if not in_place or kind is not kinds.ARRAY:
                return weights
            kind.set_state(value, weights)
        elif estimators.is_estimator(value):
            if estimators.take_weights(value, donors):
                self.taken_names.append(node.name)
        elif kind is kinds.STATE_DICT:
            self._merge_state_dict(node, donors, depth)
        else:
            return self._merge_parts(node, donors, in_place, depth)
        return value

    def _weights_for(self, value: Any, donors: Any) -> Any:
        """Returns what the value is to become, or None if it stays as it is."""
        return donors if _are_matching_weights(value, donors) else None

    def _merge_parts(self, node: Node, donors: Any, in_place: bool, depth: int) -> Any:
        value = node.value
        donors_parts = dict(walk.parts(donors))
        for key, part in walk.parts(value):
            if key not in donors_parts:
                continue
            child = Node((*node.path, key), part)
            merged = self.merge(child, donors_parts[key], in_place, depth + 1)
            if merged is not part:
                value = walk.with_part(value, key, merged)
        return value

    def _merge_state_dict(self, node: Node, donors: Any, depth: int) -> None:
        owner = node.value
        is_module = kinds.is_torch_module(owner)
        # Inside a pickled object, the donor has a copy of the owner rather than a state dict.
        donors_state = donors.state_dict() if kinds.kind_of(donors) is kinds.STATE_DICT else donors
        # With `keep_vars`, `requires_grad` tells a scalar parameter from a counter.
        state = owner.state_dict(keep_vars=True) if is_module else owner.state_dict()

        taken_before = len(self.taken_names)
        state = self.merge(Node(node.path, state), donors_state, in_place=False, depth=depth + 1)
        if len(self.taken_names) > taken_before:
            owner.load_state_dict(state)
        if is_module:
            self._take_embedding_rows(node, donors_state)

    def _take_embedding_rows(self, module: Node, donors_state: Any) -> None:
        """A `budwood.torch.Embedding` is unbounded, and so fits whatever its number of rows."""
        filled_layers = set()
        for prefix, layer in module.value.named_modules(remove_duplicate=False):
            if not hasattr(layer, "_take_rows"):
                continue
            if layer in filled_layers or layer._take_rows(donors_state, prefix):
                filled_layers.add(layer)
        for prefix, layer in module.value.named_modules(remove_duplicate=False):
            if layer in filled_layers:
                self.taken_names.append(f"{module.name}.{prefix}".rstrip("."))


class _ModelTransfer(_WeightTransfer):
    """Also takes a module's counters, and all that its tables keep for their rows."""

    def _weights_for(self, value: Any, donors: Any) -> Any:
        if getattr(value, "requires_grad", False):
            return _fitted(value, donors)
        return super()._weights_for(value, donors)

    def _merge_parts(self, node: Node, donors: Any, in_place: bool, depth: int) -> Any:
        state_dict = node.value
        if not (layers.is_modules_state_dict(state_dict) and isinstance(donors, Mapping)):
            return super()._merge_parts(node, donors, in_place, depth)
        donors_entries = layers.without_tables(donors)
        for key, value in layers.without_tables(state_dict).items():
            saved = donors_entries.get(key)
            taken = saved if key.endswith("_extra_state") else _fitted(value, saved)
            if taken is not None:
                state_dict[key] = taken
                self.taken_names.append(f"{node.name}.{key}")
        self._merge_tables(node, donors)
        return state_dict

    def _merge_tables(self, node: Node, donors: Mapping[str, Any]) -> None:
        """A shared layer is loaded once for each of its names, so all must have the same rows."""
        state_dict = node.value
        donors_dims = {
            prefix: layers.table_summary(donors, prefix).dim
            for prefix in layers.table_prefixes(donors)
        }
        for prefixes in layers.prefixes_by_table(state_dict):
            dim = layers.table_summary(state_dict, prefixes[0]).dim
            source = next((each for each in prefixes if donors_dims.get(each) == dim), None)
            if source is None:
                continue
            for prefix in prefixes:
                for key in layers.entries_under(state_dict, prefix):
                    del state_dict[key]
                for key, value in layers.entries_under(donors, source).items():
                    state_dict[prefix + key.removeprefix(source)] = value
                self.taken_names.append(f"{node.name}.{prefix}".rstrip("."))

    def _take_embedding_rows(self, module: Node, donors_state: Any) -> None:
        """The rows have come with the state dict."""


def _fitted(tensor: Any, donors: Any) -> Any:
    """Returns the donor's tensor in the shape of this trial's, or None if it does not fit in."""
    if not all(kinds.is_instance(each, "torch", "Tensor") for each in (tensor, donors)):
        return None
    if kinds.is_lazy(donors):
        return None
    if kinds.is_lazy(tensor) or tensor.shape == donors.shape:
        return donors
    return with_leading_block(tensor, donors) if has_grown(tensor.shape, donors.shape) else None


def _are_matching_weights(value: Any, donors: Any) -> bool:
    """Integers and untrained scalars are counters, settings or RNG states rather than weights."""
    if kinds.is_lazy(value) or kinds.is_lazy(donors):
        return not kinds.is_lazy(donors) and _holds_floats(donors)
    has_dimensions = bool(getattr(value, "shape", ()))
    if not has_dimensions and not getattr(value, "requires_grad", False):
        return False
    if not _holds_floats(value) or not _holds_floats(donors):
        return False
    return tuple(value.shape) == tuple(donors.shape)


def _holds_floats(value: Any) -> bool:
    return "float" in str(getattr(value, "dtype", ""))
