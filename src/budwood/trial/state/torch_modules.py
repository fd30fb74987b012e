"""What saving and restoring a torch module takes, beyond its state dict."""

from __future__ import annotations

from itertools import chain
from typing import Any

_STATE_DICT_METHODS = (
    "state_dict",
    "load_state_dict",
    "_save_to_state_dict",
    "_load_from_state_dict",
    "set_extra_state",
)

RequiresGradChanges = list[tuple[int, bool]]
"""Pairs of a parameter's index in its module and the parameter's `requires_grad`."""


class ModuleFlags:
    """The flags of a module that its state dict leaves out: `training` and `requires_grad`."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self._requires_grad_as_built = [each.requires_grad for each in module.parameters()]

    def training_modes(self) -> list[bool]:
        return [layer.training for layer in self._module.modules()]

    def set_training_modes(self, modes: list[bool]) -> None:
        for layer, is_training in zip(self._module.modules(), modes, strict=False):
            layer.training = is_training

    def requires_grad_changes(self) -> RequiresGradChanges:
        """Returns the parameters that the loop has frozen or unfrozen.

        The other parameters are left out, since a new configuration may build them differently.
        """
        changes = []
        pairs = zip(self._module.parameters(), self._requires_grad_as_built, strict=False)
        for index, (parameter, as_built) in enumerate(pairs):
            if parameter.requires_grad != as_built:
                changes.append((index, parameter.requires_grad))
        return changes

    def set_requires_grad_changes(self, changes: RequiresGradChanges) -> None:
        """Apply these changes, and put every other parameter back as it was built."""
        changed = dict(changes)
        pairs = zip(self._module.parameters(), self._requires_grad_as_built, strict=False)
        for index, (parameter, as_built) in enumerate(pairs):
            requires_grad = changed.get(index, as_built)
            if parameter.requires_grad != requires_grad:
                parameter.requires_grad_(requires_grad)


def tensors_to_fill(module: Any) -> dict[str, Any] | None:
    """Returns the tensors that a checkpoint may be read straight into, by state dict key.

    `load_state_dict` is still called afterwards, and finds these tensors in place already.
    Returns None if the user's code has a say in what the module saves or loads.
    """
    if not all(_has_standard_state_dict(layer) for layer in module.modules()):
        return None
    parameters = module.named_parameters(remove_duplicate=False)
    buffers = module.named_buffers(remove_duplicate=False)
    return dict(chain(parameters, buffers))


def _has_standard_state_dict(layer: Any) -> bool:
    if layer._state_dict_hooks or layer._load_state_dict_pre_hooks:
        return False
    return all(_is_from_torch(getattr(layer, name)) for name in _STATE_DICT_METHODS)


def _is_from_torch(method: Any) -> bool:
    defined_in = getattr(method, "__module__", None) or ""
    return defined_in.startswith("torch.nn.modules.")
