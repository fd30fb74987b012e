"""Rows as CSV, JSON or Parquet."""

from __future__ import annotations

import csv
import io
import json
import math
from contextlib import suppress
from typing import Any

from budwood.errors import needs
from budwood.results.table import Row


def _strict(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_strict, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def to_json(value: Any, indent: int | None = None) -> str:
    """What any parser reads: NaN and infinity become null."""
    try:
        return json.dumps(value, indent=indent, default=str, allow_nan=False)
    except (ValueError, TypeError):
        return json.dumps(_strict(value), indent=indent, default=str)


def _text(value: Any) -> str:
    return to_json(value) if isinstance(value, dict | list | tuple) else str(value)


def _cell(value: Any) -> Any:
    """A spreadsheet would run text that begins like a formula, unless an apostrophe comes first."""
    if isinstance(value, str) and value.lstrip()[:1] in ("=", "+", "-", "@"):
        return f"'{value}"
    return None if value is None else _text(value)


def _csv(rows: list[Row], columns: list[str]) -> bytes:
    text = io.StringIO()
    lines = [columns, *(map(row.get, columns) for row in rows)]
    csv.writer(text).writerows(map(_cell, line) for line in lines)
    return text.getvalue().encode(errors="backslashreplace")


def _parquet(rows: list[Row], columns: list[str]) -> bytes:
    with needs("parquet", "writing Parquet"):
        import pyarrow
        from pyarrow import parquet

    def array(values: list[Any]) -> Any:
        kinds = set(map(type, values)) - {type(None)}
        if len(kinds) < 2 or kinds == {int, float}:
            with suppress(pyarrow.ArrowException, OverflowError):
                return pyarrow.array(values)
        return pyarrow.array([None if value is None else _text(value) for value in values])

    file = io.BytesIO()
    arrays = {name: array([row.get(name) for row in rows]) for name in columns}
    parquet.write_table(pyarrow.table(arrays), file)
    return file.getvalue()


FORMATS = {"csv": _csv, "json": lambda rows, _: f"{to_json(rows)}\n".encode(), "parquet": _parquet}
