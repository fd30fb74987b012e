"""The figure of two parameters against the score. Each dot is a trial, and nothing is smoothed."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections import defaultdict
from typing import Any, NamedTuple

from budwood.results.plots import style
from budwood.results.plots.context import PlotContext
from budwood.results.plots.scale import Scale
from budwood.results.plots.style import Figure, Point, Trace, label_text
from budwood.results.table import column_of
from budwood.results.trial import Trial
from budwood.wording import plural

_MAX_DOTS = 1000
_COLOURS_FROM_WORST_TO_BEST = ["#5b4a9e", "#3672a8", "#21a08f", "#6ccd5a", "#fde725"]
_OUTLINE = {"width": 1, "color": "rgba(120,130,140,0.8)"}
_GOLDEN_ANGLE = math.pi * (3 - math.sqrt(5))
_SPREAD_OF_TWO_DOTS = 0.02
_WIDEST_SPREAD = 0.06
"""Dots with the same values are moved apart by up to this share of each axis."""


class _Kind(NamedTuple):
    """How the trials that cannot win for one reason are drawn."""

    name: str
    colour: str
    symbol: str


_FAILED = _Kind("failed", style.RED, "x")
_UNSCORED = _Kind("no score", style.GREY, "square-open")
_NOT_FINITE = _Kind("NaN or infinite", style.RED, "circle-x-open")
_PARTIAL = _Kind("partial score", style.VIOLET, "circle-open")
_INFEASIBLE = _Kind("infeasible", style.RED, "diamond-open")


def pair(context: PlotContext) -> Figure:
    """Draw each trial at its values of the two parameters, in the colour of its score."""
    x_scale, y_scale = (Scale(context.selection, column) for column in context.parameters)
    trials = [
        trial
        for trial in context.trials
        if all(column in context.selection.row(trial) for column in context.parameters)
    ]
    sample = context.sample(trials, _MAX_DOTS)
    trials_by_place = _trials_by_place(context, sample.trials, x_scale, y_scale)
    points = {}
    for (x, y), neighbours in trials_by_place.items():
        for trial, (x_share, y_share) in zip(neighbours, _spread(len(neighbours)), strict=True):
            points[trial] = Point(x_scale.shift(x, x_share), y_scale.shift(y, y_share), trial.id)

    notes = [sample.note]
    if len(trials) < len(context.trials):
        lacking = plural(len(context.trials) - len(trials), "trial")
        notes.append(f"{lacking} without {x_scale.name} or {y_scale.name} cannot be drawn")
    if len(trials_by_place) < len(points):
        notes.append("trials with the same two values are moved apart a little")
    size = 7 if len(points) > 200 else 12
    figure = style.figure(
        # Most of the other marks are hollow, so they hide little of the coloured dots below them.
        _dots_by_score(context, points, size) + _dots_that_cannot_win(context, points, size),
        480,
        xaxis=x_scale.axis(),
        yaxis=y_scale.axis(),
        showlegend=True,
    )
    figure["layout"]["legend"]["traceorder"] = "normal"
    style.add_note(figure, *notes)
    return figure


def _trials_by_place(
    context: PlotContext, trials: list[Trial], x_scale: Scale, y_scale: Scale
) -> dict[tuple[float, float], list[Trial]]:
    trials_by_place = defaultdict(list)
    for trial in trials:
        row = context.selection.row(trial)
        place = x_scale.position(row[x_scale.column]), y_scale.position(row[y_scale.column])
        trials_by_place[place].append(trial)
    return trials_by_place


def _spread(count: int) -> list[tuple[float, float]]:
    """Return offsets that lay `count` dots out like a sunflower's seeds. The first dot stays."""
    spacing = min(_SPREAD_OF_TWO_DOTS, _WIDEST_SPREAD / math.sqrt(count))
    offsets = []
    for index in range(count):
        radius = spacing * math.sqrt(index)
        angle = index * _GOLDEN_ANGLE
        offsets.append((radius * math.cos(angle) / 2, radius * math.sin(angle)))  # A plot is wide.
    return offsets


def _why_it_cannot_win(context: PlotContext, trial: Trial) -> _Kind:
    if trial.status == "failed":
        return _FAILED
    if trial.score is None:
        value = context.selection.row(trial).get(column_of(context.metric))
        return _NOT_FINITE if isinstance(value, float) and not math.isfinite(value) else _UNSCORED
    return _PARTIAL if trial.partial else _INFEASIBLE


def _dots_that_cannot_win(
    context: PlotContext, points: dict[Trial, Point], size: int
) -> list[Trace]:
    ranked = set(context.ranked)
    unranked = [trial for trial in points if trial not in ranked]
    traces = []
    for kind in (_UNSCORED, _NOT_FINITE, _FAILED, _INFEASIBLE, _PARTIAL):
        trials = [trial for trial in unranked if _why_it_cannot_win(context, trial) is kind]
        marker = {"symbol": kind.symbol, "size": size - 2}
        traces.append(_dots(context, trials, points, kind.name, kind.colour, marker))
    return traces


def _dots_by_score(context: PlotContext, points: dict[Trial, Point], size: int) -> list[Trace]:
    """Colour the dots by the rank of their scores, so that no outlier makes the rest look alike."""
    objective = context.objective
    assert objective is not None
    trials = [trial for trial in reversed(context.ranked) if trial in points]  # The best go on top.
    losses = sorted({objective.loss(context.value(trial)) for trial in trials})

    def shade(loss: float) -> float:
        return 1 - bisect_left(losses, loss) / max(len(losses) - 1, 1)

    marked_losses = style.sample_evenly(losses, 6)
    last = len(_COLOURS_FROM_WORST_TO_BEST) - 1
    marker = {
        "size": size,
        "line": _OUTLINE,
        "cmin": 0,
        "cmax": 1,
        "colorscale": [
            [index / last, colour] for index, colour in enumerate(_COLOURS_FROM_WORST_TO_BEST)
        ],
        "colorbar": {
            "title": {"text": f"{label_text(context.metric, 24)}, by rank", "side": "right"},
            "tickvals": [shade(loss) for loss in marked_losses],
            # `loss` only sets the sign, so it is its own inverse.
            "ticktext": [f"{objective.loss(loss):.4g}" for loss in marked_losses],
            "thickness": 12,
            "outlinewidth": 0,
        },
    }
    scored = _dots(context, trials, points, "scored", "", marker)
    scored["showlegend"] = False
    scored["marker"]["color"] = [shade(objective.loss(context.value(trial))) for trial in trials]
    best = [trial for trial in context.ranked[:1] if trial in points]
    ring = {"symbol": "circle-open", "size": size + 10, "line": {"width": 2.5}}
    return [scored, _dots(context, best, points, "best", style.ORANGE, ring)]


def _dots(
    context: PlotContext,
    trials: list[Trial],
    points: dict[Trial, Point],
    name: str,
    colour: str,
    marker: dict[str, Any],
) -> Trace:
    labels = [context.label(trial) for trial in trials]
    return style.dots([points[trial] for trial in trials], labels, name, colour, **marker)
