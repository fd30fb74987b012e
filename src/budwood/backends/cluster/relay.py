"""The relay, which an engine runs on each host to start the host's agent and to talk to it.

The agent is a process of its own. So nothing that the agent does can harm the engine, and none of
the engine's threads and connections is in the way of a fork.

This module needs only the standard library, so that a host can still say which dependency it lacks.
"""

from __future__ import annotations

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile

from budwood.system.launchers import rank_variables

CHUNK_BYTES = 1 << 22
"""Roughly the most bytes that an engine carries at a time."""

_CLEANER_SCRIPT = 'trap "" TERM INT; exec 3<&0; (read _ <&3; rm -rf -- "$1") &'
"""A shell script that removes a folder when its standard input closes.

The script puts itself into the background, because Ray kills the children of an actor.
"""
_BOOT_SCRIPT = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from budwood.backends.cluster.host_side.main import main; main(int(sys.argv[2]), sys.argv[3])"
)


def _environment_of_no_rank() -> dict[str, str]:
    left_out = rank_variables()
    return {name: value for name, value in os.environ.items() if name not in left_out}


def _start_cleaner(folder: str) -> subprocess.Popen[bytes]:
    """Start a process that removes the folder if this process dies."""
    cleaner = subprocess.Popen(
        ["sh", "-c", _CLEANER_SCRIPT, "sh", folder],
        env=_environment_of_no_rank(),
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    cleaner.wait()  # This waits only for the shell in the foreground.
    return cleaner


def _start_agent(agent_end: socket.socket, scratch_folder: str) -> subprocess.Popen[bytes]:
    sys_path = json.dumps([os.path.abspath(entry) for entry in sys.path])
    return subprocess.Popen(
        [sys.executable, "-c", _BOOT_SCRIPT, sys_path, str(agent_end.fileno()), scratch_folder],
        env=_environment_of_no_rank(),
        stdin=subprocess.DEVNULL,
        pass_fds=[agent_end.fileno()],
        start_new_session=True,
    )


class Relay:
    """Starts an agent with a new scratch folder, and holds the socket that leads to that agent."""

    def __init__(self) -> None:
        self._scratch_folder = tempfile.mkdtemp(prefix="budwood-host-")
        self._cleaner = _start_cleaner(self._scratch_folder)
        self.socket, agent_end = socket.socketpair()
        self.socket.setblocking(True)
        with agent_end:
            for end in (self.socket, agent_end):
                end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, CHUNK_BYTES)
            self._agent = _start_agent(agent_end, self._scratch_folder)

    def stop(self) -> None:
        """Kill the agent. Its workers die with it, even if the agent was frozen."""
        self._agent.kill()
        self._agent.wait()
        self.socket.close()
        shutil.rmtree(self._scratch_folder, ignore_errors=True)
        self._cleaner.communicate()
