"""Letting the pools and loaders of a trial use the script's classes, under every start method.

A child that multiprocessing does not fork runs the script again to get them. That needs the script
as a file, and a `__main__` guard in it. So the child also asks its parent for each name it lacks.
"""

from __future__ import annotations

import io
import pickle
import re
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing import spawn
from multiprocessing.connection import Client, Connection, Listener
from pathlib import Path
from typing import Any

from budwood.backends.isolation import script_pickling
from budwood.backends.isolation.script_effects import ScriptEffects
from budwood.trial import worker_setup

_GUARD = re.compile(rb"""^if\s*\(?\s*__name__\s*==\s*["']__main__["']""", re.MULTILINE)
_WAYS_TO_RUN_SCRIPT = ("init_main_from_name", "init_main_from_path")

_lock = threading.Lock()
_address: str | None = None
"""Where the script's names can be asked for. A child passes its parent's address on."""


def with_script(data: dict[str, Any], may_run_script: bool) -> dict[str, Any]:
    """Returns the data that prepares a child, completed so that the child has the script's names.

    `data` is what multiprocessing would send. Its entries are unpickled in order.
    """
    effects = None
    if not (may_run_script and _has_guard(data)):
        data = {key: value for key, value in data.items() if key not in _WAYS_TO_RUN_SCRIPT}
        effects = pickle.dumps(ScriptEffects())
    return {
        **data,
        # The child may need its `sys.path` in order to import this module.
        "budwood_prepare": _Call(spawn.prepare, data),
        "budwood_adopt": _Call(_adopt_script, _start_server(), effects),
    }


class _Call:
    """Unpickling this makes the call."""

    def __init__(self, function: Callable[..., object], *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def _has_guard(data: dict[str, Any]) -> bool:
    if str(data.get("init_main_from_name")).endswith("__main__"):
        return False  # multiprocessing never runs the main module of a package.
    try:
        return bool(_GUARD.search(Path(vars(sys.modules["__main__"])["__file__"]).read_bytes()))
    except (KeyError, TypeError, OSError):
        return False


# The parent's side


def _start_server() -> str:
    global _address
    with _lock:
        if _address is None:
            # The socket is made in multiprocessing's temporary folder, which is private.
            listener = Listener(family="AF_UNIX", backlog=128)
            threading.Thread(target=_serve, args=(listener,), daemon=True).start()
            _address = str(listener.address)
        return _address


def _serve(listener: Listener) -> None:
    while True:
        with suppress(OSError, EOFError), listener.accept() as connection:
            _answer(connection)


def _answer(connection: Connection[Any, Any]) -> None:
    """Send the pickle of one of the script's globals, or else text that says why not."""
    name, known_names = connection.recv()
    file = io.BytesIO()
    try:
        value = getattr(sys.modules["__main__"], name)
        script_pickling.ScriptPickler(file, known=known_names).dump(value)
    except Exception as error:
        connection.send(f"the script's {name!r} cannot be sent to this process: {error}")
    else:
        connection.send(file.getvalue())


# The child's side


def _adopt_script(address: str, pickled_effects: bytes | None) -> None:
    """`pickled_effects` is None if the child has run the script itself."""
    global _address
    _address = address
    if pickled_effects is not None:
        script_pickling.empty_main_module()
        effects: ScriptEffects = pickle.loads(pickled_effects)
        effects.apply()
        worker_setup.around_imports.append(effects.applied_afterwards)
        worker_setup.watch_imports()
    script_pickling.namespace_of("__main__")["__getattr__"] = partial(_ask_for, address)
    original = spawn.get_preparation_data
    may_run_script = pickled_effects is None
    spawn.get_preparation_data = lambda name: with_script(original(name), may_run_script)


def _ask_for(address: str, name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(f"module '__main__' has no attribute {name!r}")
    namespace = script_pickling.namespace_of("__main__")
    try:
        with Client(address, "AF_UNIX") as connection:
            connection.send((name, set(namespace)))
            answer = connection.recv()
    except (OSError, EOFError) as error:
        answer = f"the trial's process could not be asked for {name!r}: {error}"
    if isinstance(answer, str):
        raise AttributeError(answer)
    return script_pickling.load_into(namespace, name, answer)
