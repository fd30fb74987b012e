"""The commands that read a run: `status`, `trials`, `best`, `log` and `export`."""

from __future__ import annotations

import codecs
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import budwood as bw
from budwood import terminal
from budwood.cli import flags
from budwood.errors import BudwoodError
from budwood.wording import plural

if TYPE_CHECKING:
    from budwood.results.selection import Selection

_EXPORT_FORMATS = ("csv", "json", "parquet")
_FURTHER_COLUMNS = 12
"""Without --all, the list of trials has at most so many further metrics, notes and files."""
_SHORTEST_PAUSE = 0.5
_PAUSE_PER_SECOND_OF_WORK = 4
"""Following a large run takes at most a fifth of one core."""


@click.command()
@flags.folder_argument
@click.option(
    "--follow/--once",
    "-f",
    default=None,
    help="Whether to keep updating until the run ends. [yes on a terminal]",
)
@flags.json_flag
def status(folder: str, follow: bool | None, as_json: bool) -> None:
    """Show a run's state, its leaders and its running trials.

    \b
    Example:
      budwood status runs/first
    """
    from budwood.cli.formatting import overview

    if sys.stdout.isatty() and not as_json and follow is not False:
        _redraw_status(folder)
        return
    for run in _snapshots(folder, follow=bool(follow)):
        selection = _select(run)
        if as_json:
            _print_json(selection.summary(), indent=None)
        else:
            click.echo(overview(selection))


def _redraw_status(folder: str) -> None:
    """Keep the status up to date in one place of the terminal, until the run ends."""
    from rich.live import Live
    from rich.text import Text

    from budwood.cli.formatting import overview

    with Live(auto_refresh=False) as live:
        for run in _snapshots(folder, follow=True):
            text = Text.from_ansi(overview(_select(run)), no_wrap=True, overflow="ellipsis")
            live.update(text, refresh=True)


@click.command()
@flags.folder_argument
@flags.where_flag
@click.option(
    "--sort", metavar="COLUMN", help="Sort by this column, from low to high. [best first]"
)
@click.option("--reverse", is_flag=True, help="Reverse the order.")
@click.option("--limit", "-n", type=click.IntRange(1), help="Show at most this many trials.")
@click.option(
    "--all",
    "shows_all",
    is_flag=True,
    help="Show every column of metrics, notes and files. [at most 12]",
)
@flags.json_flag
def trials(
    folder: str,
    where: str,
    sort: str,
    reverse: bool,
    limit: int | None,
    shows_all: bool,
    as_json: bool,
) -> None:
    """List a run's trials.

    \b
    Example:
      budwood trials runs/first --where 'lr < 0.01' --limit 10
    """
    from budwood.cli.formatting import trials_table
    from budwood.results.selection import describe

    selection = _select(_load_ranking(folder), where)
    chosen = selection.sorted(sort, reverse)[:limit]
    if as_json:
        _print_json([describe(trial) for trial in chosen])
        return
    further = selection.further_columns
    shown = further if shows_all else further[:_FURTHER_COLUMNS]
    click.echo(trials_table(selection, chosen, shown))
    if len(shown) < len(further):
        click.echo(f"budwood: --all adds {len(further) - len(shown)} more columns", err=True)


@click.command()
@flags.folder_argument
@flags.json_flag
def best(folder: str, as_json: bool) -> None:
    """Show the best trial, or the Pareto front.

    The output has the trial's metrics, notes and files, and the path of its checkpoint. The run's
    findings go to the standard error.

    \b
    Example:
      budwood best runs/first --json
    """
    from budwood.cli.formatting import findings

    run = _load_ranking(folder)
    show_best(run, as_json)
    for finding in findings(_select(run)):
        click.echo(f"budwood: {finding}", err=True)


def show_best(run: bw.Run, as_json: bool) -> None:
    """Print the best trial of a run, or its Pareto front if it has several objectives."""
    from budwood.cli.formatting import trial_details, trials_table
    from budwood.results.selection import describe

    trial = run._best
    if trial is None:
        raise BudwoodError(f"the run at {run.path} has no winner. `budwood trials` shows why")
    checkpoint = trial.checkpoint
    paths = {
        "checkpoint": None if checkpoint is None else str(checkpoint.path),
        "dir": str(trial.dir) if trial.dir.exists() else None,
    }
    if as_json:
        result = describe(trial) | paths | {"path": str(run.path)}
        if run._goal.has_front:
            result["front"] = [describe(each) for each in run._front]
        _print_json(result)
    elif run._goal.has_front:
        click.echo(trials_table(_select(run), run._front))
    else:
        click.echo(trial_details(trial, paths))


