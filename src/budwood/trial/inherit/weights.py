"""A warm start: taking the donor's tensors whose names and shapes match this trial's tensors."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from budwood import limits
from budwood.trial.inherit import estimators
from budwood.trial.inherit.optimizer_settings import is_lr_scheduler, is_optimizer
from budwood.trial.state import kinds, walk
from budwood.trial.state.walk import Node


def take(roots: dict[str, Any], donor: Mapping[str, Any]) -> list[str]:
    """Change `roots` in place. Returns the dotted names of the weights that were taken."""
    transfer = _WeightTransfer()
    for name, value in roots.items():
        if name in donor:
            transfer.merge(Node((name,), value), donor[name], in_place=True)
    return transfer.taken_names


class _WeightTransfer:
    """Goes through this trial's objects and the donor's side by side, and notes what it takes."""

    def __init__(self) -> None:
        self.taken_names: list[str] = []

    def merge(self, node: Node, donors: Any, in_place: bool, depth: int = 0) -> Any:
        """Take the weights in `donors`. Returns the node's value, or the value that replaces it.

        `in_place` is False inside a state dict, whose owner copies the tensors when it loads them.
        """
        value = node.value
        if _is_optimizer_state(value) or depth > limits.NESTING:
            return value
        kind = kinds.kind_of(value)
        if _are_matching_weights(value, donors):
            self.taken_names.append(node.name)
            if not in_place or kind is not kinds.ARRAY:
                return donors
            kind.set_state(value, donors)
        elif estimators.is_estimator(value):
            if estimators.take_weights(value, donors):
                self.taken_names.append(node.name)
        elif kind is kinds.STATE_DICT:
            self._merge_state_dict(node, donors, depth)
        else:
            return self._merge_parts(node, donors, in_place, depth)
        return value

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
        for prefix, layer in module.value.named_modules():
            if hasattr(layer, "_take_rows") and layer._take_rows(donors_state, prefix):
                self.taken_names.append(f"{module.name}.{prefix}".rstrip("."))


def _is_optimizer_state(value: Any) -> bool:
    is_optimizers_state_dict = isinstance(value, Mapping) and "param_groups" in value
    return is_optimizers_state_dict or is_optimizer(value) or is_lr_scheduler(value)


def _are_matching_weights(value: Any, donors: Any) -> bool:
    """Integers and untrained scalars are counters, settings or RNG states rather than weights."""
    has_dimensions = bool(getattr(value, "shape", ()))
    if not has_dimensions and not getattr(value, "requires_grad", False):
        return False
    if not _holds_floats(value) or not _holds_floats(donors):
        return False
    return tuple(value.shape) == tuple(donors.shape)


def _holds_floats(value: Any) -> bool:
    return "float" in str(getattr(value, "dtype", ""))
