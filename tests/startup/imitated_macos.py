"""Makes Linux behave towards Budwood as macOS does, in the ways that are known to matter.

The names of C functions are those of XNU, Apple's kernel, whose source shows each behaviour.
"""

import ctypes
import fcntl
import os
import resource
import select
import signal
import socket
import stat
import struct
from pathlib import Path

from imitation import changed, os_error, path_of, show_to_budwood

BUFFER_BYTES = 8192
F_FULLFSYNC = 51
OPEN_MAX = 10_240
_LONGEST_SOCKET_PATH = 103
_INT_MAX = 2**31 - 1
_real_fcntl = fcntl.fcntl
_sent_sockets = set()
"""The descriptors of the sockets that this process has sent to another."""


def _is_ready(sock, event):
    poller = select.poll()
    poller.register(sock, event)
    return any(events & event for _, events in poller.poll(0))


class Socket(socket.socket):
    """A socket with a small buffer, which refuses what a socket of macOS refuses."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        if self.family == socket.AF_UNIX:
            # Linux doubles the size that it is given.
            super().setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, BUFFER_BYTES // 2)

    def _check_path(self, address):
        if self.family == socket.AF_UNIX:
            if len(os.fsencode(address)) > _LONGEST_SOCKET_PATH:
                raise OSError("AF_UNIX path too long")
            if os.fsencode(address).startswith(b"\0"):  # There are no abstract sockets.
                raise os_error("ENOENT")

    def bind(self, address):
        self._check_path(address)
        super().bind(address)

    def connect(self, address):
        self._check_path(address)
        super().connect(address)

    def setsockopt(self, *arguments):
        if self.family == socket.AF_UNIX and _is_ready(self, select.POLLRDHUP):
            raise os_error("EINVAL")  # See `sosetoptlock`.
        super().setsockopt(*arguments)

    def send(self, data, flags=0):
        return self.sendmsg([data], (), flags)

    def sendmsg(self, pieces, rights=(), flags=0):
        pieces = list(pieces)
        if sum(memoryview(piece).nbytes for piece in pieces) > _INT_MAX:
            raise os_error("EINVAL")  # See `sosend`.
        if rights and not _is_ready(self, select.POLLOUT):
            raise os_error("EMSGSIZE")  # See `sosendcheck`, also for the flag that is ignored.
        count = super().sendmsg(pieces, rights, flags & ~socket.MSG_DONTWAIT)
        for _, _, packed in rights:
            for (descriptor,) in struct.iter_unpack("i", packed):
                if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                    _sent_sockets.add(descriptor)
        return count

    def recv_into(self, buffer, size=0, flags=0):
        if (size or memoryview(buffer).nbytes) > _INT_MAX:
            raise os_error("EINVAL")  # See `soreceive`.
        return super().recv_into(buffer, size, flags)

    def recvmsg(self, *arguments):
        received = super().recvmsg(*arguments)
        if received[2] & socket.MSG_CTRUNC:
            raise os_error("EMSGSIZE")  # See `unp_externalize`.
        return received

    def close(self):
        """`unp_gc` shuts the reading end of a socket that only an unread message refers to."""
        if self.fileno() in _sent_sockets and not _is_received(self):
            self.shutdown(socket.SHUT_RD)
        _sent_sockets.discard(self.fileno())
        super().close()


def _is_received(sock):
    """Returns whether a descendant of this process has the socket open."""
    import psutil

    name = path_of(sock.fileno())
    for process in psutil.Process().children(recursive=True):
        try:
            if any(os.readlink(link) == name for link in Path(f"/proc/{process.pid}/fd").iterdir()):
                return True
        except OSError:
            return True  # The process is changing, so nothing can be said.
    return False


class Libc:
    """The functions of the C library that Budwood may use on macOS. There is no `prctl`."""

    def __init__(self):
        self.fflush = ctypes.CDLL(None).fflush

    def proc_pid_rusage(self, pid, flavor, usage):
        try:
            _, resident, shared, *_ = Path(f"/proc/{pid}/statm").read_text().split()
        except OSError:
            return -1
        footprint = (int(resident) - int(shared)) * resource.getpagesize()
        # This is a `rusage_info_v0`, in which only `ri_phys_footprint` is filled in.
        usage.raw = struct.pack("16s10Q", b"", 0, 0, 0, 0, 0, 0, 0, footprint, 0, 0)
        return 0


def _fcntl(descriptor, command, *arguments):
    if command == F_FULLFSYNC:
        return os.fsync(descriptor)
    return _real_fcntl(descriptor, command, *arguments)


def _setrlimit(kind, limits):
    if kind == resource.RLIMIT_NOFILE and limits[0] > OPEN_MAX:
        raise ValueError("current limit exceeds maximum limit")
    resource.setrlimit(kind, limits)


def _list_folder(path="."):
    if str(path).startswith("/proc/"):
        raise os_error("ENOENT")
    return os.listdir(path)


def install():
    socket.socket = Socket
    fcntl.F_FULLFSYNC = F_FULLFSYNC
    fcntl.fcntl = _fcntl
    only_on_linux = "memfd_create sched_getaffinity sched_setaffinity fdatasync pipe2 eventfd"
    modules = {
        "ctypes": changed(ctypes, CDLL=lambda name: Libc() if name is None else ctypes.CDLL(name)),
        "fcntl": changed(fcntl, "F_SETSIG"),
        "os": changed(os, only_on_linux, listdir=_list_folder),
        "resource": changed(resource, "prlimit", setrlimit=_setrlimit),
        "select": changed(select, "epoll POLLRDHUP"),
        "signal": changed(signal, "SIGRTMIN SIGRTMAX SIGPWR"),
        "socket": changed(socket, "SO_PEERCRED TCP_KEEPIDLE TCP_USER_TIMEOUT TCP_QUICKACK"),
    }
    show_to_budwood("darwin", modules)
