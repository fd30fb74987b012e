"""What `sync_tensorboard=True` does: each scalar that is written for TensorBoard goes to the trial.

PyTorch's `SummaryWriter` and tensorboardX both write through a class named `EventFileWriter`.
"""

from __future__ import annotations

import importlib
import os
from typing import Any

from . import _send

_WRITER_MODULES = ("tensorboard.summary.writer.event_file_writer", "tensorboardX.event_file_writer")

_patched_classes: set[Any] = set()
_root_folders: list[str] = []
_folders: set[str] = set()
_prefix_of_folder: dict[str, str] = {}


def patch(*arguments: Any, root_logdir: str = "", **options: Any) -> None:
    if root_logdir:
        _root_folders.append(os.path.abspath(root_logdir))
    for name in _WRITER_MODULES:
        try:
            writer_class = importlib.import_module(name).EventFileWriter
        except ImportError:
            continue
        if writer_class not in _patched_classes:
            _patched_classes.add(writer_class)
            _listen_to(writer_class)


def unpatch() -> None:
    """Scripts call this so that they can patch again, which is always allowed here."""


def _listen_to(writer_class: Any) -> None:
    open_writer = writer_class.__init__
    write_event = writer_class.add_event

    def __init__(self: Any, *arguments: Any, **options: Any) -> None:
        open_writer(self, *arguments, **options)
        _folders.add(os.path.abspath(self.get_logdir()))

    def add_event(self: Any, event: Any) -> None:
        write_event(self, event)
        for value in event.summary.value:
            if value.HasField("simple_value"):
                number = value.simple_value
            elif value.metadata.plugin_data.plugin_name == "scalars":
                (number,) = value.tensor.float_val or value.tensor.double_val
            else:
                continue
            _send("tensorboard", {_prefix(self.get_logdir()) + value.tag: number})

    writer_class.__init__ = __init__
    writer_class.add_event = add_event


def _prefix(folder: str) -> str:
    """Returns "val/" for the folder "logs/val" beside "logs/train". A prefix never changes."""
    folder = os.path.abspath(folder)
    if folder not in _prefix_of_folder:
        _folders.add(folder)
        root = os.path.commonpath([*_root_folders, *_folders])
        _prefix_of_folder[folder] = "" if folder == root else os.path.relpath(folder, root) + "/"
    return _prefix_of_folder[folder]
