"""Reading a YAML, JSON or TOML file into entries."""

from __future__ import annotations

from pathlib import Path

import charset_normalizer

from budwood.cli.files.entry import Entry
from budwood.cli.files.toml_reader import parse_toml_file
from budwood.cli.files.yaml_reader import parse_yaml_file
from budwood.cli.input_error import InputError

# A code page such as Latin-1 is refused, because a wrong guess would silently change the text.
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be"]


def read_document(name: str) -> Entry:
    """Returns all that the file holds. A name that ends in .toml is TOML, and any other YAML."""
    try:
        decoded = charset_normalizer.from_path(
            Path(name).expanduser(), cp_isolation=_ENCODINGS
        ).best()
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror}") from None
    if decoded is None:
        raise InputError(f"{name} is not in UTF-8; save it in that encoding")
    if name.lower().endswith(".toml"):
        return parse_toml_file(str(decoded), name)
    return parse_yaml_file(str(decoded), name)
