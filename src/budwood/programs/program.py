"""The function of a trial that is a program: it starts the program, and listens to it."""

from __future__ import annotations

import json
import os
import re
import select
import shutil
import signal
import socket
import subprocess
import sys
import zlib
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.util import get_temp_dir
from pathlib import Path
from typing import Any

import psutil

from budwood.errors import RemoteError
from budwood.programs.command import ENV, Command
from budwood.programs.listener import Enough, Listener
from budwood.trial import calls, program_client

_STAND_INS = Path(__file__).with_name("stand_ins")
_SECONDS_TO_EXIT = 5
_LOOK_FOR_EXIT_EVERY = 0.25
"""Its end shows at once, unless a process that it left behind holds its output open."""
_CHUNK, _LONGEST_LINE, _LARGEST_SCRIPT = 1 << 16, 1 << 22, 1 << 20


class Program:
    """Each needs a worker of its own, whose exit ends whatever the program has left running."""

    def __init__(
        self, name: str, command: Command, patterns: Sequence[re.Pattern[str]], real_wandb: bool
    ) -> None:
        self.__name__, self._command, self._patterns = name, command, patterns
        self._real_wandb = real_wandb
        if (first := command.fixed[0]) is not None and not shutil.which(first):
            hint = f"; did you mean ./{first}?" if shutil.which(f"./{first}") else ""
            what = "is not executable" if os.path.isfile(first) and not hint else "was not found"
            raise ValueError(f"the program {first!r} {what}{hint}")

    def version(self) -> str:
        """It differs once the command, or the first file that it names, has been edited."""
        tools = None, sys.executable, ENV
        named = (str(a) for a in self._command.fixed if a not in tools and os.path.isfile(str(a)))
        checksum = 0
        with suppress(StopIteration, OSError), open(next(named), "rb") as file:
            checksum = zlib.crc32(file.read(_LARGEST_SCRIPT))
        return repr((self._command, self._patterns, checksum))

    def __call__(self, config: dict[str, Any], version: str) -> None:
        session, context = calls.current(), calls.context()
        assert session is not None
        (context.dir / program_client.CONFIG_FILE).write_text(json.dumps(config))
        arguments = self._command.build(config, context)
        # In a worker that is a private folder, which is removed even after a kill.
        address = os.path.join(get_temp_dir(), f"program-{os.getpid()}")
        with socket.socket(socket.AF_UNIX) as server:
            server.bind(address)
            server.listen()
            try:
                process = _start(arguments, self._environment(address, context))
                try:
                    _listen(process, server, listener := Listener(session, self._patterns))
                except Enough:
                    return
                finally:
                    _end(process)
            finally:
                os.unlink(address)
        if (code := process.returncode) < 0:
            raise RemoteError(f"the program was killed by {signal.Signals(-code).name}", None)
        if code:
            raise RemoteError(f"the program exited with code {code}", None)
        listener.finish()

    def _environment(self, address: str, context: calls.Context) -> dict[str, str]:
        own = {
            program_client.ADDRESS: address,
            program_client.TRIAL_ID: context.trial_id,
            "PYTHONUNBUFFERED": 1,
        }
        own |= {program_client.TRIAL_DIR: context.dir, program_client.SEED: context.seed}
        if not self._real_wandb:
            folders = str(_STAND_INS), os.environ.get("PYTHONPATH")
            own["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
        return os.environ | {name: str(value) for name, value in own.items()}


def _start(arguments: list[str], environment: dict[str, str]) -> subprocess.Popen[bytes]:
    try:
        return subprocess.Popen(arguments, env=environment, stdout=subprocess.PIPE, bufsize=0)
    except (OSError, ValueError) as error:
        raise RemoteError(f"the program could not be started: {error}", None) from None


def _listen(process: subprocess.Popen[bytes], server: socket.socket, listener: Listener) -> None:
    """Until it has exited. What it printed before a message is dealt with first."""
    assert process.stdout is not None
    output, rest, watched = process.stdout.fileno(), b"", select.poll()
    watched.register(output, select.POLLIN)
    watched.register(server, select.POLLIN)
    is_open, pause = True, _LOOK_FOR_EXIT_EVERY
    while True:
        has_exited = process.poll() is not None
        ready = dict(watched.poll(0 if has_exited else 1000 * pause))
        if output in ready:
            chunk = os.read(output, _CHUNK)
            sys.stdout.buffer.write(chunk)
            sys.stdout.flush()
            *lines, rest = (rest[-_LONGEST_LINE:] + (chunk or b"\n")).split(b"\n")
            for line in filter(None, lines):
                listener.printed(line.decode("utf-8-sig", "replace"))
            if not chunk:
                watched.unregister(output)
                is_open, pause = False, 0.0005
        elif ready:
            _answer(server, listener)
        elif has_exited:
            listener.printed(rest.decode(errors="replace"))
            return
        elif not is_open:
            pause = min(2 * pause, _LOOK_FOR_EXIT_EVERY)


def _answer(server: socket.socket, listener: Listener) -> None:
    line, _ = server.accept()
    with line, line.makefile("rb") as file:
        try:
            message = json.load(file)
        except ValueError:
            return  # Its sender was killed midway.
        answer = listener.hear(*message)
        with suppress(OSError):
            line.sendall(program_client.YES if answer else program_client.NO)


def _end(process: subprocess.Popen[bytes]) -> None:
    """Ask a program that still runs to exit, with its children. What it prints then is logged."""
    if process.poll() is None:
        tree = [psutil.Process(process.pid)]
        with suppress(psutil.Error):
            tree += tree[0].children(recursive=True)
        for member in tree:
            with suppress(psutil.Error):
                member.terminate()
        with suppress(subprocess.TimeoutExpired):
            sys.stdout.buffer.write(process.communicate(timeout=_SECONDS_TO_EXIT)[0])
        process.kill()
