"""The reader of CSV files. One scan checks every record, and notes where each block begins."""

from __future__ import annotations

import importlib.util
import math
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from budwood.data.files import blocks
from budwood.data.files.bags import BagColumn
from budwood.data.files.blocks import Bag, ColumnTypes, select_columns
from budwood.data.files.cells import Column, is_a_number

if TYPE_CHECKING:
    import numpy as np

_DELIMITERS = "\t;,|"
"""The order breaks ties: a comma is more likely than a tab or a semicolon to be part of a name."""
_EXCEL_DELIMITER_LINE = re.compile(r"sep=(.)\s*", re.IGNORECASE)
_QUOTED_TEXT = re.compile(r'"[^"]*"')
_UNCLOSED_QUOTED_CELL = re.compile(r'(^|[\t;,|] *)"([^"]|"")*\Z')
_MAX_CELL_LENGTH = 1 << 24
_NOT_UTF8 = "the text is not UTF-8; save the file as CSV UTF-8"


def _load_private_parser() -> Any:
    """Load a separate instance of the standard library's CSV parser, which takes long cells.

    The limit on a cell's length belongs to the module's instance. Raising the limit through `csv`
    would change it for the user's code too.
    """
    spec = importlib.util.find_spec("_csv")
    assert spec is not None and spec.loader is not None
    parser = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(parser)
    parser.field_size_limit(_MAX_CELL_LENGTH)
    return parser


_parser = _load_private_parser()


def _open_text(path: Path) -> TextIO:
    return open(path, encoding="utf-8-sig", newline="")


def _parse_rows(
    lines: Iterable[str], delimiter: str, has_one_column: bool = False
) -> Iterator[list[str]]:
    """Yield the cells of each row, but skip blank lines and rows whose cells are all empty.

    In a file of one column, a line that holds only "" is a record with an empty cell.
    """
    for row in _parser.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=True):
        has_content = any(row) and "".join(row).strip()
        if has_content or (has_one_column and row == [""]):
            yield row


def _delimiter_of(header: str) -> str:
    """Return the delimiter that occurs most often in the header, outside of quotes.

    `csv.Sniffer` cannot do this job. It splits "name;size, cm" at the comma, which cuts numbers
    with decimal commas in two, and it finds no dialect or a wrong one in a file of one column.
    """
    unquoted = _QUOTED_TEXT.sub("", header)
    delimiter = max(_DELIMITERS, key=unquoted.count)
    return delimiter if delimiter in unquoted else ","


def _ends_inside_quotes(text: str) -> bool:
    return text.count('"') % 2 == 1 and _UNCLOSED_QUOTED_CELL.search(text) is not None


class _LineCounter:
    """Gives out the lines of a file, and counts the lines and the bytes that it has given."""

    def __init__(self, file: TextIO) -> None:
        self.line_number = 0
        self.bytes_read = 0
        self.lines = self._count(file)
        self.tell = file.tell

    def _count(self, file: TextIO) -> Iterator[str]:
        # A `for` loop over the file itself would disable `tell`.
        while line := file.readline():
            self.line_number += 1
            self.bytes_read += len(line) if line.isascii() else len(line.encode())
            yield line


class _ColumnOrText(Column):
    """A column that is read as text if its cells have no one type."""

    def choose_type(self) -> None:
        try:
            super().choose_type()
        except ValueError:
            self.type = "str"

    def _warn_of_ids_that_would_change(self) -> None:
        """A table of results has settings and scores, so "1e3" is a number there."""


