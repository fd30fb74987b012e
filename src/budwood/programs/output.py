"""Finding named values in a line that a program has printed."""

from __future__ import annotations

import ast
import math
import re
from collections.abc import Sequence
from typing import Any

from budwood.errors import RemoteError

_ESCAPE_CODE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")
_QUOTED_CHARACTERS = 200
"""How much of a line an error shows."""

_JSON_WORDS = {
    "true": True,
    "false": False,
    "null": None,
    "NaN": math.nan,
    "Infinity": math.inf,
    "-Infinity": -math.inf,
}
_NOT_FINITE = re.compile(r"[-+]?(nan|inf|infinity)", re.IGNORECASE)
_ESCAPED_SLASH = re.compile(r"(?P<backslash>\\\\)|\\(?P<slash>/)")
r"""Matches \/, which is JSON's only escape that Python lacks. In \\/ the slash is not escaped."""


def compile_patterns(texts: Sequence[str]) -> list[re.Pattern[str]]:
    """Returns the regular expressions of `--pattern`, once their groups have been checked."""
    try:
        patterns = [re.compile(text) for text in texts]
    except re.error as error:
        raise ValueError(f"{error.pattern!r} is no regular expression: {error}") from None
    without_names = [pattern for pattern in patterns if not pattern.groupindex]
    if len(without_names) > 1 or any(pattern.groups != 1 for pattern in without_names):
        raise ValueError(
            r"a pattern needs one group around the objective's value, as in 'loss: (\S+)'. "
            r"Any other metric needs a named group, as in 'size: (?P<size>\S+)'"
        )
    return patterns


def visible_text(line: str) -> str:
    """Returns a line without its colours. Of a progress bar, only the last state is returned."""
    states = _ESCAPE_CODE.sub("", line).strip().split("\r")
    return states[-1].strip()


def to_number(value: Any) -> Any:
    """Returns the number in text such as "0.5," or "93%". Any other value is returned as it is."""
    if not isinstance(value, str):
        return value
    try:
        return float(value.strip(" ,;%").removesuffix("."))
    except ValueError:
        return value


def match_patterns(
    line: str, patterns: Sequence[re.Pattern[str]], default_name: str
) -> dict[str, Any]:
    """Returns what the patterns find in a line. A group with no name gives `default_name`."""
    texts: dict[str, str] = {}
    for pattern in patterns:
        for match in pattern.finditer(line):
            groups = match.groupdict() or {default_name: match[1]}
            for name, text in groups.items():
                if text is None:  # The group is in an alternative that did not match.
                    continue
                if name in texts and texts[name] != text:
                    problem = f"the pattern finds {name} twice in {line[:_QUOTED_CHARACTERS]!r}"
                    raise RemoteError(rf"{problem}; a \b at its start may help", None)
                texts[name] = text
    return {name: to_number(text) for name, text in texts.items()}


def parse_object(line: str) -> dict[str, Any]:
    """Returns the values in a line that is a JSON object or a Python dict, or else no values.

    Python's grammar covers both forms, so Python's parser reads both. Nothing is executed.

    >>> parse_object('{"loss": 0.5, "ok": true}'), parse_object("{'loss': 0.5, 'ok': True}")
    ({'loss': 0.5, 'ok': True}, {'loss': 0.5, 'ok': True})
    >>> parse_object("{not an object")
    {}
    """
    if not line.startswith("{"):
        return {}
    source = _ESCAPED_SLASH.sub(r"\g<backslash>\g<slash>", line)
    try:
        value = _to_value(ast.parse(source, mode="eval").body)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return {}
    return value if isinstance(value, dict) else {}


def _to_value(node: Any) -> Any:
    """Like `ast.literal_eval`, but also for the words and the strings of JSON."""
    match node:
        case ast.Constant(value=str(text)):
            # JSON writes a character such as an emoji as two surrogates, which this joins.
            return text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
        case ast.Constant(value=value):
            return value
        case ast.Dict(keys=keys, values=values):
            return dict(zip(map(_to_value, keys), map(_to_value, values), strict=True))
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return [_to_value(item) for item in items]
        case ast.Name() | ast.UnaryOp(operand=ast.Name()):
            return _word_value(ast.unparse(node))
    return ast.literal_eval(node)


def _word_value(word: str) -> Any:
    if word in _JSON_WORDS:
        return _JSON_WORDS[word]
    # C and Python print nan and inf. Such a word stays text unless the goal names its metric.
    if _NOT_FINITE.fullmatch(word):
        return word
    raise ValueError(f"{word} is no value")
