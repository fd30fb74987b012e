"""Real Ray nodes and real MPI ranks, one on each host of a `Network`."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

from benchmarks.launch import ROOT
from benchmarks.offline import go_offline
from benchmarks.ray_cluster import LEAN_HEAD_OPTIONS, LEAN_VARIABLES
from tests.helpers import WITHOUT_COMPILER, with_quick_startup

HOSTS = ("head", "north", "south")
"""The driver runs on the first. Each has two cores to offer."""
_BIN = Path(sys.executable).parent
_RAY_PORT = 6379


def python_path_in(folder):
    """Returns a PYTHONPATH under which the tests' modules count as installed. It lies in `folder`.

    Each run would otherwise send each of its hosts the repository's hundreds of files.
    """
    packages = folder / "packages"
    (packages / "placeholder.dist-info").mkdir(parents=True)
    for name in ("tests", "benchmarks"):
        (packages / name).symlink_to(ROOT / name)
    return with_quick_startup(os.pathsep.join([str(packages), str(ROOT / "src")]))


def _environment(network):
    own = {
        "PYTHONPATH": python_path_in(network.folder),
        "GLOO_SOCKET_IFNAME": "eth0",
        "TMPDIR": str(network.folder),
    }
    return go_offline() | WITHOUT_COMPILER | own


class MpiRanks:
    """Starts programs under mpiexec, with a script that enters a host in the place of ssh."""

    backend = "mpi"

    def __init__(self, network, module):
        """`module` is MPICH's network module: "ucx", or "ofi" for libfabric."""
        self.network = network
        self._env = _environment(network) | {"MPIR_CVAR_CH4_NETMOD": module}

    def start(self, scripts, *arguments, **options):
        cases = [
            f'{host}) shift; exec {shlex.join(self.network.prefix(host))} sh -c "$*";;'
            for host in HOSTS
        ]
        shell = Path("remote-shell").absolute()
        shell.write_text("\n".join(["#!/bin/sh", 'case "$1" in', *cases, "esac", ""]))
        shell.chmod(0o755)
        mpiexec = [_BIN / "mpiexec", "-launcher", "rsh", "-launcher-exec", shell]
        mpiexec += ["-hosts", ",".join(HOSTS), "-n", str(len(HOSTS))]
        prefix = [*self.network.launcher_prefix(HOSTS[0]), *mpiexec]
        return scripts.start(*arguments, prefix=prefix, env=self._env, **options)


class RayNodes:
    """A Ray cluster that gives no node up, so that tests can share it. It ends with the network."""

    backend = "ray"

    def __init__(self, network):
        self.network = network
        self._env = _environment(network) | {
            "RAY_TMPDIR": str(network.folder),
            "RAY_health_check_failure_threshold": "1000",
            **LEAN_VARIABLES,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": os.urandom(32).hex(),
        }
        for host in HOSTS:
            self._start_node(host)
            self._env["RAY_ADDRESS"] = f"{network.addresses[HOSTS[0]]}:{_RAY_PORT}"

    def _start_node(self, host):
        command = [sys.executable, "-m", __name__, self.network.addresses[host]]
        log = self.network.folder / f"{host}.log"
        with open(log, "w") as file:  # Not a pipe, as the node's processes would keep that open.
            result = subprocess.run(
                [*self.network.prefix(host), *command],
                env=os.environ | self._env,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
            )
        assert result.returncode == 0, log.read_text()

    def start(self, scripts, *arguments, **options):
        prefix = self.network.prefix(HOSTS[0])
        return scripts.start(*arguments, prefix=prefix, env=self._env, **options)


def _start_a_ray_node(address):
    """Does what `ray start` does. That command joins no cluster under the offline settings."""
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    head = os.environ.get("RAY_ADDRESS")
    sockets = f"{os.environ['RAY_TMPDIR']}/{address}"  # The hosts share a file system.
    parameters = RayParams(
        raylet_socket_name=f"{sockets}-raylet",
        plasma_store_socket_name=f"{sockets}-store",
        node_ip_address=address,
        gcs_address=head,
        gcs_server_port=None if head else _RAY_PORT,
        node_manager_port=0,
        min_worker_port=0,
        max_worker_port=0,
        num_cpus=2,
        object_store_memory=100_000_000,
        include_dashboard=False,
        **LEAN_HEAD_OPTIONS,
    )
    Node(parameters, head=head is None, shutdown_at_exit=False, spawn_reaper=False)


if __name__ == "__main__":
    _start_a_ray_node(sys.argv[1])
