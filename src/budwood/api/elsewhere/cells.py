"""Comparing the values of a space with those of a table, which has often turned them into text."""

from __future__ import annotations

import ast
import json
import math
from contextlib import suppress
from typing import Any

from budwood.space.distributions import is_finite_number
from budwood.space.values import is_plain_number, label_of
from budwood.trial.metrics import is_missing

_FLOAT32_ROUNDING = 1e-6
_WORDS = {"true": True, "false": False, "none": None, "null": None, "": None}


def plain(cell: Any) -> Any:
    """Returns the cell without numpy's types, and None for any mark of a missing value."""
    if is_plain_number(cell):
        cell = cell.item()
    if is_missing(cell) or (isinstance(cell, float) and math.isnan(cell)):
        return None
    return cell


def parsed(cell: Any) -> Any:
    """Returns the number, list or other literal that a text stands for, or else the cell itself."""
    if not isinstance(cell, str):
        return cell
    text = cell.strip()
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError):
            return plain(parse(text))
    return cell


def stands_for(cell: Any, value: Any) -> bool:
    """Returns True if the cell is `value`, or is how a table would hold `value`."""
    if cell is value:
        return True
    value = plain(value)
    if isinstance(value, str):
        # An export puts an apostrophe before a text that a spreadsheet would take for a formula.
        if isinstance(cell, str):
            return cell.strip() in (value.strip(), f"'{value}")
        return not isinstance(parsed(value), str) and stands_for(cell, parsed(value))

    literal = parsed(cell)
    if value is None or isinstance(value, bool):
        return literal is value
    if isinstance(value, int):
        return is_finite_number(literal) and literal == value
    if isinstance(value, float):
        is_number = isinstance(literal, int | float) and not isinstance(literal, bool)
        return is_number and math.isclose(literal, value, rel_tol=_FLOAT32_ROUNDING)
    if isinstance(value, list | tuple):
        has_same_length = isinstance(literal, list | tuple) and len(literal) == len(value)
        return has_same_length and all(map(stands_for, literal, value))
    if isinstance(value, dict):
        has_same_keys = isinstance(literal, dict) and literal.keys() == value.keys()
        return has_same_keys and all(stands_for(literal[key], value[key]) for key in value)
    text = " ".join(cell.split()) if isinstance(cell, str) else label_of(cell)
    return text in (label_of(value), " ".join(str(value).split()))
