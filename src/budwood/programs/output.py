"""Finding named values in a line that a program has printed."""

from __future__ import annotations

import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from budwood.programs import reprs

_ESCAPE_CODE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")
_END_OF_TQDM_BAR = re.compile(r"\[[\d:]+(<[\d:?]+)?, +[\d.?]+[^\s,\]]*/[^\]]*\]")
"""Matches the times, the rate and the postfix in "[00:01<00:09, 9.1it/s, loss=0.5]"."""
_DICT_BEGINNING = re.compile(r"""\{\s*['"]|\bOrderedDict\(\[""")
_EXPONENT = re.compile(r"(?<=[\d.])[eE][-+]?\d+")


class FoundTwice(Exception):
    """The patterns find two values of one metric in a line."""

    def __init__(self, name: str) -> None:
        self.name = name


def compile_patterns(texts: Sequence[str]) -> list[re.Pattern[str]]:
    """Returns the regular expressions of `--pattern`, once their groups have been checked."""
    try:
        patterns = [re.compile(text) for text in texts]
    except re.error as error:
        raise ValueError(f"{error.pattern!r} is not a valid regular expression: {error}") from None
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


def without_closing_brackets(value: Any) -> Any:
    """Returns the number in text such as "0.5]" or "0.5})", and any other value as it is."""
    if isinstance(value, str) and isinstance(number := to_number(value.rstrip(")]},")), float):
        return number
    return value


def split_progress_bar(line: str) -> tuple[str, str]:
    """Returns tqdm's bar and the rest. A bar leaves its line open, so a log message may follow."""
    match = _END_OF_TQDM_BAR.search(line)
    end = match.end() if match else 0
    return line[:end], line[end:].strip()


def match_patterns(
    line: str, patterns: Sequence[re.Pattern[str]], default_name: str
) -> dict[str, Any]:
    """Returns what the patterns find in a line. A group with no name gives `default_name`.

    A pattern may be written for "loss: 0.25" or for "loss: tensor(0.25)", and finds the number in
    the second line either way.
    """
    unwrapped = _replace_wrapped_numbers(line)
    texts = _match(unwrapped, patterns, default_name)
    if unwrapped != line:
        texts = _match(line, patterns, default_name, skipped=list(texts)) | texts
    return {name: to_number(text) for name, text in texts.items()}


def would_match(
    line: str, patterns: Sequence[re.Pattern[str]], name: str, default_name: str
) -> bool:
    """Returns True if the patterns would find a metric, were a nan or a tensor a plain number."""
    plain = reprs.NOT_FINITE.sub("0.0", _replace_wrapped_numbers(line, replacement="0.0"))
    try:
        return plain != line and name in _match(plain, patterns, default_name)
    except FoundTwice:
        return True


def _match(
    line: str, patterns: Sequence[re.Pattern[str]], default_name: str, skipped: Sequence[str] = ()
) -> dict[str, str]:
    texts: dict[str, str] = {}
    for pattern in patterns:
        group_of_name = pattern.groupindex or {default_name: 1}
        for match in pattern.finditer(line):
            for name, group in group_of_name.items():
                text = match[group]
                # A group has no text if it is in an alternative that did not match.
                if text is None or name in skipped:
                    continue
                # A pattern that ends in digits and points must not read 1e-05 as 1.
                exponent = _EXPONENT.match(line, match.end())
                if exponent and match.end(group) == match.end():
                    text += exponent[0]
                if texts.setdefault(name, text) != text:
                    raise FoundTwice(name)
    return texts


def _replace_wrapped_numbers(line: str, replacement: str | None = None) -> str:
    """Returns the line with 0.25, or the replacement, in the place of each tensor(0.25)."""
    if "(" not in line:
        return line
    for part in reversed(list(reprs.find(reprs.WRAPPED_NUMBER, line))):
        text = replacement
        if text is None:
            number = reprs.parse(line[part])
            if number is reprs.UNREADABLE:
                continue
            text = format(Decimal(repr(+number)), "f")  # No exponent, and 1 for True.
        line = line[: part.start] + text + line[part.stop :]
    return line


def parse_object(line: str) -> dict[str, Any]:
    """Returns the values in a line that is a JSON object or a Python dict, or else no values.

    >>> parse_object('{"loss": 0.5, "ok": true}'), parse_object("{'loss': 0.5, 'ok': True}")
    ({'loss': 0.5, 'ok': True}, {'loss': 0.5, 'ok': True})
    >>> parse_object("{not an object")
    {}
    """
    return _parse_dict(line) if line.startswith("{") else {}


def find_object(line: str) -> tuple[str, dict[str, Any]]:
    """Returns the text in front of a line's only dict, and the values in that dict.

    >>> find_object("INFO:root:{'loss': 0.5} (3 s)")
    ('INFO:root:', {'loss': 0.5})
    """
    parts = list(reprs.find(_DICT_BEGINNING, line))
    if len(parts) != 1:
        return "", {}
    return line[: parts[0].start], _parse_dict(line[parts[0]])


def _parse_dict(text: str) -> dict[str, Any]:
    value = reprs.parse(text)
    return value if isinstance(value, dict) else {}


def names_a_key(line: str, name: str) -> bool:
    """Returns True if a line has the name where the key of a dict would stand."""
    if name not in line:
        return False
    key = re.escape(name)
    is_quoted_key = re.search(rf"""['"]{key}\\?['"]\s*:""", line) is not None
    is_bare_key = re.search(rf"[{{,]\s*{key}\s*[:=]", line) is not None
    is_key_of_a_pair = f"('{name}', " in line and "OrderedDict([" in line
    return is_quoted_key or is_key_of_a_pair or (is_bare_key and "{" in line)


def has_nested_key(values: dict[str, Any], name: str) -> bool:
    """Returns True if a dict among the values has the key, which then names another metric."""
    groups = [value for value in values.values() if isinstance(value, dict)]
    return any(name in group or has_nested_key(group, name) for group in groups)
