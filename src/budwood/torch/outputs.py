"""Files that other programs read: predictions, and a model for plain torch."""

from __future__ import annotations

import os
import socket
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from budwood.checkpoints.checkpoint import read_state
from budwood.data.sources import Collate, Source
from budwood.errors import did_you_mean
from budwood.files import AnyPath, StagedPath, write_atomically
from budwood.torch import evaluation
from budwood.torch.embedding import for_plain_torch
from budwood.torch.packing import to_array


def _target(path: AnyPath) -> Path:
    """Return the absolute path of an output file, and make its folder."""
    final = Path(path).expanduser().absolute()
    if final.is_dir():
        raise IsADirectoryError(f"{final} is a folder; name a file")
    final.parent.mkdir(parents=True, exist_ok=True)
    return final


def _holds(path: Path, start: int, size: int, checksum: int) -> bool:
    with suppress(FileNotFoundError), open(path, "rb") as file:
        return zlib.crc32(os.pread(file.fileno(), size, start)) == checksum
    return False


def predict(
    model: Any,
    outputs: Callable[[Any], Any],
    data: Any,
    path: AnyPath,
    *,
    batch_size: int = 512,
    collate: Collate | None = None,
) -> None:
    """Write `outputs(batch)` for all of `data` to the `.npy` file `path`, in the data's order.

    `outputs` returns a tensor with a row for each sample. The workers share the data, as in
    `evaluate`, and each writes its own rows, so they need not fit into memory.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     predict(torch.nn.Identity(), lambda x: 2 * x, torch.arange(3), f"{folder}/out.npy")
    ...     np.load(f"{folder}/out.npy")
    array([0, 2, 4])
    """
    if Path(path).suffix != ".npy":
        raise ValueError(f"predict writes a .npy file, so the path must end in that: {str(path)!r}")
    source = Source(data, collate)
    final = _target(path)
    staged = StagedPath.beside(final)
    here = socket.gethostname(), str(final)

    def write(batch: Any, ids: range) -> tuple[Any, ...]:
        given = outputs(batch)
        if not torch.is_tensor(given) or given.shape[:1] != (len(ids),):
            what = tuple(given.shape) if torch.is_tensor(given) else type(given).__name__
            raise TypeError(f"outputs must return a tensor with {len(ids)} rows, not {what}")
        rows = to_array(given)
        shape = (source.length, *rows.shape[1:])
        header = {"descr": rows.dtype.str, "fortran_order": False, "shape": shape}
        # Every worker writes the same header and length, so none has to be the first.
        with open(os.open(staged.path, os.O_RDWR | os.O_CREAT, 0o666), "r+b") as file:
            np.lib.format.write_array_header_1_0(file, header)
            file.truncate(file.tell() + source.length * rows[:1].nbytes)
            start = file.seek(ids.start * rows[:1].nbytes, os.SEEK_CUR)
            file.write(data := rows.tobytes())
        return (rows.dtype.name, *shape[1:]), here, (start, len(data), zlib.crc32(data))

    def finish(written: list[Any]) -> None:
        if len(forms := {form for form, _, _ in written}) > 1:
            raise ValueError(f"the rows of outputs must be alike, but are {sorted(forms)[:3]}")
        samples = {place: sample for _, place, sample in written if place != here}
        if not all(_holds(staged.path, *own) or _holds(final, *own) for own in samples.values()):
            raise ValueError(
                f"workers on several hosts each wrote a part of {final}, but to different disks: "
                "give predict a path on a file system that they share"
            )
        with suppress(FileNotFoundError):  # Another worker has done it.
            staged.publish(final)

    evaluation.run("predict", evaluation.scorer_for(model, source, batch_size, write, finish))


def export(checkpoint: AnyPath, path: AnyPath, *, name: str = "model") -> None:
    """Write the state dict that a checkpoint has under `name` to a file for `torch.load`.

    Each `Embedding` becomes its sorted `ids` and their `weight`, with no optimizer state.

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
    values = read_state(Path(checkpoint).expanduser())[0]
    if not isinstance(values.get(name), Mapping):
        raise ValueError(
            f"the checkpoint has no state dict named {name!r}; it holds: {', '.join(values)}."
            + did_you_mean(name, values.keys() - {name}, 'name="{}"')
        )
    with write_atomically(_target(path)) as temporary:
        torch.save(for_plain_torch(values[name]), temporary)
