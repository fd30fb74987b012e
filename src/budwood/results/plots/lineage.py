"""The figures of which trial started from which, and of the winner's configurations."""

from __future__ import annotations

import math
from itertools import pairwise

from budwood.results.plots import style
from budwood.results.plots.context import PlotContext
from budwood.results.plots.scale import Scale
from budwood.results.plots.style import Figure, Point, Subplot
from budwood.results.trial import Trial

_MAX_TRIALS = 2000
_MAX_PARAMETERS = 12
_BEND_SEGMENTS = 8
_WINNER_NAME = "the winner's line"


def _winner_lineage(context: PlotContext) -> list[Trial]:
    """Return the winner's ancestors, oldest first, and then the winner itself."""
    is_job = context.selection.run._record.kind == "train"
    lineage = context.trials[-1:] if is_job else context.ranked[:1]
    while lineage and lineage[-1].parent is not None:
        lineage.append(context.all_trials[lineage[-1].parent])
    lineage.reverse()
    return lineage


class _TreeLayout:
    """Places the steps of each trial in the family tree.

    A population member takes over the row of the member that it replaces. A trial with a warm start
    counts its steps from 0, so it is shifted to begin where its donor was scored.
    """

    def __init__(self, trials: list[Trial]) -> None:
        self.row_count = 0
        self._row_by_id: list[int] = []
        self._shift_by_id: list[int] = []
        for trial in trials:
            if trial.replaces is None:
                self._row_by_id.append(self.row_count)
                self.row_count += 1
            else:
                self._row_by_id.append(self._row_by_id[trial.replaces])
            shift = 0
            if trial.parent is not None:
                shift = self._shift_by_id[trial.parent]
                if trial._record.first_step == 0:
                    shift += trials[trial.parent].step
            self._shift_by_id.append(shift)

    def point(self, trial: Trial, step: float) -> Point:
        return Point(self._shift_by_id[trial.id] + step, self._row_by_id[trial.id], trial.id)

    def branch(self, trial: Trial, last_step: float) -> list[Point]:
        """Return a path that bends from the parent's row into the trial's row, and follows it."""
        first_step = trial._record.first_step
        start = self.point(trial, first_step)
        end = self.point(trial, last_step)
        if trial.parent is None:
            return [start, end]
        parent_row = self._row_by_id[trial.parent]
        bend_width = min(0.8, (last_step - first_step) * 0.8)
        bend = []
        for segment in range(_BEND_SEGMENTS + 1):
            progress = segment / _BEND_SEGMENTS
            smoothstep = progress**2 * (3 - 2 * progress)
            row = parent_row + (start.y - parent_row) * smoothstep
            bend.append(Point(start.x + bend_width * progress, row, trial.id))
        return [*bend, end]


def family(context: PlotContext) -> Figure:
    """Draw each trial as a branch off its parent, and highlight the path to the winner."""
    tree = _TreeLayout(context.all_trials)
    sample = context.sample(context.trials, _MAX_TRIALS)
    branches = [tree.branch(trial, trial._record.step) for trial in sample.trials]
    tips = {trial: tree.point(trial, trial._record.step) for trial in sample.trials}

    lineage = _winner_lineage(context)
    winner_path = []
    for parent, child in pairwise(lineage):
        # A warm start has no first step of its own, and leaves its parent at the parent's score.
        winner_path += tree.branch(parent, child._record.first_step or parent.step)
    if lineage:
        winner_path += tree.branch(lineage[-1], lineage[-1].step)

    traces = [
        style.lines(branches, "branches", style.SLATE, 1.3, opacity=0.7, showlegend=False),
        style.lines([winner_path], _WINNER_NAME, style.ORANGE, 4),
        *context.dots(tips, size=8),
    ]
    rows_per_tick = math.ceil(tree.row_count / 24)
    row_axis = style.axis("member", autorange="reversed", showgrid=False, dtick=rows_per_tick)
    height = min(max(140 + 34 * tree.row_count, 300), 720)
    return style.figure(traces, height, sample.note, xaxis=style.axis("step"), yaxis=row_axis)


def schedule(context: PlotContext) -> Figure:
    """Draw how each parameter changed along the winner's lineage, in front of the other trials."""
    lineage = _winner_lineage(context)
    # A schedule begins at the last ancestor that counted its steps from 0.
    fresh_starts = [index for index, trial in enumerate(lineage) if trial._record.first_step == 0]
    lineage = lineage[max(fresh_starts, default=0) :]
    sample = context.sample(context.trials, _MAX_TRIALS)
    subplots = [
        _schedule_subplot(context, column, lineage, sample.trials)
        for column in context.selection.parameters[:_MAX_PARAMETERS]
    ]
    figure = style.grid_figure(subplots, sample.note, min_height=320)
    parameter_count = len(context.selection.parameters)
    if parameter_count > _MAX_PARAMETERS:
        style.add_note(figure, f"the first {_MAX_PARAMETERS} of {parameter_count} parameters")
    return figure


def _schedule_subplot(
    context: PlotContext, column: str, lineage: list[Trial], others: list[Trial]
) -> Subplot:
    scale = Scale(context.selection, column)
    row_of = context.selection.row

    def point(trial: Trial, step: int) -> Point:
        return Point(step, scale.position(row_of(trial)[column]), trial.id)

    other_paths = [
        [point(trial, trial._record.first_step), point(trial, trial._record.step)]
        for trial in others
        if column in row_of(trial)
    ]
    ancestors = [trial for trial in lineage if column in row_of(trial)]
    changes = [point(trial, trial._record.first_step) for trial in ancestors]
    winner_path = list(changes)
    if ancestors:
        winner_path.append(point(ancestors[-1], ancestors[-1].step))
    labels = [context.label(trial) for trial in ancestors]
    traces = [
        style.lines(other_paths, "other trials", style.SLATE, 1.3, opacity=0.5),
        style.lines([winner_path], _WINNER_NAME, style.ORANGE, 3, shape="hv"),
        style.dots(changes, labels, _WINNER_NAME, style.ORANGE),
    ]
    return Subplot(traces, style.axis("step"), scale.axis())
