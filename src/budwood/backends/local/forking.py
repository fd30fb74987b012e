"""Forking this process, and deciding whether that is safe.

A child has none of its parent's threads, so the child hangs on the first lock or OpenMP pool that
one of those threads owned. The child also cannot use a GPU driver or MPI that its parent has
started, and would talk over its parent's connections. A process with none of these is safe to fork.
"""

from __future__ import annotations

import ctypes
import fcntl
import os
import sys
import threading
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from budwood.backends.threads import loaded_pools

libc = ctypes.CDLL(None)

_FORK_SAFE_THREADS = ("jemalloc_bg_thd",)
"""The names of threads that do no harm. The allocator that pyarrow brings has fork handlers."""
_UNSHAREABLE_FILES = (
    "socket:",
    "/dev/nvidia",
    "/dev/kfd",
    "/dev/dri",
    "/dev/accel",
    "/dev/infiniband",
)
"""How the paths begin of the open files that a child cannot share with its parent."""
_OMP_PAUSE_SOFT = 1
_STAT_FLAGS_INDEX = 6
"""The position of the flags among the fields that follow the name in a thread's `stat` file."""
_PF_EXITING = 4
"""The flag of a thread that has been joined already, but is not yet off the kernel's list."""


def flush_output() -> None:
    """Flush the output buffers of Python and of C."""
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        try:  # This runs after every attempt, where `suppress` would show in a profile.
            stream.flush()  # type: ignore[union-attr]
        except (AttributeError, OSError, ValueError):  # The stream may be None, or closed.
            continue
    libc.fflush(None)


def fork() -> int:
    """Like `os.fork`, for a process whose threads are known to be safe."""
    flush_output()  # The child would otherwise print the buffered output a second time.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # Python warns of any thread at all.
        return os.fork()


def run_and_exit(main: Callable[[], None]) -> NoReturn:
    """Call `main` and exit, as a forked process must never return into the code of its parent."""
    exit_code = 1
    try:
        main()
        exit_code = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(exit_code)


def make_safe(own_socket: int | None = None) -> bool:
    """Stop the idle threads of numerical libraries. Returns whether forking is then safe.

    `own_socket` is the descriptor of a socket that the caller will close in the child.
    """
    if threading.active_count() > 1 or "mpi4py.MPI" in sys.modules:
        return False
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_initialized():
        return False
    if _holds_unshareable_file(own_socket):
        return False
    if not _has_unsafe_threads():
        return True
    _stop_pool_threads()
    return not _has_unsafe_threads()


def _list_proc(name: str) -> list[str]:
    """Returns the entries of a folder in /proc/self, which only Linux has."""
    return os.listdir(f"/proc/self/{name}") if sys.platform == "linux" else []


def _open_files() -> dict[int, str]:
    """Returns the path of each open file, by its descriptor."""
    paths = {}
    for name in _list_proc("fd"):
        with suppress(OSError):
            paths[int(name)] = os.readlink(f"/proc/self/fd/{name}")
    return paths


def _holds_unshareable_file(own_socket: int | None) -> bool:
    open_files = _open_files()
    harmless = {path for number, path in open_files.items() if number in (0, 1, 2, own_socket)}
    others = set(open_files.values()) - harmless
    return any(path.startswith(_UNSHAREABLE_FILES) for path in others)


def _has_unsafe_threads() -> bool:
    """Returns whether any other thread runs here, even a thread that Python does not know."""
    for thread_id in _list_proc("task"):
        if int(thread_id) == threading.get_native_id():
            continue
        try:
            stat = Path(f"/proc/self/task/{thread_id}/stat").read_text()
        except OSError:
            continue
        # The line is "id (name) fields...", and the name may itself hold brackets.
        _, _, after_id = stat.partition("(")
        name, _, fields = after_id.rpartition(")")
        flags = int(fields.split()[_STAT_FLAGS_INDEX])
        if name not in _FORK_SAFE_THREADS and not flags & _PF_EXITING:
            return True
    return False


def _stop_pool_threads() -> None:
    """Stop the threads of OpenMP and OpenBLAS. Each starts them again when it next needs them."""
    for pool in loaded_pools():
        if hasattr(pool.dynlib, "omp_pause_resource_all"):
            pool.dynlib.omp_pause_resource_all(_OMP_PAUSE_SOFT)
        if hasattr(pool.dynlib, "blas_thread_shutdown_"):
            pool.dynlib.blas_thread_shutdown_()
    if not _has_unsafe_threads():
        return
    # Some builds of OpenBLAS hide that function, but all call it at every fork. So this forks a
    # child that does nothing, which takes tens of milliseconds in a large process.
    pid = fork()
    if pid == 0:
        os._exit(0)
    with suppress(ChildProcessError):
        os.waitpid(pid, 0)


def unshare_read_positions() -> None:
    """Reopen the files that the parent was reading, or all its children would share one offset."""
    for descriptor, path in _open_files().items():
        with suppress(OSError):
            access_mode = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE
            if access_mode == os.O_RDONLY and os.path.isfile(path):
                _reopen(descriptor)


def _reopen(descriptor: int) -> None:
    offset = os.lseek(descriptor, 0, os.SEEK_CUR)
    reopened = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
    os.lseek(reopened, offset, os.SEEK_SET)
    os.dup2(reopened, descriptor, inheritable=os.get_inheritable(descriptor))
    os.close(reopened)
