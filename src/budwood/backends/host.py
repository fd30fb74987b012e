"""What this process may use of its machine."""

from __future__ import annotations

import os
import socket
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"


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


def usable_cpus(
    membership: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")
) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = list(_quotas(membership, root)) if membership.exists() else []
    return max(int(min([cores or 1, *quotas])), 1)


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
        probe.bind(("127.0.0.1", 0))
        port: int = probe.getsockname()[1]
    return port