@click.command()
@flags.folder_argument
@click.argument("trial", default="best")
@click.option("--follow", "-f", is_flag=True, help="Keep printing until the trial ends.")
def log(folder: str, trial: str, follow: bool) -> None:
    """Print a trial's log. TRIAL is its number, by default the best one's.

    \b
    Example:
      budwood log runs/first 3 --follow
    """
    snapshots = _snapshots(folder, follow)
    run = next(snapshots)
    chosen = _find_trial(run, trial)
    if follow:
        chosen = _follow_log(run.path, chosen, later_snapshots=snapshots)
    else:
        _print_log(chosen.log)
    if chosen.status == "failed":
        click.echo(terminal.lines(f"Trial {chosen.id} failed: {chosen.reason}"), err=True)


def _find_trial(run: bw.Run, name: str) -> bw.Trial:
    """Returns the trial with a number. The name "best" gives trial 0 as long as none is best."""
    if name == "best":
        name = "0" if run._best is None else str(run._best.id)
    if not (name.isdecimal() and int(name) < len(run.trials)):
        hint = f"they are 0 to {len(run.trials) - 1}" if run.trials else "the run has none"
        raise ValueError(f"there is no trial {name}: {hint}")
    return run.trials[int(name)]


def _follow_log(folder: Path, trial: bw.Trial, later_snapshots: Iterator[bw.Run]) -> bw.Trial:
    """Print a log as it grows, until the trial or the run ends. Returns the trial as it is then."""
    from budwood.layout import Layout
    from budwood.protocol.records import FINISHED

    tail = _FileTail(Layout(folder).log(trial.id))
    while True:
        _print_log(tail.read_new_text())
        if trial.status in FINISHED:
            return trial
        run = next(later_snapshots, None)
        if run is None:
            return trial
        trial = run.trials[trial.id]


class _FileTail:
    """Reads what has been added to a file. A read may end in the middle of a character."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._position = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def read_new_text(self) -> str:
        try:
            with open(self._path, "rb") as file:
                size = file.seek(0, os.SEEK_END)
                file.seek(min(self._position, size))  # A log that grew too long has been cut.
                data = file.read()
                self._position = file.tell()
        except FileNotFoundError:
            return ""
        return self._decoder.decode(data)


def _print_log(text: str) -> None:
    """Print with no colours, and with other codes escaped. A progress bar still redraws itself."""
    pieces = click.unstyle(text).split("\r")
    click.echo("\r".join(terminal.lines(piece) for piece in pieces), nl=False)


@click.command()
@flags.folder_argument
@click.argument("file", default="-")
@click.option(
    "--format",
    "file_format",
    type=flags.one_of(*_EXPORT_FORMATS),
    help="The format to write. [by FILE's ending, or csv]",
)
@click.option("--history", is_flag=True, help="Write a row for each step, and not for each trial.")
@flags.where_flag
def export(
    folder: str, file: str, file_format: str | None, history: bool, where: str | None
) -> None:
    """Write a run as CSV, JSON or Parquet, to FILE or the standard output.

    \b
    Example:
      budwood export runs/first steps.parquet --history
    """
    from budwood.results.export import FORMATS
    from budwood.results.table import columns_of, rows_of

    to_stdout = file == "-"
    if file_format is None:
        file_format = "csv" if to_stdout else Path(file).suffix.removeprefix(".").lower()
    if file_format not in FORMATS:
        raise ValueError(f"{file} does not end in .csv, .json or .parquet: give --format")

    selection = _select(_load_ranking(folder), where)
    rows = rows_of(selection.trials, history)
    # If the filter leaves no row, the run's first trial still gives the columns.
    columns = columns_of(rows or rows_of(selection.run.trials[:1], history))
    data = FORMATS[file_format](rows, columns)
    if to_stdout:
        click.echo(data, nl=False)
    else:
        Path(file).write_bytes(data)
        click.echo(terminal.one_line(f"Wrote {plural(len(rows), 'row')} to {file}."), err=True)


def _load_ranking(folder: str) -> bw.Run:
    """Returns the run, after a warning if its ranking has outdated scores."""
    run = bw.load(folder)
    if run._ranking_note is not None:
        click.echo(f"budwood: {run._ranking_note}", err=True)
    return run


def _snapshots(folder: str, follow: bool) -> Iterator[bw.Run]:
    """Yields the run as it is. With `follow`, yields it again and again until its driver ends."""
    while True:
        began = time.monotonic()
        run = bw.load(folder)
        yield run
        if not (follow and run._is_live):
            return
        seconds_of_work = time.monotonic() - began
        time.sleep(max(_SHORTEST_PAUSE, _PAUSE_PER_SECOND_OF_WORK * seconds_of_work))


def _select(run: bw.Run, where: str | None = None) -> Selection:
    from budwood.results.selection import Selection

    return Selection(run, where)


def _print_json(value: Any, indent: int | None = 2) -> None:
    from budwood.results.export import to_json

    click.echo(to_json(value, indent))
