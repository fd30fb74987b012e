"""Files that other programs read: predictions, and a model for plain torch."""

from __future__ import annotations

import os
import socket
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from budwood.checkpoints.checkpoint import read_state
from budwood.data.sources import Collate, Source
from budwood.errors import did_you_mean
from budwood.files import AnyPath, StagedPath, write_atomically
from budwood.system.disk import open_or_create
from budwood.torch.embedding_state import for_plain_torch
from budwood.torch.inference import make_scorer, run_scorer
from budwood.torch.packing import to_array
from budwood.torch.program import check_program_arguments, save_program


def predict(
    model: Any,
    outputs: Callable[[Any], Any],
    data: Any,
    path: AnyPath,
    *,
    batch_size: int = 512,
    collate: Collate | None = None,
) -> None:
    """Write the model's outputs for all of the data to a `.npy` file, in the data's order.

    The workers share the data, as in `evaluate`. Each worker writes its own rows, so the outputs
    need not fit into memory.

    Args:
        outputs: A function that takes a batch of the data, and returns a tensor with a row for each
            sample.
        path: The file to write, whose name must end in `.npy`.
        batch_size: The number of samples in each call of `outputs`.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     predict(torch.nn.Identity(), lambda x: 2 * x, torch.arange(3), f"{folder}/out.npy")
    ...     np.load(f"{folder}/out.npy")
    array([0, 2, 4])
    """
    if Path(path).suffix != ".npy":
        raise ValueError(f"predict writes a .npy file, so the path must end in that: {str(path)!r}")
    source = Source(data, collate)
    file = _PredictionFile(_prepare_path(path), source.length)

    def write_batch(batch: Any, ids: range) -> _WrittenRows:
        rows = outputs(batch)
        if not torch.is_tensor(rows) or rows.shape[:1] != (len(ids),):
            what = tuple(rows.shape) if torch.is_tensor(rows) else type(rows).__name__
            raise TypeError(f"outputs must return a tensor with {len(ids)} rows, not {what}")
        return file.write(to_array(rows), first_row=ids.start)

    scorer = make_scorer(model, source, batch_size, score=write_batch, merge=file.finish)
    run_scorer("predict", scorer)


class _Location(NamedTuple):
    """The file that one worker writes to. Workers on other hosts may or may not share it."""

    host: str
    path: str


class _WrittenRows(NamedTuple):
    """A worker's account of one batch that it has written."""

    row_format: tuple[Any, ...]
    """The name of the dtype, followed by the shape of a row."""
    location: _Location
    offset: int
    size: int
    checksum: int

    def is_in(self, path: Path) -> bool:
        try:
            with open(path, "rb") as file:
                file.seek(self.offset)
                data = file.read(self.size)
        except FileNotFoundError:
            return False
        return zlib.crc32(data) == self.checksum


class _PredictionFile:
    """A `.npy` file that several workers write at once. It gets its name when it is complete."""

    def __init__(self, path: Path, row_count: int) -> None:
        self._path = path
        self._row_count = row_count
        self._staged = StagedPath.beside(path)
        self._location = _Location(socket.gethostname(), str(path))

    def write(self, rows: np.ndarray, first_row: int) -> _WrittenRows:
        row_shape = rows.shape[1:]
        row_bytes = rows[:1].nbytes
        shape = (self._row_count, *row_shape)
        header = {"descr": rows.dtype.str, "fortran_order": False, "shape": shape}
        data = rows.tobytes()
        # Every worker writes the same header and sets the same length, so none has to be the first.
        with open_or_create(self._staged.path) as file:
            np.lib.format.write_array_header_1_0(file, header)
            file.truncate(file.tell() + self._row_count * row_bytes)
            offset = file.seek(first_row * row_bytes, os.SEEK_CUR)
            file.write(data)
        row_format = (rows.dtype.name, *row_shape)
        return _WrittenRows(row_format, self._location, offset, len(data), zlib.crc32(data))

    def finish(self, batches: list[_WrittenRows]) -> None:
        row_formats = {written.row_format for written in batches}
        if len(row_formats) > 1:
            examples = sorted(row_formats)[:3]
            raise ValueError(f"the rows of outputs must be alike, but are {examples}")
        self._require_shared_disk(batches)
        # The staged file is gone if another worker has published it.
        with suppress(FileNotFoundError):
            self._staged.publish(self._path)

    def _require_shared_disk(self, batches: list[_WrittenRows]) -> None:
        """Check that this worker can see one batch from each other location."""
        last_batches = {written.location: written for written in batches}
        last_batches.pop(self._location, None)
        for written in last_batches.values():
            if not (written.is_in(self._staged.path) or written.is_in(self._path)):
                raise ValueError(
                    f"workers on several hosts each wrote a part of {self._path}, but to different "
                    "disks: give predict a path on a file system that they share"
                )


def export(
    checkpoint: AnyPath,
    path: AnyPath,
    *,
    name: str = "model",
    model: Any = None,
    example: Any = None,
) -> None:
    """Write a model from a checkpoint to a file that plain torch can load.

    By default, the file holds a state dict for `torch.load`. Each `Embedding` becomes its sorted
    `ids` and their `weight`, with no optimizer state.

    With `model` and `example`, the file holds a whole program for `torch.export.load` instead. The
    program runs without Budwood and without the model's code, on batches of any size.

    Args:
        checkpoint: A `bw.Checkpoint`, or the path of one.
        path: The file to write.
        name: The name under which the model was given to `bw.steps`.
        model: A module that is built like the module that was trained. It is not changed.
        example: An input of the module for a batch of two or more samples: a tensor, a tuple of the
            module's arguments, or a dict if the module takes a dict.

    >>> import budwood as bw, tempfile
    >>> def train(config):
    ...     for _ in bw.steps(1, model=torch.nn.Linear(1, 1)):
    ...         pass
    >>> with tempfile.TemporaryDirectory() as path:
    ...     export(bw.train(train, path=path, quiet=True).best.checkpoint, f"{path}/model.pt")
    ...     list(torch.load(f"{path}/model.pt"))
    ['weight', 'bias']
    """
    if not isinstance(checkpoint, str | os.PathLike):
        raise TypeError(f"export takes a checkpoint or its path, not {type(checkpoint).__name__}")
    is_a_program = model is not None or example is not None or Path(path).suffix == ".pt2"
    if is_a_program:
        check_program_arguments(model, example, path)
    values = read_state(Path(checkpoint).expanduser()).values
    if not isinstance(values.get(name), Mapping):
        raise ValueError(
            f"the checkpoint has no state dict named {name!r}; it holds: {', '.join(values)}."
            + did_you_mean(name, values.keys() - {name}, 'name="{}"')
        )
    with write_atomically(_prepare_path(path)) as temporary:
        if is_a_program:
            save_program(model, values[name], example, temporary)
        else:
            torch.save(for_plain_torch(values[name]), temporary)


def _prepare_path(path: AnyPath) -> Path:
    """Returns the absolute path of an output file, and makes its folder."""
    absolute = Path(path).expanduser().absolute()
    if absolute.is_dir():
        raise IsADirectoryError(f"{absolute} is a folder; name a file")
    absolute.parent.mkdir(parents=True, exist_ok=True)
    return absolute
