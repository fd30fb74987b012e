import os
import socket
import subprocess
import sys
from pathlib import Path

from budwood.backends.local import forkserver
from budwood.backends.local.setup import Setup


def test_a_fork_server_loads_nothing_if_its_agent_died_while_it_started(tmp_path):
    # This pickle makes a folder as it is loaded, where a real job would import for minutes.
    job = tmp_path / "job"
    job.write_bytes(f"c{os.name}\nmkdir\n(V{tmp_path / 'loaded'}\ntR.".encode())
    setup = Setup(sys.path, [], [], 0, True, 0, "host", str(tmp_path), str(tmp_path / "sockets"))
    agents_end, servers_end = socket.socketpair()
    agents_end.close()
    with servers_end, open(job, "rb") as payload:
        descriptors = payload.fileno(), servers_end.fileno()
        command = forkserver.command_line("fork_server_main", setup, descriptors)
        subprocess.run(command, pass_fds=descriptors, check=True)
    assert not Path(tmp_path, "loaded").exists()
