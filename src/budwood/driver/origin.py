"""Taking the checkpoint of `start_from` into a run, which then no longer depends on its source."""

from __future__ import annotations

import os
import shutil
from hashlib import blake2b
from pathlib import Path

import msgspec

from budwood.checkpoints.manifest import MANIFEST, read_manifest
from budwood.files import write_atomically
from budwood.layout import Layout
from budwood.protocol.records import COPIED_IN, CheckpointRecord
from budwood.store.schema import storage_errors


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)  # Checkpoints never change, so they can share their bytes.
    except OSError:
        shutil.copy2(source, target)


class Origin:
    """The checkpoint that the user has given as `start_from`."""

    def __init__(self, start_from: object) -> None:
        if not isinstance(start_from, str | os.PathLike):
            raise TypeError(
                f"start_from must be a checkpoint or its path, not {type(start_from).__name__}; "
                "for example run.best.checkpoint"
            )
        self._source = source = Path(start_from).expanduser().absolute()
        if source.exists() and not (source / MANIFEST).exists():
            raise ValueError(
                f"start_from={str(source)!r} is not a checkpoint; "
                "for the best one of a run, pass bw.load(path).best.checkpoint"
            )
        manifest = read_manifest(source)
        # The id depends on the contents, so a continued run finds the copy that it has made.
        digest = blake2b(msgspec.json.encode(manifest), digest_size=6).hexdigest()
        self.record: CheckpointRecord = msgspec.structs.replace(
            manifest.record, id=COPIED_IN + digest, parts=()
        )
        self.seed = manifest.seed
        """The seed of the trial that wrote the checkpoint."""

    def copy_into(self, layout: Layout) -> None:
        target = layout.checkpoint(self.record.id)
        if not target.exists():
            with storage_errors(layout, "write to"), write_atomically(target) as temporary:
                shutil.copytree(self._source, temporary, copy_function=_link_or_copy)
