"""The figure of the Pareto front."""

from __future__ import annotations

from itertools import combinations
from typing import NamedTuple

from budwood.core.ranking import pareto
from budwood.protocol.goal import Objective
from budwood.results.plots import style
from budwood.results.plots.context import PlotContext
from budwood.results.plots.style import Figure, Point, Subplot
from budwood.results.trial import Trial

_MAX_DOTS = 2000


class _DotGroup(NamedTuple):
    """Trials whose dots look alike."""

    name: str
    trials: list[Trial]
    colour: str
    size: int
    opacity: float


def front(context: PlotContext) -> Figure:
    """Draw a subplot for each pair of objectives, in which the trials of the front stand out."""
    goal = context.goal
    summaries = [trial._summary for trial in context.ranked if trial._summary is not None]
    selected_ids = {trial.id for trial in context.ranked}
    losses = {each.best: goal.losses(each.means) for each in summaries if each.best in selected_ids}
    front_trials = [context.all_trials[trial_id] for trial_id in pareto.front(losses)]
    sample = context.sample(context.scored, _MAX_DOTS)
    others = sorted(set(sample.trials).difference(front_trials), key=lambda trial: trial.id)
    partial = [trial for trial in others if trial.partial]
    whole = [trial for trial in others if not trial.partial]
    # One trial stands for all the repeats of its configuration, and is drawn at their mean.
    repeats = [trial for trial in whole if not _stands_for_its_repeats(trial)]
    configurations = [trial for trial in whole if _stands_for_its_repeats(trial)]
    infeasible = [trial for trial in configurations if trial.id not in losses]
    dominated = [trial for trial in configurations if trial.id in losses]
    front_group = _DotGroup("front", front_trials, style.ORANGE, size=10, opacity=1)
    groups = [
        _DotGroup("one repeat", repeats, style.SLATE, size=4, opacity=0.5),
        _DotGroup("partial", partial, style.VIOLET, size=6, opacity=0.75),
        _DotGroup("infeasible", infeasible, style.RED, size=6, opacity=0.75),
        _DotGroup("dominated", dominated, style.GREY, size=7, opacity=0.75),
        front_group,
    ]

    def coordinate(trial: Trial, objective: Objective) -> float:
        if trial._summary is not None and _stands_for_its_repeats(trial):
            return trial._summary.means[goal.objectives.index(objective)]
        return trial.scores[objective.metric]

    subplots = []
    for y, x in combinations(goal.objectives, 2):
        traces = []
        for group in groups:
            points = [
                Point(coordinate(trial, x), coordinate(trial, y), trial.id)
                for trial in group.trials
            ]
            # Only a front of two objectives is a staircase when it is seen in two dimensions.
            if group is front_group and len(goal.objectives) == 2:
                traces.append(style.lines([points], group.name, group.colour, 1.5, shape="vh"))
            labels = [context.label(trial) for trial in group.trials]
            dots = style.dots(
                points, labels, group.name, group.colour, size=group.size, opacity=group.opacity
            )
            traces.append(dots)
        subplots.append(Subplot(traces, style.objective_axis(x), style.objective_axis(y)))
    figure = style.grid_figure(subplots, sample.note, min_height=520)
    if context.selection.run._final.noise is not None:
        style.add_note(figure, "each configuration is drawn at the mean of its repeats")
    return figure


def _stands_for_its_repeats(trial: Trial) -> bool:
    return trial._summary is not None and trial._summary.best == trial.id
