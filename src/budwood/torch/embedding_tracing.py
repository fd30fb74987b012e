"""An `Embedding`'s lookup in torch's own operations, for `torch.export` and `torch.jit.trace`.

The traced program holds the table as two constants: the sorted ids, and their rows.
"""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

import numpy as np
import torch

from budwood.errors import UnsupportedByParameterServer
from budwood.tables.ids import exact_float_limit
from budwood.tables.index import HASH_LAST_SHIFT, HASH_ROUNDS
from budwood.tables.section import ROWS, Section
from budwood.tables.table import RowStore, Table, TableSpec
from budwood.torch.embedding_inputs import OFFSETS_RULE

_FLOATS_IN_A_TRACE = (
    "torch.jit.trace cannot check that floats are whole and exact, so an Embedding needs integer "
    "ids in it: convert them with .long(), or use torch.export"
)
_COMPILING_PASSES_FOR_EXPORTING = bool(torch.__version__ < "2.13")
"""In torch 2.10, for one, `is_exporting` is true under `torch.compile` as well."""
_STRICT_EXPORT = "an Embedding cannot be exported with strict=True: give strict=False"


class _Constants(NamedTuple):
    """The tensors that a traced program has of a table, for as long as the program has them."""

    updates: int
    ids: weakref.ref[Any]
    rows: weakref.ref[Any]


_constants: weakref.WeakKeyDictionary[Section, _Constants] = weakref.WeakKeyDictionary()
"""Thanks to these, a model that calls one layer several times holds its rows only once."""


def is_being_traced() -> bool:
    """`torch.compile` does not count: its code must go on reading the live table."""
    if _COMPILING_PASSES_FOR_EXPORTING and torch.compiler.is_dynamo_compiling():
        return False
    is_exporting = hasattr(torch.compiler, "is_exporting") and torch.compiler.is_exporting()
    return bool(is_exporting or torch.jit.is_tracing())


def traced_lookup(table: RowStore, ids: Any) -> Any:
    """Return the row of each of the flat `ids`, or its initial values if it has no row."""
    if torch.compiler.is_dynamo_compiling():
        raise RuntimeError(_STRICT_EXPORT)
    if not isinstance(table, Table):
        raise UnsupportedByParameterServer(
            "a worker cannot export an Embedding", "call export with the trial's checkpoint"
        )
    ids = _as_int64(ids.cpu())
    stored_ids, stored_rows = _constants_of(table)
    places = torch.searchsorted(stored_ids, ids).clamp(max=stored_ids.numel() - 1)
    is_stored = stored_ids.index_select(0, places) == ids
    rows = stored_rows.index_select(0, places)
    return torch.where(is_stored.unsqueeze(1), rows, _initial_rows(table.spec, ids))


def require_ascending(offsets: Any) -> None:
    """Have the program check its offsets. Comparing slices would restrict the batch's size."""
    torch._assert_async((offsets == offsets.cummax(0).values).all(), OFFSETS_RULE)


def as_constant(array: np.ndarray) -> Any:
    """With `torch.from_numpy`, an exported program would copy the array in each of its calls."""
    return torch.from_dlpack(array)


def _as_int64(ids: Any) -> Any:
    if ids.is_floating_point():
        if torch.jit.is_tracing():
            raise TypeError(_FLOATS_IN_A_TRACE)
        limit = float(exact_float_limit(torch.finfo(ids.dtype).eps))
        are_exact = ((ids == ids.trunc()) & (ids.abs() < limit)).all()
        torch._assert_async(are_exact, "ids that come as floats must be whole, and exact in them")
    return ids.long().contiguous()


def _constants_of(table: Table) -> tuple[Any, Any]:
    """Return the sorted ids and their rows. A table that is loaded gets a new section."""
    section = table.sections[ROWS]
    known = _constants.get(section)
    if known is not None and known.updates == table.updates:
        tensors = known.ids(), known.rows()
        if all(tensor is not None for tensor in tensors):
            return tensors
    sorted_ids = np.sort(section.read("ids", slice(None)))
    if sorted_ids.size == 0:  # Nothing can be read from an empty tensor, so it gets one id.
        sorted_ids = np.zeros(1, np.int64)
    ids = as_constant(sorted_ids)
    rows = as_constant(table.rows_of(sorted_ids))
    _constants[section] = _Constants(table.updates, weakref.ref(ids), weakref.ref(rows))
    return ids, rows


def _initial_rows(spec: TableSpec, ids: Any) -> Any:
    """This gives the same bits as `TableSpec.initial_rows`."""
    row_hashes = _hash64(ids ^ spec.seed_hash)
    column_hashes = _hash64(torch.arange(1, (spec.dim + 1) // 2 + 1, device="cpu"))
    hashes = _hash64(row_hashes.unsqueeze(1) + column_hashes)
    halves = torch.stack([(hashes << 32) >> 32, hashes >> 32], dim=2)
    bits = halves.flatten(1)[:, : spec.dim]
    return (bits.float() * float(spec.initial_scale)).to(getattr(torch, spec.dtype))


def _hash64(values: Any) -> Any:
    """torch computes with signed integers, whose products wrap around to the same bits."""
    for shift, factor in HASH_ROUNDS:
        values = _xor_shifted(values, shift) * (factor - 2**64)
    return _xor_shifted(values, HASH_LAST_SHIFT)


def _xor_shifted(values: Any, shift: int) -> Any:
    """The mask clears the copies of the sign bit that shifting a signed integer brings in."""
    return values ^ ((values >> shift) & (2 ** (64 - shift) - 1))
