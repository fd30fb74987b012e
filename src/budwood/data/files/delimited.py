"""CSV files. One scan checks every record, and notes where each block begins."""

from __future__ import annotations

import codecs
import csv
import io
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from budwood.data.files import blocks
from budwood.data.files.blocks import Columns, chosen
from budwood.data.files.cells import Column, is_a_number

if TYPE_CHECKING:
    import numpy as np

_DELIMITERS = "\t;,|"
_DECLARED = re.compile(r"sep=(.)\s*", re.IGNORECASE)
"""The first line by which Excel is told the delimiter."""
_OPEN_QUOTE = re.compile(r'(^|[\t;,|] *)"([^"]|"")*\Z')
_LONGEST_CELL = 1 << 24


def _records(lines: Iterable[str], delimiter: str, is_narrow: bool = False) -> Iterator[list[str]]:
    """Without blank lines, and empty rows. In a file of one column, "" is an empty cell."""
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    rows = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=True)
    return (
        row for row in rows if (any(row) and "".join(row).strip()) or (is_narrow and row == [""])
    )


class Csv:
    def __init__(self, path: Path, wanted: Columns) -> None:
        self._path, self._offset, self._line = path, 0, 0
        self.sizes: list[int] = []
        with open(path, encoding="utf-8", errors="surrogateescape", newline="") as file:
            try:
                self._scan(self._lines(file), wanted)
            except csv.Error as error:
                raise self._error(f"{error}; is a quotation mark missing?") from None
        for column in self._columns.values():
            column.settle(path)
        self.types = {name: self._columns[n].type for name, n in self._places.items()}

    def _error(self, text: str) -> ValueError:
        return ValueError(f"{self._path}, line {self._line}: {text}")

    def _lines(self, file: Iterable[str]) -> Iterator[str]:
        for line in file:
            self._line += 1
            try:
                self._offset += len(line) if line.isascii() else len(line.encode())
            except UnicodeEncodeError:
                raise self._error("the text is not UTF-8; save the file as CSV UTF-8") from None
            yield line.lstrip(codecs.BOM_UTF8.decode()) if self._line == 1 else line

    def _header(self, lines: Iterator[str]) -> list[str]:
        filled = (line for line in lines if line.strip(f"{_DELIMITERS} \r\n"))
        text = next(filled, "")
        if declared := _DECLARED.fullmatch(text):
            text = next(filled, "")
        while (
            text.count('"') % 2
            and _OPEN_QUOTE.search(text)
            and len(text) < _LONGEST_CELL
            and (more := next(lines, ""))
        ):
            text += more
        if "\0" in text:
            raise self._error("the text is not UTF-8; save the file as CSV UTF-8")
        bare = re.sub(r'"[^"]*"', "", text)
        self._delimiter = declared[1] if declared else max(_DELIMITERS, key=bare.count)
        self._delimiter = self._delimiter if declared or self._delimiter in bare else ","
        names = [name.strip() for name in next(_records([text], self._delimiter), [])]
        while names and not names[-1]:
            names.pop()
        if not names:
            raise ValueError(f"{self._path} is empty")
        return names

    def _scan(self, lines: Iterator[str], wanted: Columns) -> None:
        names = self._header(lines)
        for name in filter(is_a_number, () if wanted else names):
            raise self._error(
                f"the file must begin with the names of its columns, but has {name!r} there. "
                "If that is a name, list those that you want as columns=[...]"
            )
        self._is_narrow = len(names) == 1
        self._offsets, width, header = [self._offset], len(names), self._line
        rows: list[list[str]] = []
        numbers: list[int] = []
        for row in _records(lines, self._delimiter, self._is_narrow):
            if len(row) != width and (len(row) < width or "".join(row[width:]).strip()):
                raise self._error(
                    f"it has {len(row)} cells, but line {header} names {width} columns. Line "
                    f"{header} must be the header, and a cell with {self._delimiter!r} needs quotes"
                )
            if not (rows or self.sizes):
                self._choose(names, wanted)
            rows.append(row)
            numbers.append(self._line)
            size = self._offset - self._offsets[-1]
            if len(rows) >= blocks.BLOCK_RECORDS or size >= blocks.BLOCK_BYTES:
                self._end_block(rows, numbers)
                rows, numbers = [], []
        if rows:
            self._end_block(rows, numbers)
        if not self.sizes:
            raise ValueError(f"{self._path} has a header, but no records")

    def _choose(self, names: list[str], wanted: Columns) -> None:
        """A column with no name is an index that pandas wrote, or a spreadsheet's margin."""
        kinds = chosen(self._path, filter(None, names), wanted)
        self._places = {name: names.index(name) for name in kinds}
        self._columns = {
            n: Column(name, kinds[name], self._delimiter) for name, n in self._places.items()
        }

    def _end_block(self, rows: list[list[str]], lines: list[int]) -> None:
        self.sizes.append(len(rows))
        self._offsets.append(self._offset)
        for n, column in self._columns.items():
            column.see([row[n] for row in rows], lines)

    def read(self, block: int) -> dict[str, np.ndarray]:
        with open(self._path, "rb") as file:
            file.seek(self._offsets[block])
            text = file.read(self._offsets[block + 1] - self._offsets[block]).decode()
        rows = list(_records(io.StringIO(text, newline=""), self._delimiter, self._is_narrow))
        return {
            name: self._columns[n].convert([row[n] for row in rows])
            for name, n in self._places.items()
        }
