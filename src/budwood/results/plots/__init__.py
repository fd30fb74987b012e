"""The figures of a run, as plotly's plain data. Each view is a function of a `PlotContext`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from budwood.errors import did_you_mean
from budwood.results.plots import endings, front, lineage, parameters, progress, timeline
from budwood.results.plots.context import PlotContext
from budwood.results.plots.style import Figure, add_note
from budwood.results.selection import Selection
from budwood.results.table import CONFIG_PREFIX, column_of


@dataclass(frozen=True)
class _Requirement:
    """Something that a run must have for a view to make sense."""

    description: str
    is_met: Callable[[Selection], bool]


_ANY_TRIAL = _Requirement("a trial", lambda selection: bool(selection.run.trials))
_TRIALS_TO_COMPARE = _Requirement(
    "an objective and several trials",
    lambda selection: bool(selection.goal.objectives) and len(selection.run.trials) > 1,
)
_VARIED_PARAMETERS = _Requirement(
    "an objective and parameters that vary",
    lambda selection: bool(selection.goal.objectives and selection.parameters),
)
_SEVERAL_STEPS = _Requirement(
    "trials with several steps",
    lambda selection: any(trial._record.step > 1 for trial in selection.run.trials),
)
_SEVERAL_OBJECTIVES = _Requirement("several objectives", lambda selection: selection.goal.has_front)
_TRIALS_WITH_PARENTS = _Requirement(
    "trials that start from others",
    lambda selection: any(trial.parent is not None for trial in selection.run.trials),
)
_TRIALS_THAT_CONTINUE_OTHERS = _Requirement(
    "a population or a schedule",
    lambda selection: any(
        trial.parent is not None and trial._record.first_step > 0 for trial in selection.run.trials
    ),
)


@dataclass(frozen=True)
class View:
    """One kind of figure."""

    title: str
    draw: Callable[[PlotContext], Figure]
    requirement: _Requirement
    is_by_objective: bool = False
    """True if the figure shows one objective, which the user may choose."""
    log_axes: str = ""
    """The letters of the axes that the user may put on a log scale."""


VIEWS = {
    "best": View(
        "Best so far", progress.best, _TRIALS_TO_COMPARE, is_by_objective=True, log_axes="xy"
    ),
    "curves": View("Learning curves", progress.curves, _SEVERAL_STEPS, log_axes="xy"),
    "parallel": View(
        "Parallel coordinates", parameters.parallel, _VARIED_PARAMETERS, is_by_objective=True
    ),
    "importance": View(
        "Importance", parameters.importance, _VARIED_PARAMETERS, is_by_objective=True
    ),
    "parameters": View(
        "Score against each parameter",
        parameters.scatter,
        _VARIED_PARAMETERS,
        is_by_objective=True,
        log_axes="y",
    ),
    "front": View("Pareto front", front.front, _SEVERAL_OBJECTIVES, log_axes="xy"),
    "family": View("Family tree", lineage.family, _TRIALS_WITH_PARENTS),
    "schedule": View("The winner's schedule", lineage.schedule, _TRIALS_THAT_CONTINUE_OTHERS),
    "timeline": View("Timeline of the workers", timeline.timeline, _ANY_TRIAL),
    "endings": View("Why trials stopped", endings.endings, _ANY_TRIAL),
}


def metrics_for(view: str, selection: Selection) -> list[str]:
    """Return the metrics that a view offers, with its default first."""
    if view == "curves":
        names = [*selection.goal.metrics, *selection.numeric_metrics, "step_seconds"]
        return list(dict.fromkeys(names))
    if VIEWS[view].is_by_objective:
        return [objective.metric for objective in selection.goal.objectives]
    return []


def draw(view: str, selection: Selection, metric: str | None, titled: bool = False) -> Figure:
    """Draw a view of the selected trials, or raise ValueError with the reason why it cannot be.

    A `titled` figure can stand alone, outside the dashboard.
    """
    if view not in VIEWS:
        hint = did_you_mean(str(view), VIEWS) or f" There are: {', '.join(VIEWS)}."
        raise ValueError(f"there is no view {view!r}.{hint}")
    requirement = VIEWS[view].requirement
    if not requirement.is_met(selection):
        raise ValueError(f"the view {view!r} needs {requirement.description}")
    context = PlotContext(selection, _choose_metric(view, selection, metric))
    figure = VIEWS[view].draw(context)
    unscored_count = len(context.trials) - len(context.scored)
    if unscored_count and (VIEWS[view].is_by_objective or requirement is _SEVERAL_OBJECTIVES):
        add_note(figure, f"left out, as failed or without a score: {_trials(unscored_count)}")
    if selection.is_filtered:
        # Words such as "best", "front" and "winner" now mean something else than in the run.
        scope = f"Of {_trials(len(selection.trials), 'filtered ')}:"
        figure["layout"]["legend"]["title"] = {"text": scope, "font": {"size": 12}}
    if titled:
        layout = figure["layout"]
        title = VIEWS[view].title + (" (filtered)" if selection.is_filtered else "")
        layout["title"] = {"text": title, "x": 0.01, "y": 1, "pad": {"t": 22}}
        layout["margin"]["t"] += 36
        layout["paper_bgcolor"] = "white"
    return figure


def _trials(count: int, adjective: str = "") -> str:
    return f"{count:,} {adjective}{'trial' if count == 1 else 'trials'}"


def _choose_metric(view: str, selection: Selection, metric: str | None) -> str | None:
    """Check the metric that the user asked for, or return the view's default."""
    offered = metrics_for(view, selection)
    if metric is None:
        return offered[0] if offered else None
    if metric in offered:
        return metric
    # A curve may also show one of the fields that the menu lacks, such as "total_seconds".
    name = str(metric)
    is_reported = column_of(name) in selection.columns and not name.startswith(CONFIG_PREFIX)
    if view == "curves" and is_reported:
        return metric
    choices = f"one of {offered}" if offered else "no metric"
    raise ValueError(f"the view {view!r} takes {choices}, not {metric!r}")
