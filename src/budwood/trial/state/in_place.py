"""Which tensors of a torch module a checkpoint may be read straight into."""

from __future__ import annotations

from itertools import chain
from typing import Any

_LOADING_METHODS = (
    "state_dict",
    "load_state_dict",
    "_save_to_state_dict",
    "_load_from_state_dict",
    "set_extra_state",
)


def _loads_as_usual(module: Any) -> bool:
    """Whether no code of the user's has a say in what the module saves or takes back."""
    if module._state_dict_hooks or module._load_state_dict_pre_hooks:
        return False
    homes = (getattr(getattr(module, name), "__module__", None) or "" for name in _LOADING_METHODS)
    return all(home.startswith("torch.nn.modules.") for home in homes)


def module_targets(module: Any) -> dict[str, Any] | None:
    """A module's parameters and buffers, under the keys of its state dict.

    `load_state_dict` is still called afterwards, and then finds these tensors in place already.
    """
    if not all(map(_loads_as_usual, module.modules())):
        return None
    parameters = module.named_parameters(remove_duplicate=False)
    return dict(chain(parameters, module.named_buffers(remove_duplicate=False)))
