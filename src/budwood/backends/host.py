"""What this process may use of its machine."""

from __future__ import annotations

import os
import socket
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"
INTERFACE = "GLOO_SOCKET_IFNAME"
LOOPBACK = "127.0.0.1"


def _quotas(membership: Path, root: Path) -> Iterator[float]:
    """The CPU limits of this process's control groups and their parents, in versions 2 and 1."""
    for line in membership.read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        for parent in (Path(group), *Path(group).parents):
            folder = root / controllers / parent.relative_to("/")
            names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            with suppress(OSError, ValueError):  # No file, or the quota is "max".
                words = " ".join((folder / name).read_text() for name in names).split()
                if (share := int(words[0]) / int(words[1])) > 0:
                    yield share


def allowed_cores() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def usable_cpus(
    membership: Path = Path("/proc/self/cgroup"),
    root: Path = Path("/sys/fs/cgroup"),
    cores: int | None = None,
) -> int:
    quotas = list(_quotas(membership, root)) if membership.exists() else []
    return max(int(min([cores or len(allowed_cores()), *quotas])), 1)


def visible_gpus() -> list[str]:
    """As CUDA names them. Asking CUDA itself would make this process unsafe to fork."""
    if (listed := os.environ.get(VISIBLE_GPUS)) is not None:
        names = [name.strip() for name in listed.split(",")]
        # CUDA ignores everything from the first invalid entry on.
        valid = [name.isdigit() or name.startswith(("GPU-", "MIG-")) for name in names]
        return names[: valid.index(False)] if False in valid else names
    import shutil

    if shutil.which("nvidia-smi") is None:
        return []
    import subprocess

    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=60)
    count = sum(line.startswith("GPU ") for line in listing.stdout.splitlines())
    return [str(index) for index in range(count)]


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        port: int = probe.getsockname()[1]
    return port


def interfaces() -> dict[str, str]:
    """The name of the network interface that has each IPv4 address."""
    import psutil

    is_up = {name for name, facts in psutil.net_if_stats().items() if facts.isup}
    everything = ((name, own) for name, all_own in psutil.net_if_addrs().items() for own in all_own)
    return {
        own.address: name
        for name, own in everything
        if own.family == socket.AF_INET and name in is_up
    }


def own_address() -> str:
    """That by which other machines reach this one."""
    known = interfaces()
    if chosen := os.environ.get(INTERFACE, "").split(",")[0]:
        if chosen not in known.values():
            raise ValueError(
                f"{INTERFACE}={chosen}, but no such interface has an IPv4 address here"
            )
        return next(address for address, name in known.items() if name == chosen)
    outward = [address for address in known if not address.startswith("127.")]
    with suppress(OSError):
        if len(outward) > 1 and (named := socket.gethostbyname(socket.gethostname())) in outward:
            return named
    return next(iter(outward), LOOPBACK)


def variables_set_here() -> dict[bytes, bytes]:
    """Those that this program has set or changed. The others belong to its machine."""
    import psutil

    if "PATH" not in (at_start := psutil.Process().environ()):  # A library has written over them.
        return {}
    changed = (item for item in os.environ.items() if at_start.get(item[0]) != item[1])
    return {os.fsencode(k): os.fsencode(v) for k, v in changed if not k.startswith("RAY_")}
