"""Keeping the result of each search in a file, so that hours of the peers' time are spent once."""

import re
import zlib
from pathlib import Path

import numpy as np

import budwood

SEARCH_SOURCES = ("core/**/*.py", "search/*.py", "schedule/*.py", "surrogates/*.py")


class Results:
    """A cache of results on disk, with a folder for each tool.

    Budwood's results are used only for as long as its files that match `sources` stay the same.
    """

    def __init__(self, folder, sources=SEARCH_SOURCES):
        self._folder = Path(folder)
        package = Path(budwood.__file__).parent
        files = sorted(file for pattern in sources for file in package.glob(pattern))
        source_code = b"".join(file.read_bytes() for file in files)
        self._version = f"{zlib.crc32(source_code):08x}"

    def get(self, tool, key, compute):
        """Return the array for the tuple `key`. `compute` is called only if no file has it."""
        if tool.startswith("Budwood"):
            tool += f" {self._version}"
        key_text = str(key)[1:-1].strip("'")
        path = self._folder / _file_name(tool) / f"{_file_name(key_text)}.npy"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            partial = path.with_suffix(".partial.npy")
            np.save(partial, np.array(compute(), float))
            partial.rename(path)
        return np.load(path)


def _file_name(text):
    return re.sub(r"\W+", "-", text)
