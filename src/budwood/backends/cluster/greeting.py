"""The first thing that a host sends: its versions, and whether it could import Budwood.

The greeting is a line of JSON, and not a frame of msgpack like everything after it. A host must be
able to send it with any version of Budwood and with none of Budwood's dependencies, so that the
driver can name what is wrong. For the same reason, this module uses only the standard library.
"""

from __future__ import annotations

import json
import sys

END_OF_GREETING = b"\n"


def _own_versions() -> dict[str, str]:
    major, minor = sys.version_info[:2]
    return {"Budwood": sys.modules["budwood"].__version__, "Python": f"{major}.{minor}"}


def encode_greeting(import_error: ImportError | None = None) -> bytes:
    """Returns this host's greeting."""
    fields = _own_versions()
    if import_error is not None:
        fields["error"] = str(import_error)
    return json.dumps(fields).encode() + END_OF_GREETING


def problem_in_greeting(line: bytes) -> str | None:
    """Returns why the host that sent this greeting cannot work for this driver, if it cannot."""
    fields = json.loads(line)
    for name, version in _own_versions().items():
        if fields.get(name) != version:
            return f"it has {name} {fields.get(name)}, and the driver {version}: install the same"
    if "error" in fields:
        return f"{fields['error']}: install Budwood there"
    return None
