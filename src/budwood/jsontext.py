"""JSON at msgspec's speed, with the standard library's NaN and Infinity."""

from __future__ import annotations

import json
from typing import Any

import msgspec

_ENCODERS = {False: msgspec.json.Encoder(), True: msgspec.json.Encoder(order="sorted")}
_decode = msgspec.json.Decoder().decode


def dumps(data: Any, *, sort: bool = False) -> str:
    try:
        text = _ENCODERS[sort].encode(data).decode()
        if "null" not in text:  # Which is also what msgspec makes of NaN.
            return text
    except UnicodeError:
        pass
    return json.dumps(data, separators=(",", ":"), sort_keys=sort)


def loads(text: str) -> Any:
    try:
        return _decode(text)
    except msgspec.DecodeError:
        return json.loads(text)
