"""File systems differ too, on any system."""

import errno
import os
import stat

import pytest

from budwood import files


def test_a_folder_that_cannot_be_synced_is_no_error_but_such_a_file_is(tmp_path, monkeypatch):
    def refuse(descriptor):
        kind = "folder" if stat.S_ISDIR(os.fstat(descriptor).st_mode) else "file"
        raise OSError(errno.EINVAL, f"cannot sync a {kind}")

    monkeypatch.setattr(os, "fsync", refuse)
    files.sync_tree(tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="cannot sync a file"):
        files.sync_tree(tmp_path)
