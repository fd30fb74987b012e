"""Deciding whether this process can be forked.

A child has none of its parent's threads, so it hangs on the first lock or OpenMP pool that one of
them owned. It also cannot use a GPU driver or MPI that its parent has started, and would talk over
its parent's connections. A process that has none of these is safe.
"""

from __future__ import annotations

import ctypes
import fcntl
import os
import sys
import threading
import warnings
from contextlib import suppress
from pathlib import Path

from budwood.backends.threads import loaded_pools

_SURVIVES_A_FORK = ("jemalloc_bg_thd",)  # The allocator that pyarrow brings has fork handlers.
_DEVICES = ("/dev/nvidia", "/dev/kfd", "/dev/dri", "/dev/accel", "/dev/infiniband")
_OMP_PAUSE_SOFT = 1
libc = ctypes.CDLL(None)


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with suppress(AttributeError, OSError, ValueError):
            stream.flush()  # type: ignore[union-attr]
    libc.fflush(None)


def _descriptors() -> dict[int, str]:
    found = {}
    for name in os.listdir("/proc/self/fd") if sys.platform == "linux" else ():
        with suppress(OSError):
            found[int(name)] = os.readlink(f"/proc/self/fd/{name}")
    return found


def _other_threads() -> list[str]:
    names = []
    for task in os.listdir("/proc/self/task") if sys.platform == "linux" else ():
        with suppress(OSError):
            fields = Path(f"/proc/self/task/{task}/stat").read_text()
            name, _, rest = fields.partition("(")[2].rpartition(")")
            exiting = int(rest.split()[6]) & 4  # Joined already, but not yet off the list.
            if int(task) != threading.get_native_id() and not exiting:
                names.append(name)
    return [name for name in names if name not in _SURVIVES_A_FORK]


def fork() -> int:
    flush_output()
    with warnings.catch_warnings():  # Python would warn of the threads that are known to be safe.
        warnings.simplefilter("ignore", DeprecationWarning)
        return os.fork()


def make_safe(own_socket: int = -1) -> bool:
    """Wind down the idle pools of numerical libraries, and say whether a fork is then safe."""
    torch = sys.modules.get("torch")
    if threading.active_count() > 1 or "mpi4py.MPI" in sys.modules:
        return False
    if torch is not None and torch.cuda.is_initialized():
        return False
    descriptors = _descriptors()
    ours = {descriptors.get(number) for number in (0, 1, 2, own_socket)}
    if any(
        t.startswith(("socket:", *_DEVICES)) for t in set(descriptors.values()) if t not in ours
    ):
        return False
    if not _other_threads():
        return True
    for pool in loaded_pools():
        # Each starts its threads again when it next needs them. OpenBLAS does this at every fork.
        if hasattr(pool.dynlib, "omp_pause_resource_all"):
            pool.dynlib.omp_pause_resource_all(_OMP_PAUSE_SOFT)
    if (pid := fork()) == 0:
        os._exit(0)
    with suppress(ChildProcessError):
        os.waitpid(pid, 0)
    return not _other_threads()


def unshare_read_positions() -> None:
    """Reopen the files that the parent was reading, or all its children would share one offset."""
    for number, target in _descriptors().items():
        with suppress(OSError):
            read_only = fcntl.fcntl(number, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
            if read_only and os.path.isfile(target):
                own = os.open(f"/proc/self/fd/{number}", os.O_RDONLY)
                os.lseek(own, os.lseek(number, 0, os.SEEK_CUR), os.SEEK_SET)
                os.dup2(own, number, inheritable=os.get_inheritable(number))
                os.close(own)
