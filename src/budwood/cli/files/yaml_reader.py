"""Reading YAML, and so JSON too, into entries."""

from __future__ import annotations

from collections.abc import Callable

import yaml

from budwood import limits
from budwood.cli.files.entry import Entry, SourceLocation
from budwood.cli.files.scalars import MERGE_TAG, TAG_PREFIX, TEXT_TAG, SchemaLoader, parse_scalar
from budwood.cli.input_error import InputError

_QUOTES = ("'", '"')


def parse_yaml_file(text: str, name: str) -> Entry:
    """Parse the text of the file `name`. Each entry knows its line."""
    return _YamlReader(SourceLocation(name), lambda mark: SourceLocation(name, mark.line + 1)).read(
        text
    )


def parse_yaml_value(text: str, place: SourceLocation) -> Entry:
    """Parse YAML that is part of one value, such as a flag's. All entries are at `place`."""
    return _YamlReader(place, lambda mark: place).read(text)


class _YamlReader:
    """Turns the nodes that PyYAML has composed into entries."""

    def __init__(
        self, source: SourceLocation, locate: Callable[[yaml.Mark], SourceLocation]
    ) -> None:
        self._source = source
        self._locate = locate
        self._entry_count = 0

    def read(self, text: str) -> Entry:
        try:
            nodes = list(yaml.compose_all(text, SchemaLoader))
        except yaml.MarkedYAMLError as error:
            mark = error.problem_mark
            place = self._source if mark is None else self._locate(mark)
            problem = ", ".join(part for part in (error.context, error.problem) if part)
            raise InputError(f"{place}: {problem}") from None
        except (yaml.YAMLError, RecursionError) as error:
            raise InputError(f"{self._source} is not YAML: {error}") from None

        documents = [node for node in nodes if node.value != ""]  # A stray "---" begins nothing.
        if not documents:
            raise InputError(f"{self._source} is empty")
        if len(documents) > 1:
            raise InputError(f"{self._source} holds several documents")
        return self._to_entry(documents[0], self._locate(documents[0].start_mark), depth=0)

    def _to_entry(self, node: yaml.Node, place: SourceLocation, depth: int) -> Entry:
        # Through aliases, a short file can hold itself or expand to billions of values.
        self._entry_count += 1
        if depth > limits.NESTING or self._entry_count > limits.CONFIG_VALUES:
            raise InputError(f"{place}: this is nested too deeply, or has too many values")
        if not node.tag.startswith(TAG_PREFIX) or "python" in node.tag:
            raise InputError(f"{place}: the tag {node.tag} is not supported")

        if isinstance(node, yaml.ScalarNode):
            value = node.value if node.tag == TEXT_TAG else parse_scalar(node.value)
            return Entry(value, place, written=node.value, is_quoted=node.style in _QUOTES)
        if isinstance(node, yaml.SequenceNode):
            items = [
                self._to_entry(item, self._locate(item.start_mark), depth + 1)
                for item in node.value
            ]
            return Entry(items, place)
        return Entry(self._mapping(node, depth), place)

    def _mapping(self, node: yaml.Node, depth: int) -> dict[str, Entry]:
        own: dict[str, Entry] = {}
        merged: dict[str, Entry] = {}
        for key_node, value_node in node.value:
            place = self._locate(key_node.start_mark)  # A value is shown at the line of its key.
            key = self._to_entry(key_node, place, depth + 1).as_text()
            entry = self._to_entry(value_node, place, depth + 1)
            if key_node.tag == MERGE_TAG:
                for mapping in entry.as_list():
                    merged = mapping.as_dict() | merged  # The first merged mapping wins.
            elif key in own:
                entry.refuse(f"{key} is given twice")
            else:
                own[key] = entry
        return merged | own
