"""Keeping Ray on this machine, in the benchmarks and the tests.

Left alone, Ray asks a cloud metadata address where it is, finds its own address by routing towards
the internet, and looks up names.
"""

import atexit
import ctypes
import fcntl
import os
import shutil
import socket
import struct
import tempfile
from functools import cache
from pathlib import Path

_MARK = "BUDWOOD_OFFLINE"
_NEW_MOUNTS, _NEW_NETWORK = 0x20000, 0x40000000
_BIND, _PRIVATE_THROUGHOUT = 0x1000, 0x44000
_SET_FLAGS, _UP_AND_RUNNING = 0x8914, 0x41


def require_offline():
    if _MARK not in os.environ:
        raise SystemExit("Start Ray only through `python -m benchmarks`, which keeps it offline.")


@cache
def go_offline():
    """Returns the environment that Ray's processes need. Root also leaves the network for good."""
    home = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    # A provider that is named in this file is not probed for.
    (home / "ray_bootstrap_config.yaml").write_text("provider:\n  type: local\n")
    if os.geteuid() == 0:
        _leave_the_network(home)
    return {
        _MARK: "1",
        "HOME": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Makes 127.0.0.1 its address.
        "GLOO_SOCKET_IFNAME": "lo",
    }


def _leave_the_network(folder):
    """This thread and its children get loopback alone, and names from /etc/hosts alone."""
    libc = ctypes.CDLL(None, use_errno=True)
    if not hasattr(libc, "unshare") or libc.unshare(_NEW_MOUNTS | _NEW_NETWORK) != 0:
        return  # The root of a container may lack the right.
    with socket.socket() as sock:
        fcntl.ioctl(sock, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP_AND_RUNNING))
    lookups = Path("/etc/nsswitch.conf")
    kept = [line for line in lookups.read_text().splitlines() if not line.startswith("hosts:")]
    (replacement := folder / lookups.name).write_text("\n".join([*kept, "hosts: files", ""]))
    for source, target, flags in ((b"", b"/", _PRIVATE_THROUGHOUT), (replacement, lookups, _BIND)):
        if libc.mount(bytes(source), bytes(target), None, ctypes.c_ulong(flags), None) != 0:
            raise OSError(ctypes.get_errno(), f"cannot mount {target}")
