"""Reading a YAML, JSON or TOML file into entries."""

from __future__ import annotations

import json
from pathlib import Path

from budwood.cli.files.entry import Entry
from budwood.cli.files.toml_reader import parse_toml_file
from budwood.cli.files.yaml_reader import parse_yaml_file
from budwood.cli.input_error import InputError


def read_document(name: str) -> Entry:
    """Returns all that the file holds. A name that ends in .toml is TOML, and any other YAML."""
    try:
        data = Path(name).expanduser().read_bytes()
        # YAML and JSON define the same rule by which a file's first bytes give its UTF. Nothing is
        # guessed from the text, because a wrong guess would silently change a value.
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror}") from None
    except UnicodeError as error:
        raise InputError(f"{name} is not in UTF-8; save it in that encoding ({error})") from None
    if name.lower().endswith(".toml"):
        return parse_toml_file(text, name)
    return parse_yaml_file(text, name)
