"""The JSON text in which the record holds metrics and configurations.

The text may hold NaN, Infinity and -Infinity, as the standard library writes them.

How a value is spelled is part of the format of a run folder. A run that is continued compares new
text with recorded text, for the options of `bw.suggest` and for the entries of a schedule. So 1e-5
must stay `0.00001`, and no other encoder can take the place of those in `dumps`.
"""

from __future__ import annotations

import json
from typing import Any

import msgspec

_ENCODER = msgspec.json.Encoder()
_SORTING_ENCODER = msgspec.json.Encoder(order="sorted")


def dumps(data: Any, *, sort: bool = False) -> str:
    """Returns `data` as compact JSON. With `sort`, the keys of each object are in order.

    Every report passes through here, and msgspec takes an eighth of the standard library's time.
    But msgspec writes NaN and infinity as null, and refuses text with a stray surrogate. The
    standard library writes the data that may hold such values.
    """
    encoder = _SORTING_ENCODER if sort else _ENCODER
    try:
        text = encoder.encode(data).decode()
        if "null" not in text:
            return text
    except UnicodeError:
        pass
    return json.dumps(data, separators=(",", ":"), sort_keys=sort)


def loads(text: str) -> Any:
    """Returns the data that `dumps` made this text from."""
    return json.loads(text)


def loads_each(texts: list[str]) -> list[Any]:
    """Returns the data of each text, several times as quickly as a loop over `loads` would."""
    array = f"[{','.join(texts)}]"
    try:
        return msgspec.json.decode(array, type=list)
    except msgspec.DecodeError:  # A text holds NaN, infinity or a stray surrogate.
        return list(json.loads(array))
