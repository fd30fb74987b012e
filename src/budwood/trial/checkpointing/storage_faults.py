"""Telling a fault of the storage from an error in the user's own handling of files."""

from __future__ import annotations

import errno
import shutil

from budwood.layout import Layout

DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EIO, errno.EFBIG)
_SYSTEM_FAULTS = (*DISK_FAULTS, errno.ESTALE, errno.EMFILE, errno.ENFILE)


def is_storage_fault(error: OSError, layout: Layout) -> bool:
    """Whether the storage is to blame for an error in writing or reading a checkpoint."""
    if isinstance(error, shutil.Error):  # Copying a folder gives one text for each failed file.
        return any(f"[Errno {number}]" in str(error) for number in _SYSTEM_FAULTS)
    is_about_a_checkpoint = str(error.filename).startswith(str(layout.checkpoints))
    return is_about_a_checkpoint or error.errno in _SYSTEM_FAULTS
