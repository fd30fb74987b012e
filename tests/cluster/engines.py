"""Real clusters of two hosts with two cores each, on this machine."""

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.offline import go_offline
from budwood.backends.host import free_port
from tests.helpers import wait_for

ROOT = Path(__file__).parent.parent.parent
BIN = Path(sys.executable).parent
TWO_MPI_HOSTS = {"MPIR_CVAR_NUM_CLIQUES": "2"}


def mpiexec(ranks):
    return [BIN / "mpiexec", "-n", str(ranks)]


def kill_tree(process):
    with suppress(psutil.Error):
        tree = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
        for each in tree:
            with suppress(psutil.Error):
                each.kill()
    process.wait()


class RayCluster:
    """The head has no cores, so that any node that works can be removed."""

    def __init__(self):
        self._folder = Path(tempfile.mkdtemp(prefix="ray"))  # Short, for the paths of its sockets.
        self.env = go_offline() | {"RAY_TMPDIR": str(self._folder), "PYTHONPATH": str(ROOT)}
        self._address, self._count = f"127.0.0.1:{free_port()}", 0
        port = f"--port={self._address.rpartition(':')[2]}"
        self._head = self._start("--head", port, "--include-dashboard=false", "--num-cpus=0")
        self.nodes = []
        self.env["RAY_ADDRESS"] = self._address

    def _start(self, *options, env=None):
        self._count += 1
        log, memory = self._folder / f"{self._count}.log", "--object-store-memory=200000000"
        ports = "--dashboard-agent-listen-port=0", "--min-worker-port=0", "--max-worker-port=0"
        with open(log, "w") as file:
            process = subprocess.Popen(
                [BIN / "ray", "start", "--block", memory, *ports, *options],
                env=os.environ | self.env | {"PYTHONUNBUFFERED": "1"} | (env or {}),
                stdout=file,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        wait_for(lambda: "--block" in log.read_text() or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        return process

    def add(self, cpus=2, gpus=0, env=None):
        sizes = f"--num-cpus={cpus}", f"--num-gpus={gpus}"
        self.nodes.append(self._start(f"--address={self._address}", *sizes, env=env))
        return self.nodes[-1]

    def node_of(self, pid):
        ancestors = {parent.pid for parent in psutil.Process(pid).parents()}
        return next(node for node in self.nodes if node.pid in ancestors)

    def remove(self, node):
        """As a power cut would."""
        self.nodes.remove(node)
        kill_tree(node)

    def close(self):
        for process in (*self.nodes, self._head):
            kill_tree(process)
        shutil.rmtree(self._folder, ignore_errors=True)
