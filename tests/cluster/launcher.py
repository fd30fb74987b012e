"""The mpiexec of the tests: that of the `mpich` wheel, or the Open MPI in `TEST_OPEN_MPI`."""

import os
import socket
import subprocess
import sys
from pathlib import Path

from benchmarks.offline import go_offline

MPICH = Path(sys.executable).with_name("mpiexec")
OPEN_MPI = os.environ.get("TEST_OPEN_MPI")
RANK = "OMPI_COMM_WORLD_RANK" if OPEN_MPI else "PMI_RANK"
"""The variable that only the ranks have."""

_REMOTE_SHELL = """#!/bin/sh
# Stands in for ssh. The other host has a name and a temporary folder of its own.
shift
mkdir -p south
TMPDIR=$PWD/south exec unshare --uts sh -c "hostname south; $*"
"""


def mpiexec(hosts=2):
    """Returns the command that starts three ranks, on one host or on two."""
    if not OPEN_MPI:
        return [MPICH, "-genv", "MPIR_CVAR_NUM_CLIQUES", str(hosts), "-n", "3"]
    _add_an_interface()
    shell = Path("remote-shell").absolute()
    shell.write_text(_REMOTE_SHELL)
    shell.chmod(0o755)
    return [
        *(f"{OPEN_MPI}/bin/mpiexec", "--allow-run-as-root", "--bind-to", "none"),
        *("--mca", "plm_rsh_agent", shell, "--mca", "pml", "ob1", "--mca", "btl", "self,tcp"),
        *("-x", f"MPI4PY_LIBMPI={OPEN_MPI}/lib/libmpi.so"),
        *("--host", "localhost:3" if hosts == 1 else "localhost:2,south:1", "-n", "3"),
    ]


def _add_an_interface():
    """Open MPI's daemons refuse loopback, which is all that the tests' private network has."""
    go_offline()
    if [name for _, name in socket.if_nameindex()] == ["lo"]:
        commands = "link add own type veth\naddress add 192.0.2.1/24 dev own\nlink set own up\n"
        subprocess.run(
            ["ip", "-batch", "-"], input=f"{commands}link set veth0 up\n", text=True, check=True
        )
