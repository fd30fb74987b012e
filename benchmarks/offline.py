"""Keeping Ray on this machine.

Left alone, Ray asks a cloud metadata address where it is, finds its own address by routing towards
the internet, and looks up names. The whole benchmark restarts itself with all that switched off,
so every tool runs under the same conditions.
"""

import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

_MARK = "BUDWOOD_BENCHMARK_OFFLINE"


def require_offline():
    if _MARK not in os.environ:
        raise SystemExit("Start Ray only through `python -m benchmarks`, which keeps it offline.")


def go_offline():
    """Returns only in the restarted process."""
    if _MARK in os.environ:
        return
    with tempfile.TemporaryDirectory() as home:
        # A provider that is named in this file is not probed for.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider:\n  type: local\n")
        settings = {
            _MARK: "1",
            "HOME": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Makes 127.0.0.1 its address.
            "GLOO_SOCKET_IFNAME": "lo",
        }
        command = [sys.executable, *sys.orig_argv[1:]]
        if os.geteuid() == 0:
            command = _with_no_network(command, Path(home))
        sys.exit(subprocess.call(command, env=os.environ | settings))


def _with_no_network(command, folder):
    """Root can also have a network of loopback alone, with names from /etc/hosts alone."""
    lookups = Path("/etc/nsswitch.conf")
    kept = [line for line in lookups.read_text().splitlines() if not line.startswith("hosts:")]
    (replacement := folder / lookups.name).write_text("\n".join([*kept, "hosts: files", ""]))
    steps = [
        ["ip", "link", "set", "lo", "up"],
        ["mount", "--bind", str(replacement), str(lookups)],
        ["exec", *command],
    ]
    return ["unshare", "--net", "--mount", "sh", "-c", " && ".join(map(shlex.join, steps))]
