"""Writing rows as CSV, JSON or Parquet."""

from __future__ import annotations

import csv
import io
import json
import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from budwood.errors import needs
from budwood.results.table import NOTE_PREFIX, Row

_JSON_KEY_TYPES = (str, int, float, type(None))
_FORMULA_STARTS = ("=", "+", "-", "@")


def to_json(
    value: Any,
    indent: int | None = None,
    replace_non_finite: Callable[[float], Any] = lambda number: None,
) -> str:
    """Return JSON that any parser reads. NaN and infinity are replaced, and objects become text."""

    def as_strict_json(value: Any) -> Any:
        if isinstance(value, float):
            return value if math.isfinite(value) else replace_non_finite(value)
        if isinstance(value, (list, tuple)):
            return [as_strict_json(item) for item in value]
        if isinstance(value, dict):
            return {_as_json_key(key): as_strict_json(item) for key, item in value.items()}
        return value

    return json.dumps(as_strict_json(value), indent=indent, default=str)


def _as_json_key(key: Any) -> Any:
    return key if isinstance(key, _JSON_KEY_TYPES) else str(key)


def _as_text(value: Any) -> str | None:
    """Return a value as the text of one cell. A missing value stays None."""
    if value is None:
        return None
    if isinstance(value, dict | list | tuple):
        return to_json(value)
    return str(value)


def _as_csv_cell(value: Any) -> str | None:
    # A spreadsheet would run text that begins like a formula, unless an apostrophe comes first.
    if isinstance(value, str) and value.lstrip().startswith(_FORMULA_STARTS):
        return f"'{value}"
    return _as_text(value)


def _csv_file(rows: list[Row], columns: list[str]) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(_as_csv_cell(column) for column in columns)
    for row in rows:
        writer.writerow(_as_csv_cell(row.get(column)) for column in columns)
    return text.getvalue().encode(errors="backslashreplace")


def _json_file(rows: list[Row], columns: list[str]) -> bytes:
    return f"{to_json(rows)}\n".encode()


def _parquet_file(rows: list[Row], columns: list[str]) -> bytes:
    with needs("parquet", "writing Parquet"):
        import pyarrow
        from pyarrow import parquet

    arrays = {}
    for column in columns:
        values = [row.get(column) for row in rows]
        if column.startswith(NOTE_PREFIX) and not _fit_arrow_lists(values):
            values = [_as_text(value) for value in values]
        arrays[column] = _arrow_array(values)
    file = io.BytesIO()
    parquet.write_table(pyarrow.table(arrays), file)
    return file.getvalue()


def _fit_arrow_lists(values: list[Any]) -> bool:
    """Return False for dicts and mixed lists. Arrow would add keys, or convert the items."""
    if any(isinstance(value, dict) for value in values):
        return False
    items = [item for value in values if isinstance(value, list) for item in value]
    types = {type(item) for item in items if item is not None}
    is_uniform = len(types) <= 1 or types == {int, float}
    return not items or (is_uniform and _fit_arrow_lists(items))


def _arrow_array(values: list[Any]) -> Any:
    """Make a typed column, or a column of text if no one Arrow type holds all the values."""
    import pyarrow

    types = {type(value) for value in values if value is not None}
    if len(types) <= 1 or types == {int, float}:
        with suppress(pyarrow.ArrowException, OverflowError):
            return pyarrow.array(values)
    return pyarrow.array([_as_text(value) for value in values])


FORMATS: dict[str, Callable[[list[Row], list[str]], bytes]] = {
    "csv": _csv_file,
    "json": _json_file,
    "parquet": _parquet_file,
}
"""Each format's function takes the rows and the names of the columns, and returns the file."""
