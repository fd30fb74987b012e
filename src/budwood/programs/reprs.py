"""Reading values as Python or JSON writes them. Python's parser reads both, and nothing is run."""

from __future__ import annotations

import ast
import math
import re
from collections.abc import Iterator
from typing import Any

UNREADABLE = object()
"""Stands for a value that is no number, text, list, tuple or dict."""

_JSON_WORDS = {
    "true": True,
    "false": False,
    "null": None,
    "NaN": math.nan,
    "Infinity": math.inf,
    "-Infinity": -math.inf,
}
NOT_FINITE = re.compile(r"[-+]?\b(nan|inf|infinity)\b", re.IGNORECASE)
_ESCAPED_SLASH = re.compile(r"(?P<backslash>\\\\)|\\(?P<slash>/)")
r"""Matches \/, which is JSON's only escape that Python lacks. In \\/ the slash is not escaped."""

_NUMBER_TYPE = r"(?:\w+\.)?(?:(?:u?int|float)\d+|longdouble|Decimal|\w*(?:[tT]ensor|[aA]rray))"
WRAPPED_NUMBER = re.compile(rf"\b{_NUMBER_TYPE}\(")
"""Matches the beginning of a number as a library shows it, such as "np.float64(" or "tensor(".
"""

_STRING = r"""(?:"(?:[^"\\]|\\.)*+"?|'(?:[^'\\]|\\.)*+'?)"""
"""A string that is never closed takes the rest of the line, so that no line is scanned twice."""
_STRING_OR_BRACKET = re.compile(rf"{_STRING}|(?P<opening>[(\[{{])|(?P<closing>[)\]}}])")
_STRING_OR_OBJECT = re.compile(rf"(?P<string>{_STRING})|<(?:[^<>]|<[^<>]*>)*+>")
"""An object such as <AddBackward0> is outside Python's grammar."""
_TENSORFLOW_VALUE = re.compile(r", numpy=(?P<value>.*)>")


def parse(text: str) -> Any:
    """Returns the value that the whole text shows, or `UNREADABLE`.

    >>> parse("{'a': tensor([0.5], grad_fn=<AddBackward0>), 'b': np.int64(2), 'c': null}")
    {'a': 0.5, 'b': 2, 'c': None}
    """
    source = _ESCAPED_SLASH.sub(r"\g<backslash>\g<slash>", text)
    if "<" in source:
        source = _STRING_OR_OBJECT.sub(_without_object, source)
    try:
        return _to_value(ast.parse(source, mode="eval").body)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return UNREADABLE


def find(beginning: re.Pattern[str], line: str) -> Iterator[slice]:
    """Yield each part of a line that starts with a match, and ends where its bracket closes."""
    position = 0
    while match := beginning.search(line, position):
        depth = 0
        for token in _STRING_OR_BRACKET.finditer(line, match.start()):
            if token["opening"]:
                depth += 1
            elif token["closing"]:
                depth -= 1
                if depth == 0:
                    break
        else:
            return  # The line is cut off.
        position = token.end()
        yield slice(match.start(), position)


def _without_object(match: re.Match[str]) -> str:
    if match["string"]:
        return match[0]
    if match[0].startswith("<tf.") and (shown := _TENSORFLOW_VALUE.search(match[0])):
        return f"tensor({shown['value']})"
    return "..."


def _to_value(node: Any) -> Any:
    """Like `ast.literal_eval`, but also for JSON and for the numbers of libraries."""
    match node:
        case ast.Constant(value=str(text)):
            # JSON writes a character such as an emoji as two surrogates, which this joins.
            return text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
        case ast.Constant(value=value) if value is not ...:
            return value
        case ast.UnaryOp(operand=ast.Constant()):
            return ast.literal_eval(node)
        case ast.Dict(keys=keys, values=values):
            # One odd object, such as a path or a device, must not hide the numbers beside it.
            pairs = zip(map(_to_value, keys), map(_to_value, values), strict=True)
            return {key: value for key, value in pairs if UNREADABLE not in (key, value)}
        case ast.List(elts=items):
            return [_to_value(item) for item in items]
        case ast.Tuple(elts=items):  # A tuple may be a key, which a list cannot.
            return tuple(_to_value(item) for item in items)
        case ast.Name() | ast.UnaryOp(operand=ast.Name()) | ast.Attribute():
            return _word_value(ast.unparse(node))
        case ast.Call(func=name, args=[content]) if re.fullmatch(_NUMBER_TYPE, ast.unparse(name)):
            return _only_number(_to_value(content))
        case ast.Call(func=ast.Name(id="OrderedDict" | "defaultdict"), args=[*_, content]):
            return dict(_to_value(content))  # Up to Python 3.11, an OrderedDict shows its pairs.
    return UNREADABLE


def _word_value(word: str) -> Any:
    if word in _JSON_WORDS:
        return _JSON_WORDS[word]
    if word in ("np.True_", "np.False_"):
        return word == "np.True_"
    # C and Python print nan and inf. Such a word stays text unless the goal names its metric.
    if NOT_FINITE.fullmatch(word):
        return word
    return UNREADABLE


def _only_number(content: Any) -> Any:
    """Returns the number in a tensor or the like, if that holds exactly one."""
    while isinstance(content, list) and len(content) == 1:
        content = content[0]
    if isinstance(content, str):  # As in tensor(nan) and Decimal('0.25').
        try:
            return float(content)
        except ValueError:
            return UNREADABLE
    return content if isinstance(content, int | float) else UNREADABLE
