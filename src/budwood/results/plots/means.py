"""The figure of means with their standard errors, for folds and for repeats."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from budwood.core.ranking.repeats import repeats_that_count
from budwood.results.plots import style
from budwood.results.plots.context import PlotContext, Tier
from budwood.results.plots.style import Figure, Point, Trace, label_text
from budwood.results.table import CONFIG_PREFIX
from budwood.results.trial import Trial, short_repr
from budwood.wording import plural

_MAX_ROWS = 30
_MAX_DOTS_IN_A_ROW = 200
_ROW_PIXELS = 34
_ROW_LABEL_LENGTH = 26
_DOT_OFFSET = 0.3
"""The single values lie this share of a row below their mean, so that the mean hides none."""


class _Single(NamedTuple):
    """One of the values behind a mean."""

    value: float
    trial: Trial
    label: str


class _Row(NamedTuple):
    """A configuration's mean, and the values behind that mean."""

    trial: Trial
    """The trial that stands for the configuration."""
    mean: float
    singles: list[_Single]
    are_repeats: bool
    """True if the singles are the scores of repeats, and False if they are measurements."""
    uncounted: list[_Single]
    """The scores of the repeats that the mean leaves out."""


def means(context: PlotContext) -> Figure:
    """Draw a row for each configuration, best first, with its mean and the values behind it."""
    trials = _one_trial_for_each_mean(context)
    repeats_by_first_id = defaultdict(list)
    for trial in context.all_trials:
        repeats_by_first_id[trial._record.first_repeat].append(trial)
    rows = [
        _row_of(trial, repeats_by_first_id[trial._record.first_repeat])
        for trial in trials[:_MAX_ROWS]
    ]
    objective = context.goal.objectives[0]
    row_axis = style.axis(
        range=[len(rows) - 0.4, -0.6],
        tickvals=list(range(len(rows))),
        ticktext=[_row_label(context, row.trial) for row in rows],
    )
    figure = style.figure(
        _single_dots(rows) + _mean_dots(context, rows),
        150 + _ROW_PIXELS * len(rows),
        xaxis=style.objective_axis(objective),
        yaxis=row_axis,
        showlegend=True,
    )
    style.add_note(figure, *_notes(rows, len(trials)))
    return figure


def _one_trial_for_each_mean(context: PlotContext) -> list[Trial]:
    """Return the trials that stand for the selected configurations, best first.

    A trial with a partial score stands for itself, unless its configuration has a whole score.
    """
    scored = set(context.scored)
    trials = [
        context.all_trials[trial._summary.best] if trial._summary else trial
        for trial in context.selection.sorted(None)
        if trial in scored
    ]
    return list(dict.fromkeys(trials))


def _row_of(trial: Trial, repeats: list[Trial]) -> _Row:
    if trial.mean is None:
        assert trial.score is not None
        return _Row(trial, trial.score, _measurements(trial), are_repeats=False, uncounted=[])
    counted = repeats_that_count([each._record for each in repeats], trial._final.terms)
    counted_ids = {record.id for record in counted}
    scores = [
        _Single(each.score, each, f"trial {each.id}, {each.status}")
        for each in repeats
        if each.score is not None
    ]
    uncounted = [single for single in scores if single.trial.id not in counted_ids]
    if trial._goal.score == "mean" and not trial._has_error_from_repeats:
        return _Row(trial, trial.mean, _measurements(trial), are_repeats=False, uncounted=uncounted)
    singles = [single for single in scores if single.trial.id in counted_ids]
    return _Row(trial, trial.mean, singles, are_repeats=True, uncounted=uncounted)


def _measurements(trial: Trial) -> list[_Single]:
    if trial._goal.score != "mean":
        return []
    return [
        _Single(value, trial, f"trial {trial.id}, measurement {number}")
        for number, value in enumerate(trial._measurements, start=1)
    ]


def _row_label(context: PlotContext, trial: Trial) -> str:
    cells = context.selection.row(trial)
    values = [
        f"{column.removeprefix(CONFIG_PREFIX)}={short_repr(cells[column])}"
        for column in context.selection.parameters
        if column in cells
    ]
    # The label under the pointer has room for more of the configuration.
    return f"<b>trial {trial.id}</b><br>{label_text(' '.join(values), _ROW_LABEL_LENGTH)}"


def _single_dots(rows: list[_Row]) -> list[Trace]:
    def dots(singles_by_row: list[list[_Single]], name: str, colour: str, symbol: str) -> Trace:
        points = []
        labels = []
        for index, singles in enumerate(singles_by_row):
            for single in style.sample_evenly(singles, _MAX_DOTS_IN_A_ROW):
                points.append(Point(single.value, index + _DOT_OFFSET, single.trial.id))
                labels.append(f"{single.label}<br>{label_text(single.value)}")
        return style.dots(points, labels, name, colour, size=6, opacity=0.65, symbol=symbol)

    measurements = [[] if row.are_repeats else row.singles for row in rows]
    repeats = [row.singles if row.are_repeats else [] for row in rows]
    return [
        dots([row.uncounted for row in rows], "a repeat that does not count", style.RED, "x"),
        dots(measurements, "one measurement", style.SLATE, "circle"),
        dots(repeats, "one repeat", style.SLATE, "square"),
    ]


def _mean_dots(context: PlotContext, rows: list[_Row]) -> list[Trace]:
    index_of = {row.trial: index for index, row in enumerate(rows)}
    traces = []
    for tier, trials in context.by_tier(index_of).items():
        own_rows = [rows[index_of[trial]] for trial in trials]
        points = [Point(row.mean, index_of[row.trial], row.trial.id) for row in own_rows]
        labels = [f"{_describe_mean(row)}<br>{context.label(row.trial)}" for row in own_rows]
        size = 12 if tier is Tier.BEST else 9
        trace = style.dots(points, labels, tier.title, tier.colour, size=size, symbol="diamond")
        errors = [trial.standard_error for trial in trials]
        trace["error_x"] = {"array": errors, "color": tier.colour, "thickness": 2, "width": 4}
        traces.append(trace)
    return traces


def _describe_mean(row: _Row) -> str:
    text = label_text(row.mean)
    if row.trial.standard_error is not None:
        text += f" ± {row.trial.standard_error:.2g}"
    noun = "repeat" if row.are_repeats else "measurement"
    if row.singles:
        text += f", from {plural(len(row.singles), noun)}"
    return f"<b>{text}</b>"


def _notes(rows: list[_Row], row_count: int) -> list[str]:
    notes = ["a bar reaches one standard error to each side of its mean"]
    if row_count > len(rows):
        notes.append(f"the best {len(rows)} of {row_count:,} configurations")
    if any(len(row.singles) > _MAX_DOTS_IN_A_ROW for row in rows):
        notes.append(f"a row shows {_MAX_DOTS_IN_A_ROW} of its values, and the mean of all")
    return notes
