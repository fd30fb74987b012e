"""A run's checkpoints at an fsspec URL."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from budwood.errors import StorageError, needs
from budwood.files import PARTIAL, StagedPath, sync_file, sync_folder
from budwood.system.disk import flush_drive

if TYPE_CHECKING:
    from tarfile import TarFile

_MARK_FILE = "run"
"""The name of a small file that shows that the run's folder is really at the URL."""


class RemoteStorage:
    """Stores each checkpoint as one tar file, which counts only once its upload has ended."""

    def __init__(self, url: str) -> None:
        self._url = url
        with needs("remote", "checkpoint_url"):
            import fsspec
        with self._as_storage_error("use"):
            self._file_system, self._root = fsspec.url_to_fs(url)

    def create(self) -> None:
        """Make the run's folder at the URL, with its mark."""
        with self._as_storage_error("write"):
            self._make_folder(self._root)
            mark = f"{self._root}/{_MARK_FILE}"
            try:
                self._file_system.pipe_file(mark, b"The checkpoints of a Budwood run.\n")
            except FileNotFoundError as error:
                if not self._bucket:
                    raise
                problem = f"there is no bucket {self._bucket!r}: check its name, or create it"
                raise FileNotFoundError(problem) from error

    def require_mark(self) -> None:
        """Raise StorageError unless the mark that `create` wrote is there.

        Without this check, a disk that is not mounted would look as if it had lost the checkpoints.
        """
        with self._as_storage_error("read"), suppress(FileNotFoundError):
            self._file_system.cat_file(f"{self._root}/{_MARK_FILE}")
            return
        raise StorageError(
            f"the run's folder is not at {self._url}: that storage is not mounted, or is not the "
            "same for every host"
        )

    def put(self, folder: Path) -> None:
        """Upload the checkpoint in `folder`, and return once it would survive a power cut."""
        import tarfile

        archive = self._archive_path(folder.name)
        with self._as_storage_error("write"):
            with (
                self._file_system.open(archive, "wb") as file,
                tarfile.open(mode="w|", fileobj=file, dereference=True) as tar,
            ):
                tar.add(folder, ".")
            # An object store has synced by the time that it answers, but a mounted disk has not.
            if "file" in self._file_system.protocol:
                sync_file(Path(archive))
                sync_folder(Path(self._root))
                flush_drive(Path(self._root))

    def get(self, folder: Path) -> bool:
        """Download the checkpoint that `folder` is named for. Returns False if there is none."""
        import tarfile

        # Several processes may fetch the same checkpoint at once, so each has its own folder.
        staged = StagedPath(folder.with_name(f"{folder.name}.{os.urandom(4).hex()}{PARTIAL}"))
        with self._as_storage_error("fetch"):
            self._file_system.invalidate_cache()
            try:
                with (
                    self._file_system.open(self._archive_path(folder.name), "rb") as file,
                    tarfile.open(mode="r|", fileobj=file) as tar,
                ):
                    _unpack(tar, staged.path)
                if not folder.exists():
                    staged.publish(folder)
                return True
            except (FileNotFoundError, tarfile.TarError):
                pass  # An archive that is cut short counts as missing.
            finally:
                staged.discard()
        self.require_mark()
        return False

    def ids(self) -> list[str]:
        """Return the ids of the checkpoints that are at the URL."""
        with self._as_storage_error("list"):
            self._file_system.invalidate_cache()
            paths = self._file_system.ls(self._root, detail=False)
        names = [path.rpartition("/")[2] for path in paths]
        return [name.removesuffix(".tar") for name in names if name.endswith(".tar")]

    def set_aside(self, checkpoint_id: str, name: str) -> str:
        """Move a checkpoint to the folder `set-aside`, under a new name. Returns its new URL."""
        target = f"set-aside/{name}.tar"
        with self._as_storage_error("move"):
            self._make_folder(f"{self._root}/set-aside")
            paths = self._archive_path(checkpoint_id), f"{self._root}/{target}"
            if self._is_like_a_pattern:
                self._file_system.cp_file(*paths)
                self._file_system.rm_file(paths[0])
            else:
                self._file_system.mv(*paths)
        return f"{self._url}/{target}"

    def remove(self, checkpoint_ids: list[str]) -> list[str]:
        """Remove checkpoints, and return the ids of those that are gone."""
        if checkpoint_ids and self._removes_in_bulk:
            # An error does not say which checkpoint it is about, so each is then tried alone.
            with suppress(Exception):
                self._file_system.rm([self._archive_path(each) for each in checkpoint_ids])
                return checkpoint_ids
        return [each for each in checkpoint_ids if self._try_to_remove(each)]

    @property
    def _removes_in_bulk(self) -> bool:
        """An object store removes many files in one request. A large run needs that to keep up."""
        return bool(self._file_system.async_impl) and not self._is_like_a_pattern

    @property
    def _is_like_a_pattern(self) -> bool:
        """fsspec's `rm` and `mv` would expand such a path, and might match another run's files."""
        return any(character in self._root for character in "*?[")

    @property
    def _bucket(self) -> str:
        """The bucket or container of an object store. It is empty for an absolute path."""
        return str(self._root.partition("/")[0])

    def _try_to_remove(self, checkpoint_id: str) -> bool:
        try:
            self._file_system.rm_file(self._archive_path(checkpoint_id))
        except Exception as error:  # Each kind of storage has its own types.
            return isinstance(error, FileNotFoundError)
        return True

    def _archive_path(self, checkpoint_id: str) -> str:
        return f"{self._root}/{checkpoint_id}.tar"

    def _make_folder(self, path: str) -> None:
        """Make a folder, but never a bucket, which `makedirs` does on S3 and elsewhere.

        Credentials may allow no look at the bucket. So only the write that follows can fail.
        """
        with suppress(Exception):
            if not self._bucket or self._file_system.exists(self._bucket):
                self._file_system.makedirs(path, exist_ok=True)

    @contextmanager
    def _as_storage_error(self, action: str) -> Iterator[None]:
        """Turn any exception into a StorageError, as each kind of storage has its own types."""
        try:
            yield
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            message = f"cannot {action} the checkpoints at {self._url}: {cause}"
            raise StorageError(message) from error


def _unpack(tar: TarFile, folder: Path) -> None:
    """Unpack plain files and folders, which are all that `put` stores, and only into `folder`.

    tarfile's own filters would see to that, but Debian 12's Python 3.11.2 lacks them.
    """
    import shutil
    import tarfile

    for member in tar:
        name = Path(member.name)
        if name.is_absolute() or ".." in name.parts or not (member.isfile() or member.isdir()):
            raise tarfile.TarError(f"{member.name!r} cannot be part of a checkpoint")
        target = folder / name
        if member.isdir():
            target.mkdir(parents=True, exist_ok=True)
            continue
        source = tar.extractfile(member)
        assert source is not None
        with open(target, "wb") as file:
            shutil.copyfileobj(source, file)
        target.chmod(member.mode & 0o755 | 0o600)
        os.utime(target, (member.mtime, member.mtime))
