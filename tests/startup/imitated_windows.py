"""Makes Linux behave towards Budwood as Windows does, in the ways that are known to matter.

Paths keep their form, so the tests of drive letters and backslashes use `PureWindowsPath`.
"""

import builtins
import fcntl
import io
import mimetypes
import os
import select
import signal
import socket
import sys
import time
from contextlib import suppress
from types import SimpleNamespace

from imitation import changed, os_error, path_of, show_to_budwood

_CLOCK_TICK = 1 / 64
"""Before Python 3.13, the clocks of Windows move on in steps of so many seconds."""
_MISSING_FROM_OS = """
    fork register_at_fork setsid killpg getpgid getuid pread pwrite memfd_create fdatasync uname
    sched_getaffinity sched_setaffinity sched_yield environb sysconf statvfs
    O_DIRECTORY O_NONBLOCK O_CLOEXEC O_ASYNC WNOHANG
"""
_MISSING_FROM_SIGNAL = """
    SIGKILL SIGHUP SIGALRM SIGUSR1 SIGUSR2 SIGCHLD SIGSTOP SIGCONT SIGPIPE SIGRTMIN
    alarm setitimer pthread_sigmask
"""
_real_open = open


def _open(file, mode="r", buffering=-1, encoding=None, errors=None, newline=None, *rest, **options):
    if "b" not in mode:
        if encoding in (None, "locale"):
            encoding = "cp1252"
        if newline is None and "r" not in mode:
            newline = "\r\n"
    return _real_open(file, mode, buffering, encoding, errors, newline, *rest, **options)


def _open_descriptor(path, flags, *arguments):
    if os.path.isdir(path):
        raise os_error("EACCES")
    return os.open(path, flags, *arguments)


def _fsync(descriptor):
    if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
        raise os_error("EBADF")
    os.fsync(descriptor)


def _require_closed(path):
    """Raise if this process has the file open, or any file in the folder. A map holds a file."""
    path = os.path.realpath(path)
    for descriptor in os.listdir("/proc/self/fd"):
        try:
            open_path = path_of(descriptor)
        except OSError:
            continue
        if f"{open_path}/".startswith(f"{path}/") and os.path.isfile(open_path):
            raise PermissionError(13, "The file is being used by another process", path)


def _refusing_open_files(function):
    def call(*paths, **options):
        folder = "" if options.get("dir_fd") is None else path_of(options["dir_fd"])
        for path in paths:
            _require_closed(os.path.join(folder, os.fsdecode(path)))
        if function.__name__ == "rename" and os.path.lexists(paths[1]):
            raise os_error("EEXIST")
        return function(*paths, **options)

    return call


def _symlink(*arguments, **options):
    raise OSError(22, "A required privilege is not held by the client")


def _kill(pid, number):
    """Any signal kills, even 0."""
    os.kill(pid, signal.SIGKILL)


def _locking(descriptor, mode, size):
    try:
        fcntl.lockf(descriptor, mode, size)
    except BlockingIOError:
        raise os_error("EACCES") from None


def _coarse(clock):
    return lambda: clock() // _CLOCK_TICK * _CLOCK_TICK


def install():
    builtins.open = _open
    io.open = _open
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError):
            stream.reconfigure(encoding="cp1252", errors=stream.errors, newline="\r\n")
    for name in ("unlink", "remove", "rename", "replace"):
        setattr(os, name, _refusing_open_files(getattr(os, name)))
    os.symlink = _symlink
    mimetypes.add_type("text/plain", ".js")  # Some installers put this into the registry.
    modules = {
        "fcntl": None,
        "pwd": None,
        "resource": None,
        "termios": None,
        "msvcrt": SimpleNamespace(
            locking=_locking, LK_NBLCK=fcntl.LOCK_EX | fcntl.LOCK_NB, LK_UNLCK=fcntl.LOCK_UN
        ),
        "os": changed(os, _MISSING_FROM_OS, open=_open_descriptor, fsync=_fsync, kill=_kill),
        "select": changed(select, "poll epoll POLLIN POLLOUT POLLHUP"),
        "signal": changed(signal, _MISSING_FROM_SIGNAL, SIGBREAK=signal.SIGQUIT),
        "socket": changed(socket, "AF_UNIX MSG_DONTWAIT MSG_NOSIGNAL SCM_RIGHTS send_fds recv_fds"),
        "time": changed(time, monotonic=_coarse(time.monotonic), time=_coarse(time.time)),
    }
    show_to_budwood("win32", modules)
