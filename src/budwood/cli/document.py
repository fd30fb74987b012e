"""YAML and TOML as people type them, with the line of each entry."""

from __future__ import annotations

import json
import math
import re
import tomllib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import yaml

from budwood import limits
from budwood.cli.options import Mistake
from budwood.errors import did_you_mean

_WHOLE = re.compile(r"[-+]?(0|[1-9]\d*(_\d+)*)", re.ASCII)
_FRACTION = re.compile(r"[-+]?((\d+\.\d*|\.\d+)(e[-+]?\d+)?|\d+e[-+]?\d+)", re.ASCII | re.I)
_WORDS: dict[str, Any] = {"true": True, "false": False, "null": None, "~": None, "": None}
_WORDS |= {".inf": math.inf, "-.inf": -math.inf}


def scalar(text: str) -> Any:
    """By YAML 1.2, under which 1e-3 is a number and `no` is text. So is 007.

    >>> list(map(scalar, ["1e-3", "no", "TRUE", "007", "-2"]))
    [0.001, 'no', True, '007', -2]
    """
    if _WHOLE.fullmatch(text):
        return int(text)
    return float(text) if _FRACTION.fullmatch(text) else _WORDS.get(text.lower(), text)


def folded(word: str) -> str:
    return word.strip().lower().replace("-", "_")


@dataclass(frozen=True)
class Entry:
    value: Any
    """A scalar; or a list or dict of entries."""
    place: str
    written: str | None = None
    """A scalar as it stands in the file."""

    def refuse(self, problem: str) -> NoReturn:
        raise Mistake(f"{self.place}: {problem}")

    @contextmanager
    def blamed(self) -> Iterator[None]:
        try:
            yield
        except Mistake:
            raise
        except (ValueError, TypeError, OverflowError) as error:
            self.refuse(str(error))

    @property
    def plain(self) -> Any:
        if isinstance(self.value, dict):
            return {key: entry.plain for key, entry in self.value.items()}
        return [e.plain for e in self.value] if isinstance(self.value, list) else self.value

    @property
    def text(self) -> str:
        if self.written is None:
            self.refuse(f"one value belongs here, not {self.plain!r}")
        return self.written

    @property
    def number(self) -> Any:
        value = scalar(self.value.strip()) if isinstance(self.value, str) else self.value
        if type(value) not in (int, float):
            self.refuse(f"a number belongs here, not {self.plain!r}")
        return value

    @property
    def listed(self) -> list[Entry]:
        """A single value counts as a list of one."""
        return self.value if isinstance(self.value, list) else [self]

    @property
    def named(self) -> dict[str, Entry]:
        if not isinstance(self.value, dict):
            self.refuse(f"keys with values belong here, not {self.plain!r}")
        return self.value

    def word(self, what: str, known: Collection[str], given: str | None = None) -> str:
        given = self.text if given is None else given
        if (word := folded(given)) not in known:
            hint = did_you_mean(word, known) or f" There are: {', '.join(known)}."
            self.refuse(f"there is no {what} {given!r}.{hint}")
        return word

    def fields(self, known: Collection[str]) -> dict[str, Entry]:
        found: dict[str, Entry] = {}
        for key, entry in self.named.items():
            if found.setdefault(entry.word("key", known, key), entry) is not entry:
                entry.refuse(f"{key} is given twice")
        return found


class _Nodes:
    def __init__(self, name: str, has_lines: bool) -> None:
        self._name, self._has_lines, self._count = name, has_lines, 0

    def place(self, mark: Any) -> str:
        return f"{self._name}, line {mark.line + 1}" if self._has_lines and mark else self._name

    def entry(self, node: yaml.Node, mark: Any, depth: int = 0) -> Entry:
        self._count += 1
        place = self.place(mark)
        if depth > limits.NESTING or self._count > limits.CONFIG_VALUES:
            raise Mistake(f"{place}: this is nested too deeply, or has too many values")
        if not node.tag.startswith("tag:yaml.org,2002:") or "python" in node.tag:
            raise Mistake(f"{place}: the tag {node.tag} is not supported")
        if isinstance(node, yaml.ScalarNode):
            source, start = node.start_mark.buffer or "", node.start_mark.pointer
            is_text = node.style or source.startswith("!!str", start)
            return Entry(node.value if is_text else scalar(node.value), place, node.value)
        if isinstance(node, yaml.SequenceNode):
            return Entry([self.entry(n, n.start_mark, depth + 1) for n in node.value], place)
        own: dict[str, Entry] = {}
        merged: dict[str, Entry] = {}
        for key, value in node.value:
            name = self.entry(key, key.start_mark, depth + 1).text
            entry = self.entry(value, key.start_mark, depth + 1)
            if key.tag.endswith(":merge"):
                merged = {k: v for e in entry.listed[::-1] for k, v in e.named.items()} | merged
            elif own.setdefault(name, entry) is not entry:
                entry.refuse(f"{name} is given twice")
        return Entry(merged | own, place)


def from_yaml(text: str, name: str, has_lines: bool = True) -> Entry:
    nodes = _Nodes(name, has_lines)
    try:
        documents = [n for n in yaml.compose_all(text, yaml.SafeLoader) if n.value != ""]
    except yaml.MarkedYAMLError as error:
        problem = ", ".join(filter(None, [error.context, error.problem]))
        raise Mistake(f"{nodes.place(error.problem_mark)}: {problem}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise Mistake(f"{name} is not YAML: {error}") from None
    if len(documents) != 1:
        raise Mistake(f"{name} {'holds several documents' if documents else 'is empty'}")
    return nodes.entry(documents[0], documents[0].start_mark)


def _from_toml(value: Any, name: str, lines: list[str], line: int = 0) -> Entry:
    """The parser gives no lines, so each key is looked for from its table on."""
    place = f"{name}, line {line + 1}"
    if isinstance(value, list):
        return Entry([_from_toml(item, name, lines, line) for item in value], place)
    if not isinstance(value, dict):
        return Entry(value if isinstance(value, int | float) else str(value), place, str(value))

    def line_of(key: str) -> int:
        pattern = re.compile(rf"""^[^#]*?(?<![\w-]){re.escape(key)}["']?\s*[=.\]]""")
        return next((n for n in range(line, len(lines)) if pattern.match(lines[n])), line)

    return Entry({k: _from_toml(v, name, lines, line_of(k)) for k, v in value.items()}, place)


def read(name: str) -> Entry:
    try:
        data = Path(name).expanduser().read_bytes()
        text = data.decode(json.detect_encoding(data))
        if name.lower().endswith(".toml"):
            return _from_toml(tomllib.loads(text), name, text.split("\n"))
    except OSError as error:
        raise Mistake(f"cannot read {name}: {error.strerror}") from None
    except UnicodeError as error:
        raise Mistake(f"{name} is not in UTF-8; save it so ({error})") from None
    except tomllib.TOMLDecodeError as error:
        raise Mistake(f"{name}: {error}") from None
    return from_yaml(text, name)
