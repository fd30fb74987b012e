"""Keeping the result of each search in a file, so that hours of the peers' time are spent once."""

import re
import zlib
from pathlib import Path

import numpy as np

import budwood

_DECIDING = ("core/*.py", "search/*.py", "schedule/*.py", "surrogates/*.py")


class Results:
    def __init__(self, folder, sources=_DECIDING):
        """Budwood's results are kept only for as long as the files in `sources` stay the same."""
        self._folder = Path(folder)
        package = Path(budwood.__file__).parent
        files = sorted(file for pattern in sources for file in package.glob(pattern))
        self._version = f"{zlib.crc32(b''.join(map(Path.read_bytes, files))):08x}"

    def get(self, tool, key, compute):
        """What `compute` gives, as an array. It is called only if no file has the answer."""
        if tool.startswith("Budwood"):
            tool += f" {self._version}"
        path = self._folder.joinpath(
            *(re.sub(r"\W+", "-", name) for name in (tool, f"{key}"[1:-1].strip("'")))
        )
        path = path.with_suffix(".npy")
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            np.save(partial := path.with_suffix(".partial.npy"), np.array(compute(), float))
            partial.rename(path)
        return np.load(path)
