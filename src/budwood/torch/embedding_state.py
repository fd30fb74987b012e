"""The form that an `Embedding`'s table has in a state dict."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from budwood.checkpoints.streamed import StreamedTensor, forbid_copy
from budwood.tables.section import arrays_of
from budwood.tables.table import RowStore
from budwood.torch.packing import to_array
from budwood.trial.state.layers import note_table, table_prefixes

_KEYS_OF_EVERY_LAYER = ("ids", "weight", "state", "seed", "std", "rule")
_KEYS_OF_LIMITS = ("last_update", "waiting_ids", "waiting_count", "waiting_last_update")
KEYS = _KEYS_OF_EVERY_LAYER + _KEYS_OF_LIMITS
"""Any layer takes all of these, so that the state of a layer with other limits loads."""
_KEYS_FOR_PREDICTING = ("ids", "weight", "seed", "std")


def entries_of(table: RowStore) -> dict[str, Any]:
    spec = table.spec
    entries = {}
    for key, values in table.dump().items():
        if isinstance(values, StreamedTensor):  # These rows are on parameter servers.
            entries[key] = values
            continue
        entries[key] = torch.from_numpy(values)
        if spec.limits.max_memory is not None:
            forbid_copy(entries[key])
    entries["seed"] = torch.tensor(spec.seed)
    entries["rule"] = torch.tensor(spec.rule.code)
    entries["std"] = torch.tensor(spec.std, dtype=torch.float64, device="cpu")
    note_table(entries, table)
    return entries


def load_entries(table: RowStore, entries: Mapping[str, Any]) -> str | None:
    """Replace the table by a state dict's entries. Returns a message if they do not fit."""
    spec = table.spec
    if entries.get("rule") != spec.rule.code:
        # The state of another update rule is of no use, so this layer's rule starts afresh.
        entries = {key: value for key, value in entries.items() if key != "state"}
    saved = {}
    for name, section in spec.sections().items():
        tensors = arrays_of(name, section, entries)
        for field, tensor in tensors.items():
            shape = (len(tensors.get("ids", ())), *section.fields[field].shape)
            if tensor.shape != shape:
                return f"{name}{field}: its shape is {tuple(tensor.shape)}, and not {shape}"
            saved[name + field] = to_array(tensor)
    initialiser = {key: entries[key].item() for key in ("seed", "std") if key in entries}
    table.load(replace(spec, **initialiser), **saved)
    return None


def entries_for_warm_start(donor: Any, prefix: str) -> dict[str, Any] | None:
    """Return the rows and their ages, if the donor's state dict has a table under this prefix."""
    if not isinstance(donor, Mapping) or any(
        prefix + key not in donor for key in _KEYS_FOR_PREDICTING
    ):
        return None
    keys = (*_KEYS_FOR_PREDICTING, "last_update")
    return {key: donor[prefix + key] for key in keys if prefix + key in donor}


def for_plain_torch(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """Return the state dict with each `Embedding`'s rows sorted by id, and nothing for training.

    Code without Budwood can then find a row with `torch.searchsorted`.
    """
    plain = dict(state_dict)
    for prefix in table_prefixes(state_dict):
        sorted_ids, order = state_dict[f"{prefix}ids"].sort()
        plain[f"{prefix}ids"] = sorted_ids
        plain[f"{prefix}weight"] = state_dict[f"{prefix}weight"][order]
        for name in set(KEYS) - set(_KEYS_FOR_PREDICTING):
            plain.pop(prefix + name, None)
    return plain
