"""Results as text for a terminal. No value can move the cursor or start a new line."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import click

from budwood.cli.flags import with_flag_names
from budwood.driver.status import STATUS_COLOURS, duration
from budwood.results.revisions import in_words
from budwood.results.selection import Selection, describe
from budwood.results.table import (
    CONFIG_PREFIX,
    NOTE_PREFIX,
    STEP_PREFIX,
    Row,
    column_of,
    flatten,
    metric_of,
)
from budwood.results.trial import Trial
from budwood.terminal import one_line

_WIDEST_CELL = 60
_WIDEST_REASON = 200
"""The reason is the last column, so a long one pushes no other column out of sight."""
_BEST_TRIALS_SHOWN = 5
_RUNNING_TRIALS_SHOWN = 10
_STATUS_COLUMN = 1


def trials_table(selection: Selection, trials: Iterable[Trial], further: Sequence[str] = ()) -> str:
    """Returns a table of trials, with the main columns of the selection and the `further` ones."""
    *main_columns, reason = selection.main_columns
    columns = [*main_columns, *further, reason]
    header = [_format_value(_heading(column, columns)) for column in columns]
    body = [[_cell(row, column) for column in columns] for row in map(selection.row, trials)]
    widths = [max(map(len, cells)) for cells in zip(header, *body, strict=True)]

    lines = [click.style(_join(_padded(header, widths)), bold=True)]
    for cells in body:
        # The colour comes after the padding, because its escape codes take no room.
        padded = _padded(cells, widths)
        colour = STATUS_COLOURS.get(cells[_STATUS_COLUMN])
        padded[_STATUS_COLUMN] = click.style(padded[_STATUS_COLUMN], colour)
        lines.append(_join(padded))
    return "\n".join(lines)


def _heading(column: str, columns: Sequence[str]) -> str:
    """A parameter keeps its prefix only if another column has its name."""
    short_name = column.removeprefix(CONFIG_PREFIX)
    return column if short_name in columns else short_name


def overview(selection: Selection) -> str:
    """Returns what `budwood status` shows: the run's state, and its best and running trials."""
    summary = selection.summary()
    state = "running" if summary["running"] else "not running"
    if summary["reason"]:
        state += f", as {summary['reason']}"
    counts = ", ".join(f"{count} {status}" for status, count in summary["trials"].items())
    effort = f"{summary['steps']:,} steps"
    if summary["seconds"]:  # A Tuner, and so a SearchCV, does not measure the run's time.
        effort += f" in {duration(summary['seconds'])}"

    best = selection.sorted(None)[:_BEST_TRIALS_SHOWN]
    running = [
        trial for trial in selection.trials if trial.status == "running" and trial not in best
    ]
    lines = [
        one_line(f"{summary['path']}: {state}"),
        f"{counts or 'no trials'}; {effort}",
        "",
        trials_table(selection, best + running[:_RUNNING_TRIALS_SHOWN]),
    ]
    if summary["findings"]:
        lines += ["", *findings(selection)]
    if summary["warning"]:
        lines += ["", f"Warning: {summary['warning']}."]
    return "\n".join(lines)


def findings(selection: Selection) -> list[str]:
    """Returns a line for each thing that the run has learned, with flags in place of arguments."""
    return [one_line(with_flag_names(finding)) for finding in selection.run.findings]


def trial_details(trial: Trial, paths: Mapping[str, str | None]) -> str:
    """Returns a trial's results, configuration, notes, paths and files, one to a line."""
    facts = describe(trial)
    metrics = [
        (column_of(name), _with_step(str(value), facts["step_of"].get(name)))
        for name, value in facts["metrics"].items()
        if name not in trial.scores
    ]
    remarks = {"reason": trial.reason, "inexact": trial.inexact}
    if trial.outdated:
        remarks["outdated"] = f"it ran {in_words(trial.revisions)} of the code and data"
    details = [
        ("trial", trial.id),
        ("status", trial.status),
        *((name, text) for name, text in remarks.items() if text),
        *trial.scores.items(),
        *_mean_and_error(trial),
        ("step", trial.step),
        *flatten(trial.config, "config"),
        *metrics,
        *((NOTE_PREFIX + name, value) for name, value in trial.notes.items()),
        *((name, path) for name, path in paths.items() if path),
        *(("file", name) for name in facts["files"]),
    ]
    return "\n".join(one_line(f"{name}: {value}") for name, value in details)


def _mean_and_error(trial: Trial) -> list[tuple[str, Any]]:
    details: list[tuple[str, Any]] = []
    if trial.repeats > 1:
        details.append((f"mean of {trial.repeats} repeats", trial.mean))
    if trial.standard_error is not None:
        details.append(("standard error", trial.standard_error))
    return details


def _cell(row: Row, column: str) -> str:
    if column not in row:
        return ""
    # None is a value in a configuration. In any other column it means that there is no value.
    if row[column] is None and not column.startswith(CONFIG_PREFIX):
        return ""
    if column == "reason":
        return _format_value(row[column], _WIDEST_REASON)
    step = row.get(STEP_PREFIX + metric_of(column))
    is_metric = column_of(metric_of(column)) == column
    return _with_step(_format_value(row[column]), step if is_metric else None)


def _with_step(value: str, other_step: int | None) -> str:
    """Marks a value that is from another step than the trial's score."""
    return value if other_step is None else f"{value} (step {other_step})"


def _format_value(value: Any, widest: int = _WIDEST_CELL) -> str:
    text = f"{value:.5g}" if isinstance(value, float) else one_line(value)
    if len(text) > widest:
        return text[: widest - len("...")] + "..."
    return text


def _padded(cells: Sequence[str], widths: Sequence[int]) -> list[str]:
    return [cell.ljust(width) for cell, width in zip(cells, widths, strict=True)]


def _join(cells: Sequence[str]) -> str:
    return "  ".join(cells).rstrip()
