"""A real ext4 file system in a file, whose power can be cut. It needs root and a loop device."""

import ctypes
import fcntl
import os
import struct
import subprocess
from functools import cache
from pathlib import Path

_SHUT_DOWN, _WITHOUT_FLUSHING = 0x8004587D, 2
_NEW_MOUNTS = 0x20000
_SIZE = 4 << 30


class NoDisk(Exception):
    """This machine cannot give the process a disk of its own."""


def _run(*command):
    subprocess.run(command, check=True, capture_output=True)


@cache
def _keep_mounts_private():
    """The kernel then unmounts the disk when this process and its children are gone."""
    if ctypes.CDLL(None).unshare(_NEW_MOUNTS) != 0:
        raise NoDisk("a private mount namespace needs root")
    _run("mount", "--make-rprivate", "/")


class Disk:
    """It is mounted at `folder`/disk, where only this process and its children see it."""

    def __init__(self, folder):
        self.path = Path(folder, "disk").absolute()
        self._image = Path(folder, "disk.img").absolute()
        self.path.mkdir()
        with open(self._image, "wb") as image:
            image.truncate(_SIZE)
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
            fcntl.ioctl(descriptor, _SHUT_DOWN, struct.pack("I", _WITHOUT_FLUSHING))
        finally:
            os.close(descriptor)
        _run("umount", self.path)
        self._mount()

    def close(self):
        _run("umount", "--lazy", self.path)
        self._image.unlink()
