import os
import tarfile
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem

from budwood.checkpoints.remote import RemoteStorage
from budwood.errors import StorageError

needs_async_wrapper = pytest.mark.skipif(
    "asyncwrapper" not in fsspec.available_protocols(), reason="this fsspec is too old for the test"
)


@pytest.fixture
def storage(tmp_path):
    remote = RemoteStorage(str(tmp_path / "store"))
    remote.create()
    Path("sent/c1/empty").mkdir(parents=True)
    Path("sent/c1/run.sh").write_bytes(bytes(range(256)) * 100)
    Path("sent/c1/run.sh").chmod(0o755)
    remote.put(Path("sent/c1"))
    return remote


def test_a_checkpoint_comes_back_whole(storage):
    assert storage.get(Path("c1"))
    assert Path("c1/empty").is_dir()
    assert Path("c1/run.sh").read_bytes() == Path("sent/c1/run.sh").read_bytes()
    assert os.access("c1/run.sh", os.X_OK)


def test_a_removal_names_the_checkpoints_that_are_gone(storage):
    Path("store/c3.tar/in the way").mkdir(parents=True)
    assert storage.remove(["c1", "c2", "c3"]) == ["c1", "c2"]
    assert storage.ids() == ["c3"]


@pytest.mark.parametrize("folder", ["run2", "run[1]"])
@pytest.mark.leaves_threads
@needs_async_wrapper
def test_a_removal_in_bulk_leaves_other_runs_alone(tmp_path, folder):
    for name in (folder, "run1"):
        Path(name).mkdir()
        Path(name, "c1.tar").touch()
    ours = RemoteStorage(f"asyncwrapper::file://{tmp_path}/{folder}")  # As object stores are.
    assert ours.remove(["c1", "missing"]) == ["c1", "missing"]
    assert not Path(folder, "c1.tar").exists()
    assert Path("run1/c1.tar").exists()


@pytest.mark.leaves_threads
@needs_async_wrapper
def test_setting_a_checkpoint_aside_leaves_other_runs_alone(tmp_path):
    for name in ("run[1]", "run1"):
        Path(name).mkdir()
        Path(name, "c1.tar").write_text(name)
    RemoteStorage(f"asyncwrapper::file://{tmp_path}/run[1]").set_aside("c1", "old")
    assert Path("run[1]/set-aside/old.tar").read_text() == "run[1]"
    assert not Path("run[1]/c1.tar").exists()
    assert Path("run1/c1.tar").exists()


def test_a_bucket_is_never_created(monkeypatch):
    """As on S3, making a folder here would make its bucket too."""
    monkeypatch.setattr("fsspec.url_to_fs", lambda url: (LocalFileSystem(), url))
    Path("bucket").mkdir()
    RemoteStorage("bucket/runs/first").create()
    with pytest.raises(StorageError, match="there is no bucket 'bukcet'"):
        RemoteStorage("bukcet/runs/first").create()
    assert os.listdir() == ["bucket"]


def test_an_archive_that_is_cut_short_counts_as_missing(storage):
    os.truncate("store/c1.tar", 20_000)
    assert not storage.get(Path("c1"))
    assert sorted(os.listdir()) == ["sent", "store"]


@pytest.mark.parametrize(
    ("name", "kind"),
    [("../outside", tarfile.REGTYPE), ("{}/outside", tarfile.REGTYPE), ("link", tarfile.SYMTYPE)],
)
def test_an_archive_writes_nothing_outside_its_checkpoint(storage, tmp_path, name, kind):
    member = tarfile.TarInfo(name.format(tmp_path))
    member.type = kind
    member.linkname = ".."
    with tarfile.open("store/c1.tar", "a") as tar:
        tar.addfile(member)
    assert not storage.get(Path("c1"))
    assert sorted(os.listdir()) == ["sent", "store"]
