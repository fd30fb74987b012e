"""Forking this process, and deciding whether that is safe.

A child has none of its parent's threads, so the child hangs on the first lock or OpenMP pool that
one of those threads owned. The child also cannot use a GPU driver or MPI that its parent has
started, and would talk over its parent's connections. A process with none of these is safe to fork,
on a system that can show this.
"""

from __future__ import annotations

import os
import sys
import threading
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from budwood.backends.threads import loaded_pools
from budwood.system import forks
from budwood.system.libc import libc

_OMP_PAUSE_SOFT = 1


def flush_output() -> None:
    """Flush the output buffers of Python and of C."""
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        try:  # This runs after every attempt, where `suppress` would show in a profile.
            stream.flush()  # type: ignore[union-attr]
        except (AttributeError, OSError, ValueError):  # The stream may be None, or closed.
            continue
    libc().fflush(None)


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
    if not forks.FORKS_CAN_RUN_ON:
        return False
    if threading.active_count() > 1 or "mpi4py.MPI" in sys.modules:
        return False
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_initialized():
        return False
    if forks.holds_unshareable_file(own_socket):
        return False
    if not forks.has_unsafe_threads():
        return True
    _stop_pool_threads()
    return not forks.has_unsafe_threads()


def _stop_pool_threads() -> None:
    """Stop the threads of OpenMP and OpenBLAS. Each starts them again when it next needs them."""
    for pool in loaded_pools():
        if hasattr(pool.dynlib, "omp_pause_resource_all"):
            pool.dynlib.omp_pause_resource_all(_OMP_PAUSE_SOFT)
        if hasattr(pool.dynlib, "blas_thread_shutdown_"):
            pool.dynlib.blas_thread_shutdown_()
    if not forks.has_unsafe_threads():
        return
    # Some builds of OpenBLAS hide that function, but all call it at every fork. So this forks a
    # child that does nothing, which takes tens of milliseconds in a large process.
    pid = fork()
    if pid == 0:
        os._exit(0)
    with suppress(ChildProcessError):
        os.waitpid(pid, 0)
