"""Results as text for a terminal. No value can move the cursor, or start a new line."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import click

from budwood.driver.status import STATUS_COLOURS, duration
from budwood.results.selection import Selection
from budwood.results.table import CONFIG_PREFIX, Row
from budwood.results.trial import Trial
from budwood.terminal import one_line

_WIDEST_CELL, _SHOWN = 60, 5


def _cell(value: Any) -> str:
    text = f"{value:.5g}" if isinstance(value, float) else one_line(value)
    return text if len(text) <= _WIDEST_CELL else f"{text[: _WIDEST_CELL - 3]}..."


def table(columns: Sequence[str], rows: Iterable[Row]) -> str:
    def cell(row: Row, name: str) -> str:
        is_given = name in row and (row[name] is not None or name.startswith(CONFIG_PREFIX))
        return _cell(row[name]) if is_given else ""

    lines = [[_cell(name.removeprefix(CONFIG_PREFIX)) for name in columns]]
    lines += [[cell(row, name) for name in columns] for row in rows]
    widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
    padded = [list(map(str.ljust, line, widths)) for line in lines]
    for line in padded[1:]:
        line[1] = click.style(line[1], STATUS_COLOURS.get(line[1].rstrip()))
    header, *body = ("  ".join(line).rstrip() for line in padded)
    return "\n".join([click.style(header, bold=True), *body])


def trials_table(selection: Selection, trials: Iterable[Trial]) -> str:
    return table(selection.main_columns, map(selection.row, trials))


def overview(selection: Selection) -> str:
    facts = selection.summary()
    state = "running" if facts["running"] else "not running"
    state += f", as {facts['reason']}" if facts["reason"] else ""
    tally = ", ".join(f"{count} {status}" for status, count in facts["trials"].items())
    lines = [one_line(f"{facts['path']}: {state}")]
    lines += [f"{tally or 'no trials'}; {facts['steps']:,} steps in {duration(facts['seconds'])}"]
    leaders = selection.sorted(None)[:_SHOWN]
    running = [t for t in selection.trials if t.status == "running" and t not in leaders]
    return "\n".join([*lines, "", trials_table(selection, leaders + running[: 2 * _SHOWN])])
