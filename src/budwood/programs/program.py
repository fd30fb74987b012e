"""The function of a trial that is a program: it starts the program, and listens to it."""

from __future__ import annotations

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.util import get_temp_dir
from pathlib import Path
from typing import Any

import psutil

from budwood.errors import RemoteError
from budwood.programs import advice, pipes
from budwood.programs.command import ENV, CommandTemplate
from budwood.programs.listener import Listener, MaxStepsExceeded
from budwood.results.table import flatten
from budwood.trial import calls, program_client

_STAND_INS = Path(__file__).with_name("stand_ins")
_FOR_HYDRA = Path(__file__).with_name("for_hydra")

_SECONDS_TO_EXIT = 5
"""The time between SIGTERM and SIGKILL for a program that is stopped."""
_CHECKED_SCRIPT_BYTES = 1 << 20


class Program:
    """A trial's function that runs a command, and reports the results that the command gives.

    Each trial needs a worker of its own, whose exit ends whatever the program has left running.
    """

    code_arguments = ("version",)
    """A change of this argument is a change of the code."""

    def __init__(
        self,
        name: str,
        command: CommandTemplate,
        patterns: Sequence[re.Pattern[str]],
        real_wandb: bool,
        results_from: str | None = None,
    ) -> None:
        self.__name__ = name
        self._command = command
        self._patterns = patterns
        self._real_wandb = real_wandb
        self._results_from = results_from
        executable = command.fixed[0]
        if executable is not None:
            _require_executable(executable)

    def version(self) -> str:
        """Returns text that changes when the command, or the first file that it names, is edited.

        The text goes into the fingerprint that a run folder stores, so its form must stay.
        """
        version = repr((self._command, self._patterns, self._script_checksum()))
        return version if self._results_from is None else f"{version} from {self._results_from}"

    def __call__(self, config: dict[str, Any], version: str) -> dict[str, Any]:
        session = calls.current()
        assert session is not None
        context = calls.context()
        (context.dir / program_client.CONFIG_FILE).write_text(json.dumps(config))
        arguments = self._command.build(config, context)

        listener = Listener(session, self._command, self._patterns, self._results_from)
        with suppress(MaxStepsExceeded), _message_server() as server:
            process = _start(arguments, self._environment(server.getsockname(), context))
            try:
                error_output = pipes.listen(process, server, listener)
            finally:
                _end(process)
                if listener.is_hydra_app:
                    for warning in advice.on_hydra_values(dict(flatten(config)), arguments):
                        session.warn(warning)
            self._require_success(process.returncode, error_output, config)
            return listener.finish()
        return {}

    def _require_success(self, exit_code: int, error_output: str, config: dict[str, Any]) -> None:
        if exit_code < 0:
            raise RemoteError(f"the program was killed by {signal.Signals(-exit_code).name}", None)
        if exit_code > 0:
            cause = advice.on_failure(exit_code, error_output, self._command, config)
            raise RemoteError(f"the program exited with code {exit_code}{cause}", None)

    def _script_checksum(self) -> int:
        """Returns the checksum of the first file in the command, or 0 if none can be read."""
        for argument in self._command.fixed:
            if argument is None or argument in (sys.executable, ENV):
                continue
            if os.path.isfile(argument):
                try:
                    with open(argument, "rb") as file:
                        return zlib.crc32(file.read(_CHECKED_SCRIPT_BYTES))
                except OSError:
                    return 0
        return 0

    def _environment(self, address: str, context: calls.Context) -> dict[str, str]:
        environment = os.environ | {
            program_client.ADDRESS: address,
            program_client.TRIAL_ID: str(context.trial_id),
            program_client.TRIAL_DIR: str(context.dir),
            program_client.SEED: str(context.seed),
            "PYTHONUNBUFFERED": "1",
        }
        folders = [] if self._real_wandb else [str(_STAND_INS)]
        if os.environ.get("PYTHONPATH"):
            folders.append(os.environ["PYTHONPATH"])
        environment["PYTHONPATH"] = os.pathsep.join([*folders, str(_FOR_HYDRA)])
        return environment


def _require_executable(name: str) -> None:
    if shutil.which(name):
        return
    if shutil.which(f"./{name}"):
        raise ValueError(f"the program {name!r} was not found; did you mean ./{name}?")
    if os.path.isfile(name):
        raise ValueError(f"the program {name!r} is not executable")
    raise ValueError(f"the program {name!r} was not found")


@contextmanager
def _message_server() -> Iterator[socket.socket]:
    """Gives the listening socket to which `program_client` connects."""
    # A worker's temporary folder is private, and is removed even after a kill.
    address = os.path.join(get_temp_dir(), f"program-{os.getpid()}")
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(address)
        server.listen()
        try:
            yield server
        finally:
            os.unlink(address)


def _start(arguments: list[str], environment: dict[str, str]) -> subprocess.Popen[bytes]:
    try:
        return subprocess.Popen(
            arguments, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, bufsize=0
        )
    except (OSError, ValueError) as error:
        raise RemoteError(f"the program could not be started: {error}", None) from None


def _end(process: subprocess.Popen[bytes]) -> None:
    """Ask a program that still runs to exit, with its children. Its last output is only logged."""
    if process.poll() is not None:
        return
    program = psutil.Process(process.pid)
    children = []
    with suppress(psutil.Error):
        children = program.children(recursive=True)
    for each in (program, *children):
        with suppress(psutil.Error):
            each.terminate()
    with suppress(subprocess.TimeoutExpired):
        pipes.write_to_log(b"".join(process.communicate(timeout=_SECONDS_TO_EXIT)))
    process.kill()