class Csv:
    """Reads a CSV file whose first line names the columns.

    A user's state may hold this reader inside `bw.records`, so the names of its attributes are
    part of the checkpoint format.
    """

    _column_class = Column

    def __init__(self, path: Path, requested: ColumnTypes | None) -> None:
        self._path = path
        self._delimiter = ","
        self._is_narrow = False
        """True if the file has only one column."""
        self._places: dict[str, int] = {}
        """The index in a row of each column that is read, by the column's name."""
        self._columns: dict[int, Column | BagColumn] = {}
        """Each column that is read, by its index in a row."""
        self._offsets: list[int] = []
        """The position in the file at which each block begins, as `seek` takes it."""
        self.sizes: list[int] = []

        with _open_text(path) as file:
            source = _LineCounter(file)
            try:
                self._scan(source, requested)
            except _parser.Error as error:
                problem = f"{error}; is a quotation mark missing?"
                raise self._error(source.line_number, problem) from None
            except UnicodeDecodeError as error:
                # Text is decoded a chunk at a time, so the bad byte may be some lines ahead.
                lines_ahead = len(error.object[: error.start + 1].splitlines())
                raise self._error(source.line_number + lines_ahead, _NOT_UTF8) from None
        for column in self._columns.values():
            column.choose_type()
        self.types = {name: self._columns[index].type for name, index in self._places.items()}

    def read(self, block: int) -> dict[str, np.ndarray]:
        with _open_text(self._path) as file:
            file.seek(self._offsets[block])
            following_rows = _parse_rows(file, self._delimiter, self._is_narrow)
            rows = list(islice(following_rows, self.sizes[block]))
        return {
            name: self._columns[index].convert([row[index] for row in rows])
            for name, index in self._places.items()
        }

    def _scan(self, source: _LineCounter, requested: ColumnTypes | None) -> None:
        """Check every record, show each column its cells, and divide the file into blocks."""
        header = self._read_header(source)
        names = self._names_in(header)
        header_line = source.line_number
        if not requested:
            self._refuse_numbers_as_names(names, header_line)
        width = len(names)
        self._is_narrow = width == 1
        self._offsets.append(source.tell())
        # An unquoted bag would push its items into the next columns, unnoticed if those are empty.
        separators = [
            each.separator for each in (requested or {}).values() if isinstance(each, Bag)
        ]
        may_spill = any(self._delimiter in separator for separator in filter(None, separators))
        most_cells = len(header) if may_spill else math.inf

        rows: list[list[str]] = []
        line_numbers: list[int] = []
        block_start = source.bytes_read
        for row in _parse_rows(source.lines, self._delimiter, self._is_narrow):
            if len(row) != width:
                self._check_width(row, width, most_cells, source.line_number, header_line)
            # The names are checked only after a record has matched the header, because a title
            # above the real header is better explained by the message about widths.
            if not rows and not self.sizes:
                self._select_columns(names, requested)
            rows.append(row)
            line_numbers.append(source.line_number)
            block_bytes = source.bytes_read - block_start
            if len(rows) >= blocks.BLOCK_RECORDS or block_bytes >= blocks.BLOCK_BYTES:
                self._add_block(rows, line_numbers)
                self._offsets.append(source.tell())
                rows = []
                line_numbers = []
                block_start = source.bytes_read
        if rows:
            self._add_block(rows, line_numbers)
        if not self.sizes:
            raise ValueError(f"{self._path} has a header, but no records")

    def _read_header(self, source: _LineCounter) -> list[str]:
        """Set the delimiter, and return the cells of the header."""
        # A tool that takes a byte-order mark for text leaves the mark in, and adds a second one.
        lines = (line.lstrip("\ufeff") for line in source.lines)
        filled_lines = (line for line in lines if line.strip(f"{_DELIMITERS} \r\n"))
        header = next(filled_lines, "")
        declaration = _EXCEL_DELIMITER_LINE.fullmatch(header)
        if declaration:
            header = next(filled_lines, "")
        while _ends_inside_quotes(header) and len(header) < _MAX_CELL_LENGTH:
            continuation = next(source.lines, None)
            if continuation is None:
                break
            header += continuation
        if "\0" in header:  # UTF-16 with no byte-order mark decodes without an error.
            raise self._error(source.line_number, _NOT_UTF8)

        self._delimiter = declaration[1] if declaration else _delimiter_of(header)
        return next(_parse_rows([header], self._delimiter), [])

    def _names_in(self, header: list[str]) -> list[str]:
        names = [cell.strip() for cell in header]
        while names and not names[-1]:
            names.pop()
        if not names:
            raise ValueError(f"{self._path} is empty")
        return names

    def _refuse_numbers_as_names(self, names: list[str], header_line: int) -> None:
        """Refuse a file with no header, whose first record would otherwise be lost."""
        numbers = [name for name in names if is_a_number(name)]
        if numbers:
            raise self._error(
                header_line,
                f"the file must begin with the names of its columns, but has {numbers[0]!r} there. "
                "If that is a name, list those that you want as columns=[...]",
            )

    def _check_width(
        self, row: list[str], width: int, most_cells: float, line: int, header_line: int
    ) -> None:
        """Refuse a row with too few or too many cells. Empty cells at the end do not count."""
        if not width <= len(row) <= most_cells or "".join(row[width:]).strip():
            raise self._error(
                line,
                f"it has {len(row)} cells, but line {header_line} names {width} columns. Line "
                f"{header_line} must be the header, and a cell with {self._delimiter!r} needs "
                "quotes",
            )

    def _select_columns(self, names: list[str], requested: ColumnTypes | None) -> None:
        # A column with no name is an index that pandas wrote, or a spreadsheet's margin.
        named = [name for name in names if name]
        for name, requested_type in select_columns(self._path, named, requested).items():
            index = names.index(name)
            self._places[name] = index
            if isinstance(requested_type, Bag):
                self._columns[index] = BagColumn(self._path, name, requested_type)
            else:
                self._columns[index] = self._column_class(
                    self._path, name, requested_type, self._delimiter
                )

    def _add_block(self, rows: list[list[str]], line_numbers: list[int]) -> None:
        self.sizes.append(len(rows))
        for index, column in self._columns.items():
            column.observe([row[index] for row in rows], line_numbers)

    def _error(self, line: int, problem: str) -> ValueError:
        return ValueError(f"{self._path}, line {line}: {problem}")


class _CsvOfMixedCells(Csv):
    _column_class = _ColumnOrText


def read_rows(path: Path) -> list[dict[str, Any]]:
    """Read a whole, small file. A column that mixes numbers with other cells is read as text."""
    reader = _CsvOfMixedCells(path, None)
    rows: list[dict[str, Any]] = []
    for block in range(len(reader.sizes)):
        columns = {name: cells.tolist() for name, cells in reader.read(block).items()}
        rows += (
            dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)
        )
    return rows
