"""Writing values in the grammar of Hydra's overrides. Hydra itself is not needed for that."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

_BEFORE_A_QUOTE = re.compile(r"(?P<backslashes>\\*)(?P<quote>'|\Z)")
_SPECIAL_IN_A_KEY = re.compile(r"[\\()\[\]{}:=, \t]")
_WORD = re.compile(r"[A-Za-z_][\w./-]*", re.ASCII)
_KEYWORDS = ("null", "true", "false", "inf", "nan")

_MARK = "\0"
"""Stands for a part of a text that is known to be one value. No argument can hold this mark."""
_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""", re.DOTALL)
_ESCAPE_OR_INTERPOLATION = re.compile(r"\\[()\[\]{}:=, ]|\$\{[^}]+\}")
_CHARACTER = r"[A-Za-z0-9_/+.$%*@?|-]"
_ITEM = rf" *+(?:{_MARK} *|(?:{_CHARACTER}|[: ])++)"
_PAIR = rf" *+{_CHARACTER}(?:{_CHARACTER}| )*+:{_ITEM}"
_LIST_DICT_OR_CAST = re.compile(
    rf"\[(?:{_ITEM}(?:,{_ITEM})*| *)\]|\{{(?:{_PAIR}(?:,{_PAIR})*| *)\}}"
    rf"|\b(?:str|int|float|bool)\({_ITEM}\)"
)


def to_override_value(value: Any) -> str:
    """Returns the text after the "=" of an override, from which Hydra reads exactly this value.

    An interpolation such as ${name} in a text is still resolved by the app's configuration.

    >>> print(to_override_value({"clip": None, "tags": ["adam", "a,b", "1"]}))
    {clip:null,tags:[adam,'a,b','1']}
    """
    if value is None:
        return "null"
    if isinstance(value, str):
        is_plain_word = _WORD.fullmatch(value) and value.lower() not in _KEYWORDS
        return value if is_plain_word else _quote(value)
    if isinstance(value, Mapping):
        pairs = (f"{_escape(str(key))}:{to_override_value(item)}" for key, item in value.items())
        return "{" + ",".join(pairs) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(to_override_value(item) for item in value) + "]"
    return str(value)


def is_override_value(text: str) -> bool:
    """Returns True if a text is written as one value of Hydra's already, and needs no quotes.

    >>> [is_override_value(text) for text in ["[1, 2]", "null", "'a,b'", "a,b", "[a] or [b]"]]
    [True, True, True, False, False]
    """
    if text != text.strip():
        return False
    rest = _QUOTED.sub(_MARK, _ESCAPE_OR_INTERPOLATION.sub("x", text))
    replaced = 1
    while replaced:  # Each round replaces the innermost brackets.
        rest, replaced = _LIST_DICT_OR_CAST.subn(_MARK, rest)
    return re.fullmatch(_ITEM, rest) is not None


def _quote(text: str) -> str:
    """In quotes, Hydra takes backslashes as they are, unless a quote follows them."""

    def escape(match: re.Match[str]) -> str:
        return 2 * match["backslashes"] + ("\\'" if match["quote"] else "")

    return f"'{_BEFORE_A_QUOTE.sub(escape, text)}'"


def _escape(key: str) -> str:
    """The key of a dict cannot be quoted, so each special character gets a backslash."""
    return _SPECIAL_IN_A_KEY.sub(r"\\\g<0>", key)
