"""Which systems can fork, and what a process holds that its fork could not use.

Only Linux shows all of a process's threads and files. On macOS, a fork also crashes or hangs in any
of Apple's frameworks that its parent has used, such as Metal under torch's MPS or Accelerate under
numpy, and nothing shows whether the parent has. So a fork there only starts a new interpreter.
Windows cannot fork at all.
"""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from budwood.errors import BudwoodError

HAS_WORKER_PROCESSES = sys.platform != "win32"
"""Workers need `fork`, signals, process groups and Unix sockets."""
FORKS_CAN_RUN_ON = sys.platform == "linux"
"""Whether a fork may go on to run the user's code. The looks at threads and files need this."""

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
_STAT_FLAGS_INDEX = 6
"""The position of the flags among the fields that follow the name in a thread's `stat` file."""
_PF_EXITING = 4
"""The flag of a thread that has been joined already, but is not yet off the kernel's list."""


def require_worker_processes(feature: str, other_cure: str = "") -> None:
    """Raise if this system has no worker processes. `other_cure` continues the advice."""
    if not HAS_WORKER_PROCESSES:
        raise BudwoodError(
            f"{feature} needs worker processes, which Budwood cannot start on Windows. "
            f"Run it under WSL, the Windows Subsystem for Linux{other_cure}"
        )


def around_each_fork(before: Callable[[], None], after: Callable[[], None]) -> None:
    """Have `before` called ahead of each fork, and `after` in both processes that come of it."""
    if sys.platform != "win32":
        os.register_at_fork(before=before, after_in_parent=after, after_in_child=after)


def _open_files() -> dict[int, str]:
    """Returns the path of each open file, by its descriptor."""
    paths = {}
    for name in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            paths[int(name)] = os.readlink(f"/proc/self/fd/{name}")
    return paths


def holds_unshareable_file(own_socket: int | None) -> bool:
    """Returns whether a socket or a device is open here, other than `own_socket`."""
    open_files = _open_files()
    harmless = {path for number, path in open_files.items() if number in (0, 1, 2, own_socket)}
    others = set(open_files.values()) - harmless
    return any(path.startswith(_UNSHAREABLE_FILES) for path in others)


def has_unsafe_threads() -> bool:
    """Returns whether any other thread runs here, even a thread that Python does not know."""
    for thread_id in os.listdir("/proc/self/task"):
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


def unshare_read_positions() -> None:
    """Reopen the files that the parent was reading, or all its children would share one offset."""
    import fcntl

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
