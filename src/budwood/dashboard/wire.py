"""The JSON in which answers reach the page. `static/data.js` reads it."""

from __future__ import annotations

import json
from typing import Any

from budwood.results.export import to_json

_NUMBER_TAG = "$number"
_LARGEST_EXACT_INTEGER = 2**53
"""JavaScript silently rounds a larger integer, such as a seed."""


def encode(answer: Any) -> str:
    """Return an answer as JSON, in which NaN and infinity are told apart from a missing value."""
    return to_json(answer, replace_non_finite=_tagged)


def _tagged(number: float) -> dict[str, str]:
    return {_NUMBER_TAG: json.dumps(number)}


def as_cell(value: Any) -> Any:
    """Return a user's value unchanged if JavaScript can hold it, and otherwise as text."""
    if isinstance(value, int) and abs(value) > _LARGEST_EXACT_INTEGER:
        return str(value)
    if isinstance(value, int | float | str | None):
        return value
    return str(value)
