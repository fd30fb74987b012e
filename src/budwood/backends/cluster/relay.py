"""Starting a host's agent. This needs only the standard library, so it can say what is missing.

The agent is a process of its own, so that nothing it does can harm the engine, and none of the
engine's threads and connections is in the way of a fork.
"""

from __future__ import annotations

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from typing import Any

CHUNK = 1 << 22
"""About the most bytes that go as one."""
_OF_AN_MPI_JOB = ("PMI_", "PMIX_", "OMPI_", "HYDI_")
"""With these, a trial that starts MPI would pass for a rank of the job, and take it down."""
_SWEEPER = 'trap "" TERM INT; exec 3<&0; (read _ <&3; rm -rf -- "$1") &'
"""Removes the scratch folder when the relay dies. It is no child: Ray kills those of an actor."""
_BOOT = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from budwood.backends.cluster.relay import boot; boot(int(sys.argv[2]), sys.argv[3])"
)


def versions() -> dict[str, str]:
    python = "{}.{}".format(*sys.version_info)
    return {"Budwood": sys.modules["budwood"].__version__, "Python": python}


def boot(descriptor: int, scratch: str) -> None:
    """The stream begins with a line of JSON, which every version can read."""
    sock = socket.socket(fileno=descriptor)
    sock.setblocking(True)
    sock.set_inheritable(False)
    try:
        from budwood.backends.cluster.host_side.host_agent import serve
    except ImportError as error:
        sock.sendall(json.dumps(versions() | {"error": str(error)}).encode() + b"\n")
    else:
        sock.sendall(json.dumps(versions()).encode() + b"\n")
        serve(sock, scratch)


class Relay:
    def __init__(self) -> None:
        self._scratch = tempfile.mkdtemp(prefix="budwood-host-")
        env = {k: v for k, v in os.environ.items() if not k.startswith(_OF_AN_MPI_JOB)}
        quiet: Any = {"env": env, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        sweeper = ["sh", "-c", _SWEEPER, "sh", self._scratch]
        self._sweeper = subprocess.Popen(
            sweeper, stdin=subprocess.PIPE, start_new_session=True, **quiet
        )
        self._sweeper.wait()
        self.socket, theirs = socket.socketpair()
        self.socket.setblocking(True)
        with theirs:
            for end in (self.socket, theirs):
                end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, CHUNK)
            path = json.dumps([os.path.abspath(entry) for entry in sys.path])
            self._agent = subprocess.Popen(
                [sys.executable, "-c", _BOOT, path, str(theirs.fileno()), self._scratch],
                env=env,
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def read(self) -> bytes:
        """Nothing, once the agent is gone."""
        try:
            return self.socket.recv(CHUNK)
        except BlockingIOError:
            raise
        except OSError:
            return b""

    def stop(self) -> None:
        """Its workers die with it, even if it is frozen."""
        self._agent.kill()
        self._agent.wait()
        self.socket.close()
        shutil.rmtree(self._scratch, ignore_errors=True)
        self._sweeper.communicate()


class CalledRelay(Relay):
    """For an engine that makes remote calls. They run in threads, so `turn` gives their order.

    A call may be made again if its connection broke, and then has its effect only once.
    """

    def __init__(self) -> None:
        super().__init__()
        self._turn, self._moved_on = 0, threading.Condition()
        self._reading = threading.Lock()
        self._last_swap = -1
        self._last_read = b""

    def put(self, turn: int, data: bytes) -> None:
        with self._moved_on:
            self._moved_on.wait_for(lambda: self._turn >= turn)
            if self._turn > turn:
                return
            with suppress(OSError):
                self.socket.sendall(data)
            self._turn += 1
            self._moved_on.notify_all()

    def swap(self, turn: int, data: bytes) -> bytes:
        self.put(turn, data)
        with self._reading:
            if turn > self._last_swap:
                self._last_read = self.read()
                self._last_swap = turn
            return self._last_read
