"""Reading a torch module's state dict without the module: its tables, and its other tensors."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

_TABLE_KEYS = ("ids", "weight", "seed", "rule")
"""The entries by which the table of a `budwood.torch.Embedding` is recognised."""
_table_by_seed: dict[int, int] = {}
"""For the `id` of each "seed" entry that a layer has put into a state dict, that of its table."""


class TableSummary(NamedTuple):
    """Stands for the entries of one `Embedding` in a state dict."""

    row_count: int
    dim: int
    update_rule: int
    """The number that stands for the rows' optimizer."""


def is_modules_state_dict(value: Any) -> bool:
    """Torch gives the result of `Module.state_dict` an attribute that other dicts lack."""
    return isinstance(value, Mapping) and hasattr(value, "_metadata")


def table_prefixes(state_dict: Mapping[Any, Any]) -> list[str]:
    """Returns what the keys of each `Embedding` begin with, such as "users."."""
    keys_of_ids = [key for key in map(str, state_dict) if key.rpartition(".")[2] == "ids"]
    prefixes = [key.removesuffix("ids") for key in keys_of_ids]
    return [each for each in prefixes if all(each + key in state_dict for key in _TABLE_KEYS)]


def note_table(entries: Mapping[str, Any], table: object) -> None:
    """Remember which table a state dict's entries are of, for as long as the entries exist."""
    seed = entries["seed"]
    _table_by_seed[id(seed)] = id(table)
    weakref.finalize(seed, _table_by_seed.pop, id(seed), None)


def prefixes_by_table(state_dict: Mapping[Any, Any]) -> list[list[str]]:
    """Returns the prefixes of each table. A layer that a model has under two names has two.

    A state dict that was read from a file does not tell which of its tables were one.
    """
    groups: dict[object, list[str]] = {}
    for prefix in table_prefixes(state_dict):
        table = _table_by_seed.get(id(state_dict[f"{prefix}seed"]), prefix)
        groups.setdefault(table, []).append(prefix)
    return list(groups.values())


def entries_under(state_dict: Mapping[Any, Any], prefix: str) -> dict[str, Any]:
    return {key: value for key, value in state_dict.items() if str(key).startswith(prefix)}


def without_tables(state_dict: Mapping[Any, Any]) -> dict[Any, Any]:
    prefixes = tuple(table_prefixes(state_dict))
    return {key: value for key, value in state_dict.items() if not str(key).startswith(prefixes)}


def table_summary(state_dict: Mapping[Any, Any], prefix: str) -> TableSummary:
    rows = state_dict[f"{prefix}weight"]
    # The rows on parameter servers are a `StreamedTensor`, which has its shape as `size`.
    row_count, dim = getattr(rows, "shape", rows.size)
    return TableSummary(row_count, dim, int(state_dict[f"{prefix}rule"]))
