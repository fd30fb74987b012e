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

# These constants have the names and the values of Linux's headers.
_CLONE_NEWNS = 0x20000
_CLONE_NEWNET = 0x40000000
_MS_BIND = 0x1000
_MS_REC = 0x4000
_MS_PRIVATE = 0x40000
_SIOCSIFFLAGS = 0x8914
_IFF_UP = 0x1
_IFF_RUNNING = 0x40


def require_offline():
    if _MARK not in os.environ:
        raise SystemExit("Start Ray only through `python -m benchmarks`, which keeps it offline.")


@cache
def go_offline():
    """Return the environment that Ray's processes need. Root also leaves the network for good."""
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
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # This makes 127.0.0.1 Ray's address.
        "GLOO_SOCKET_IFNAME": "lo",
    }


def _leave_the_network(folder):
    """This thread and its children get loopback alone, and names from /etc/hosts alone."""
    libc = ctypes.CDLL(None, use_errno=True)
    if not hasattr(libc, "unshare") or libc.unshare(_CLONE_NEWNS | _CLONE_NEWNET) != 0:
        return  # The root of a container may lack the right.
    with socket.socket() as sock:
        fcntl.ioctl(sock, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP | _IFF_RUNNING))
    name_services = Path("/etc/nsswitch.conf")
    lines = name_services.read_text().splitlines()
    kept = [line for line in lines if not line.startswith("hosts:")]
    replacement = folder / name_services.name
    replacement.write_text("\n".join([*kept, "hosts: files", ""]))
    # The mounts are made private first, so that the rest of the machine keeps its own file.
    _mount(libc, b"", b"/", _MS_REC | _MS_PRIVATE)
    _mount(libc, replacement, name_services, _MS_BIND)


def _mount(libc, source, target, flags):
    if libc.mount(bytes(source), bytes(target), None, ctypes.c_ulong(flags), None) != 0:
        raise OSError(ctypes.get_errno(), f"cannot mount {target}")
