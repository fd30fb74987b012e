"""The commands that read a run. They import what they need late, so that help is quick."""

from __future__ import annotations

import codecs
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import budwood as bw
from budwood import terminal
from budwood.cli import options
from budwood.errors import BudwoodError

if TYPE_CHECKING:
    from budwood.results.selection import Selection

_FORMATS = ("csv", "json", "parquet")


def _select(run: bw.Run, where: str | None = None) -> Selection:
    from budwood.results.selection import Selection

    return Selection(run, where)


def _print_json(value: Any, indent: int | None = 2) -> None:
    from budwood.results.export import to_json

    click.echo(to_json(value, indent))


def _states(folder: str, follow: bool) -> Iterator[bw.Run]:
    """The run now; with `follow`, again and again until its driver has ended."""
    while True:
        began = time.monotonic()
        yield (run := bw.load(folder))
        if not (follow and run._is_live):
            return
        time.sleep(max(0.5, 4 * (time.monotonic() - began)))


@click.command()
@options.folder
@click.option("--follow/--once", "-f", default=None, help="Until it ends? [on a terminal]")
@options.as_json
def status(folder: str, follow: bool | None, as_json: bool) -> None:
    """Show how a run is doing, live.

    \b
    Example:
      budwood status runs/first
    """
    from budwood.cli.text import overview

    redraws = sys.stdout.isatty() and not as_json and follow is not False
    selections = map(_select, _states(folder, redraws or bool(follow)))
    if not redraws:
        for selection in selections:
            _print_json(selection.summary(), None) if as_json else click.echo(overview(selection))
        return
    from rich.live import Live
    from rich.text import Text

    with Live(auto_refresh=False) as live:
        for selection in selections:
            text = Text.from_ansi(overview(selection), no_wrap=True, overflow="ellipsis")
            live.update(text, refresh=True)


@click.command()
@options.folder
@options.where
@click.option("--sort", metavar="COLUMN", help="From low to high. [best first]")
@click.option("--reverse", is_flag=True, help="The other way round.")
@click.option("--limit", "-n", type=click.IntRange(1), help="Only the first so many.")
@options.as_json
def trials(
    folder: str, where: str, sort: str, reverse: bool, limit: int | None, as_json: bool
) -> None:
    """List a run's trials.

    \b
    Example:
      budwood trials runs/first --where 'lr < 0.01' --limit 10
    """
    from budwood.cli.text import trials_table
    from budwood.results.selection import describe

    selection = _select(bw.load(folder), where)
    chosen = selection.sorted(sort, reverse)[:limit]
    if as_json:
        _print_json(list(map(describe, chosen)))
    else:
        click.echo(trials_table(selection, chosen))


def _best_of(run: bw.Run) -> bw.Trial:
    if run.best is None:
        raise BudwoodError(f"no trial of the run at {run.path} has a score that counts")
    return run.best


def show_best(run: bw.Run, as_json: bool) -> None:
    from budwood.cli.text import trials_table
    from budwood.results.selection import describe
    from budwood.results.table import flatten

    trial, has_front = _best_of(run), run._goal.has_front
    places = {
        "checkpoint": trial.checkpoint and str(trial.checkpoint.path),
        "dir": str(trial.dir) if trial.dir.exists() else None,
    }
    if as_json:
        front = {"front": list(map(describe, run.front))} if has_front else {}
        _print_json(describe(trial) | places | {"path": str(run.path)} | front)
    elif has_front:
        click.echo(trials_table(_select(run), run.front))
    else:
        selection = _select(run)
        metrics = {name: selection.row(trial).get(name) for name in selection.metrics}
        facts: list[tuple[str, Any]] = [("trial", trial.id), ("status", trial.status)]
        facts += [
            *(trial.scores or metrics).items(),
            ("step", trial.step),
            *flatten(trial.config, "config"),
        ]
        facts += [pair for pair in places.items() if pair[1]]
        click.echo("\n".join(terminal.one_line(f"{name}: {value}") for name, value in facts))


@click.command()
@options.folder
@options.as_json
def best(folder: str, as_json: bool) -> None:
    """Show the best trial, or the Pareto front.

    \b
    Example:
      budwood best runs/first --json
    """
    show_best(bw.load(folder), as_json)


@click.command()
@options.folder
@click.argument("trial", default="best")
@click.option("--follow", "-f", is_flag=True, help="Go on until the trial ends.")
def log(folder: str, trial: str, follow: bool) -> None:
    """Print a trial's log. TRIAL is its number, by default the best one's.

    \b
    Example:
      budwood log runs/first 3 --follow
    """
    from budwood.layout import Layout
    from budwood.protocol.records import FINISHED

    shown = 0
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    for run in _states(folder, follow):
        if trial == "best":
            trial = str(run.best.id if run.best else 0)
        if not (trial.isdecimal() and int(trial) < len(run.trials)):
            known = f"they are 0 to {len(run.trials) - 1}" if run.trials else "the run has none"
            raise ValueError(f"there is no trial {trial}: {known}")
        found = run.trials[int(trial)]
        if not follow:
            _echo_log(found.log)
            break
        with suppress(FileNotFoundError), open(Layout(run.path).log(found.id), "rb") as file:
            file.seek(min(shown, file.seek(0, 2)))  # It may have been cut.
            _echo_log(decoder.decode(file.read()))
            shown = file.tell()
        if found.status in FINISHED:
            break
    if found.status == "failed":
        click.echo(terminal.lines(f"Trial {found.id} failed: {found.reason}"), err=True)


def _echo_log(text: str) -> None:
    """A progress bar still redraws its line. Colours are left out, and other codes spelled out."""
    pieces = click.unstyle(text).split("\r")
    click.echo("\r".join(map(terminal.lines, pieces)), nl=False)


@click.command()
@options.folder
@click.argument("file", default="-")
@click.option("--format", "kind", type=options.words(*_FORMATS), help="[by FILE's ending, or csv]")
@click.option("--history", is_flag=True, help="A row for each step, not for each trial.")
@options.where
def export(folder: str, file: str, kind: str | None, history: bool, where: str | None) -> None:
    """Write a run as CSV, JSON or Parquet, to FILE or the standard output.

    \b
    Example:
      budwood export runs/first steps.parquet --history
    """
    from budwood.results.export import FORMATS
    from budwood.results.table import columns_of, rows_of

    kind = kind or ("csv" if file == "-" else Path(file).suffix[1:].lower())
    if kind not in FORMATS:
        raise ValueError(f"{file} does not end in .csv, .json or .parquet: give --format")
    selection = _select(bw.load(folder), where)
    rows = rows_of(selection.trials, history)
    data = FORMATS[kind](rows, columns_of(rows or rows_of(selection.run.trials[:1], history)))
    if file == "-":
        click.echo(data, nl=False)
    else:
        Path(file).write_bytes(data)
