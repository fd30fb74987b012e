"""A real ext4 file system in a file, whose power can be cut. It needs root and a loop device."""

import ctypes
import fcntl
import os
import struct
import subprocess
from functools import cache
from pathlib import Path

# These three constants have the names and the values of Linux's headers.
_EXT4_IOC_SHUTDOWN = 0x8004587D
_EXT4_GOING_FLAGS_NOLOGFLUSH = 2
_CLONE_NEWNS = 0x20000

_IMAGE_BYTES = 4 << 30


class NoDisk(Exception):
    """This machine cannot give the process a disk of its own."""


def _run(*command):
    subprocess.run(command, check=True, capture_output=True)


@cache
def _keep_mounts_private():
    """Enter a mount namespace, so that the disk goes away with this process and its children."""
    if ctypes.CDLL(None).unshare(_CLONE_NEWNS) != 0:
        raise NoDisk("a private mount namespace needs root")
    _run("mount", "--make-rprivate", "/")


class Disk:
    """A file system at `folder`/disk, which only this process and its children see."""

    def __init__(self, folder):
        self.path = Path(folder, "disk").absolute()
        self._image = Path(folder, "disk.img").absolute()
        self.path.mkdir()
        with open(self._image, "wb") as image:
            image.truncate(_IMAGE_BYTES)
        try:
            _keep_mounts_private()
            _run("mkfs.ext4", "-q", "-b", "4096", "-E", "lazy_journal_init=1", self._image)
            self._mount()
        except (OSError, subprocess.CalledProcessError) as error:
            raise NoDisk(f"cannot mount a file system from a file: {error}") from None

    def _mount(self):
        _run("mount", "-o", "loop,noinit_itable", self._image, self.path)

    def cut_power(self):
        """Drop all that was not synced, and mount the disk again. No process may be using it."""
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            fcntl.ioctl(
                descriptor, _EXT4_IOC_SHUTDOWN, struct.pack("I", _EXT4_GOING_FLAGS_NOLOGFLUSH)
            )
        finally:
            os.close(descriptor)
        _run("umount", self.path)
        self._mount()

    def close(self):
        _run("umount", "--lazy", self.path)
        self._image.unlink()
