"""A run's checkpoints at an fsspec URL. Each is one tar file, which is there whole or not."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from budwood.errors import StorageError, needs
from budwood.files import PARTIAL, StagedPath, sync_file, sync_folder

_MARK = "run"


class RemoteStorage:
    def __init__(self, url: str) -> None:
        self._url = url
        with needs("remote", "checkpoint_url"):
            import fsspec
        with self._errors("use"):
            self._files, self._root = fsspec.url_to_fs(url)

    @contextmanager
    def _errors(self, doing: str) -> Iterator[None]:
        """Each kind of storage has its own exceptions."""
        try:
            yield
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise StorageError(f"cannot {doing} the checkpoints at {self._url}: {cause}") from error

    def _file(self, checkpoint_id: str) -> str:
        return f"{self._root}/{checkpoint_id}.tar"

    def create(self) -> None:
        with self._errors("write"):
            with suppress(OSError):  # An object store has no folders, and may forbid new buckets.
                self._files.makedirs(self._root, exist_ok=True)
            self._files.pipe_file(f"{self._root}/{_MARK}", b"The checkpoints of a Budwood run.\n")

    def require_mark(self) -> None:
        """Or a disk that is not mounted would pass for one that has lost the checkpoints."""
        with self._errors("read"), suppress(FileNotFoundError):
            self._files.cat_file(f"{self._root}/{_MARK}")
            return
        raise StorageError(
            f"the run's folder is not at {self._url}: that storage is not mounted, or is not the "
            "same for every host"
        )

    def put(self, folder: Path) -> None:
        import tarfile

        with (
            self._errors("write"),
            self._files.open(self._file(folder.name), "wb") as file,
            tarfile.open(mode="w|", fileobj=file, dereference=True) as tar,
        ):
            tar.add(folder, ".")
        if "file" in self._files.protocol:  # An object store has done this by the time it answers.
            with self._errors("write"):
                sync_file(Path(self._file(folder.name)))
                sync_folder(Path(self._root))

    def get(self, folder: Path) -> bool:
        """Returns whether there is a checkpoint of that name."""
        import tarfile

        staged = StagedPath(folder.with_name(f"{folder.name}.{os.urandom(4).hex()}{PARTIAL}"))
        with self._errors("fetch"):
            self._files.invalidate_cache()
            try:
                with (
                    self._files.open(self._file(folder.name), "rb") as file,
                    tarfile.open(mode="r|", fileobj=file) as tar,
                ):
                    tar.extractall(staged.path, filter="data")
                if not folder.exists():
                    staged.publish(folder)
                return True
            except (FileNotFoundError, tarfile.TarError):
                pass
            finally:
                staged.discard()
        self.require_mark()
        return False

    def ids(self) -> list[str]:
        with self._errors("list"):
            self._files.invalidate_cache()
            names = (path.rpartition("/")[2] for path in self._files.ls(self._root, detail=False))
            return [name.removesuffix(".tar") for name in names if name.endswith(".tar")]

    def set_aside(self, checkpoint_id: str, name: str) -> str:
        """Move a checkpoint out of the way, and give it a new name. Returns its new URL."""
        target = f"set-aside/{name}.tar"
        with self._errors("move"):
            with suppress(OSError):  # An object store has no folders.
                self._files.makedirs(f"{self._root}/set-aside", exist_ok=True)
            self._files.mv(self._file(checkpoint_id), f"{self._root}/{target}")
        return f"{self._url}/{target}"

    def remove(self, checkpoint_id: str) -> None:
        with self._errors("remove one of"), suppress(FileNotFoundError):
            self._files.rm_file(self._file(checkpoint_id))
