"""The cores that this process may use. Only Linux limits them, by affinity and control groups."""

from __future__ import annotations

import os
import sys
from collections.abc import Collection, Iterator
from pathlib import Path

_CGROUP_V1_QUOTA_FILES = ("cpu.cfs_quota_us", "cpu.cfs_period_us")
_CGROUP_V2_QUOTA_FILES = ("cpu.max",)


def _read_cpu_quota(folder: Path, file_names: tuple[str, ...]) -> float | None:
    """Returns how many cores a control group may use, or None if the group sets no limit."""
    try:
        text = " ".join((folder / name).read_text() for name in file_names)
        quota, period = map(int, text.split())
    except (OSError, ValueError):  # The file is missing, or the quota is "max".
        return None
    return quota / period if quota > 0 else None


def _cpu_quotas(cgroup_list: Path, cgroup_root: Path) -> Iterator[float]:
    """Yield the limits on cores of this process's control groups and of their parents."""
    if not cgroup_list.exists():
        return
    for line in cgroup_list.read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:
            file_names: tuple[str, ...] = _CGROUP_V2_QUOTA_FILES
        elif "cpu" in controllers.split(","):
            file_names = _CGROUP_V1_QUOTA_FILES
        else:
            continue
        for ancestor in (Path(group), *Path(group).parents):
            folder = cgroup_root / controllers / ancestor.relative_to("/")
            if (quota := _read_cpu_quota(folder, file_names)) is not None:
                yield quota


def allowed_cores() -> set[int]:
    """Returns the numbers of the cores that this process may run on."""
    if sys.platform == "linux":
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def usable_cpus(
    cgroup_list: Path = Path("/proc/self/cgroup"),
    cgroup_root: Path = Path("/sys/fs/cgroup"),
    cores: int | None = None,
) -> int:
    """Returns how many cores' worth of time the control groups allow, out of `cores`.

    By default, `cores` is the number of cores that this process may run on.
    """
    if not cores:
        cores = len(allowed_cores())
    lowest_limit = min([cores, *_cpu_quotas(cgroup_list, cgroup_root)])
    return max(int(lowest_limit), 1)


def keep_to(cores: Collection[int]) -> None:
    """Run this process, and those that it starts, only on these cores, if the system can."""
    if sys.platform == "linux":
        os.sched_setaffinity(0, cores)
