"""The figures of a run, as plotly's plain data. Each view is a function of a `PlotContext`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from budwood.errors import did_you_mean
from budwood.results import comparison
from budwood.results.contents import RunContents
from budwood.results.plots import (
    endings,
    front,
    job,
    lineage,
    means,
    pair,
    parameters,
    progress,
    runs,
    timeline,
)
from budwood.results.plots.context import PlotContext
from budwood.results.plots.style import Figure, add_note
from budwood.results.selection import Selection
from budwood.results.table import CONFIG_PREFIX, column_of
from budwood.wording import plural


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
_TWO_VARIED_PARAMETERS = _Requirement(
    "an objective and two parameters that vary",
    lambda selection: bool(selection.goal.objectives) and len(selection.parameters) > 1,
)
_FOLDS_OR_REPEATS = _Requirement(
    'score="mean" or repeats',
    lambda selection: selection.goal.score == "mean" or selection.run._final.noise is not None,
)
_A_JOB = _Requirement(
    "a job of bw.train",
    lambda selection: selection.run._record.kind == "train" and bool(selection.run.trials),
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
    needs_scores: bool = False
    """True if the figure has no place for a trial that has failed or has no score."""


VIEWS = {
    "best": View(
        "Best so far",
        progress.best,
        _TRIALS_TO_COMPARE,
        is_by_objective=True,
        needs_scores=True,
        log_axes="xy",
    ),
    "curves": View("Learning curves", progress.curves, _SEVERAL_STEPS, log_axes="xy"),
    "parallel": View(
        "Parallel coordinates",
        parameters.parallel,
        _VARIED_PARAMETERS,
        is_by_objective=True,
        needs_scores=True,
    ),
    "importance": View(
        "Importance",
        parameters.importance,
        _VARIED_PARAMETERS,
        is_by_objective=True,
        needs_scores=True,
    ),
    "parameters": View(
        "Score against each parameter",
        parameters.scatter,
        _VARIED_PARAMETERS,
        is_by_objective=True,
        log_axes="y",
        needs_scores=True,
    ),
    "pair": View(
        "Two parameters against the score", pair.pair, _TWO_VARIED_PARAMETERS, is_by_objective=True
    ),
    "means": View(
        "Means and their errors", means.means, _FOLDS_OR_REPEATS, log_axes="x", needs_scores=True
    ),
    "front": View(
        "Pareto front", front.front, _SEVERAL_OBJECTIVES, log_axes="xy", needs_scores=True
    ),
    "family": View("Family tree", lineage.family, _TRIALS_WITH_PARENTS),
    "schedule": View("The winner's schedule", lineage.schedule, _TRIALS_THAT_CONTINUE_OTHERS),
    "timeline": View("Timeline of the workers", timeline.timeline, _ANY_TRIAL),
    "endings": View("Why trials stopped", endings.endings, _ANY_TRIAL),
    "metrics": View("Metrics", progress.metrics_of_job, _A_JOB, log_axes="y"),
    "throughput": View("Throughput", job.throughput, _A_JOB),
    "workers": View("Workers", job.workers, _A_JOB),
}
RUNS_VIEW = "runs"
"""The view of several runs. It stands apart, as no filter and no single run applies to it."""


def metrics_for(view: str, selection: Selection) -> list[str]:
    """Return the metrics that a view offers, with its default first."""
    if view == "curves":
        names = [*selection.goal.metrics, *selection.numeric_metrics, "step_seconds"]
        return list(dict.fromkeys(names))
    if VIEWS[view].is_by_objective:
        return [objective.metric for objective in selection.goal.objectives]
    return []


def draw(
    view: str,
    selection: Selection,
    metric: str | None,
    titled: bool = False,
    chosen_parameters: Sequence[str] | None = None,
) -> Figure:
    """Draw a view of the selected trials, or raise ValueError with the reason why it cannot be.

    A `titled` figure can stand alone, outside the dashboard.
    """
    if view not in VIEWS:
        names = [*VIEWS, RUNS_VIEW]
        hint = did_you_mean(str(view), names) or f" There are: {', '.join(names)}."
        raise ValueError(f"there is no view {view!r}.{hint}")
    requirement = VIEWS[view].requirement
    if not requirement.is_met(selection):
        raise ValueError(f"the view {view!r} needs {requirement.description}")
    columns = _choose_parameters(view, selection, chosen_parameters)
    context = PlotContext(selection, _choose_metric(view, selection, metric), columns)
    figure = VIEWS[view].draw(context)
    unscored_count = len(context.trials) - len(context.scored)
    if unscored_count and VIEWS[view].needs_scores:
        unscored = plural(unscored_count, "trial")
        add_note(figure, f"not shown: {unscored} that failed or had no score")
    if selection.is_filtered:
        # Words such as "best", "front" and "winner" now mean something else than in the run.
        scope = f"Of {plural(len(selection.trials), 'filtered trial')}:"
        figure["layout"]["legend"]["title"] = {"text": scope, "font": {"size": 12}}
    if titled:
        _add_title(figure, VIEWS[view].title + (" (filtered)" if selection.is_filtered else ""))
    return figure


def draw_runs(compared: Sequence[RunContents], metric: str | None) -> Figure:
    """Draw the view of several runs as a figure that can stand alone."""
    named_runs = comparison.name_runs(compared)
    figure = runs.compare(named_runs, metric)
    add_note(figure, *comparison.goal_warnings(named_runs))
    _add_title(figure, "Progress of the runs")
    return figure


def _add_title(figure: Figure, title: str) -> None:
    layout = figure["layout"]
    layout["title"] = {"text": title, "x": 0.01, "y": 1, "pad": {"t": 22}}
    layout["margin"]["t"] += 36
    layout["paper_bgcolor"] = "white"


def _choose_parameters(view: str, selection: Selection, names: Sequence[str] | None) -> list[str]:
    """Check the parameters that the user asked for, and return their columns."""
    if view != "pair":
        if names is not None:
            raise ValueError(f"only the view 'pair' takes parameters, and {view!r} does not")
        return []
    if names is None:
        return selection.parameters[:2]
    if not isinstance(names, list | tuple) or len(names) != 2 or names[0] == names[1]:
        raise ValueError(f"parameters must be the names of two different parameters, not {names!r}")
    offered = parameter_names(selection)
    for name in names:
        if name not in offered:
            hint = did_you_mean(str(name), offered) or f" There are: {', '.join(offered)}."
            raise ValueError(f"{name!r} is not a parameter that varies in this run.{hint}")
    return [CONFIG_PREFIX + name for name in names]


def parameter_names(selection: Selection) -> list[str]:
    """Return the names of the parameters from which the user may choose a pair."""
    return [column.removeprefix(CONFIG_PREFIX) for column in selection.parameters]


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
