"""Putting an exception of the user's code into words."""

from __future__ import annotations

from pathlib import Path
from traceback import TracebackException

from budwood.trial.metrics import clean

PACKAGE = str(Path(__file__).parent.parent)
_LONGEST_LINE = 1000
_KEPT_AT_THE_START = 5000
_KEPT_AT_THE_END = 15_000


def describe_error(error: BaseException) -> tuple[str, str]:
    """One line, and the traceback without Budwood's own frames."""
    summary = TracebackException.from_exception(error)
    _drop_our_frames(summary)
    if isinstance(error, SystemExit):
        line = f"the function called sys.exit({error.code!r})"
    else:
        message = f"{type(error).__name__}: {str(summary).strip()}"
        line = _first_statement(message).removesuffix(": ")
    traceback = ""
    if summary.stack or summary.__cause__:
        traceback = "".join(summary.format()).rstrip()
    if len(traceback) >= _KEPT_AT_THE_START + _KEPT_AT_THE_END:
        traceback = f"{traceback[:_KEPT_AT_THE_START]}\n...\n{traceback[-_KEPT_AT_THE_END:]}"
    return clean(line[:_LONGEST_LINE]), clean(traceback)


def _first_statement(message: str) -> str:
    """Returns the first line. A line that ends with a colon is joined to what it introduces."""
    statement, *later_lines = message.split("\n")
    for line in filter(None, map(str.strip, later_lines)):
        if not statement.rstrip().endswith(":"):
            break
        statement = f"{statement.rstrip()} {line}"
    return statement


def _drop_our_frames(summary: TracebackException | None) -> None:
    while summary is not None:
        users_frames = [frame for frame in summary.stack if not frame.filename.startswith(PACKAGE)]
        summary.stack[:] = users_frames
        summary = summary.__cause__ or summary.__context__
