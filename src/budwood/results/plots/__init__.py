"""The figures of a run, as plotly's plain data. Each view is a function of a `Scene`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from budwood.errors import did_you_mean
from budwood.results.plots import front, lineage, parameters, progress, timeline
from budwood.results.plots.scene import Scene
from budwood.results.plots.style import Figure
from budwood.results.selection import Selection
from budwood.results.table import CONFIG_PREFIX, column_of
from budwood.trial.metrics import OWN_FIELDS


@dataclass(frozen=True)
class _Need:
    what: str
    is_met: Callable[[Selection], bool]


_TRIALS = _Need("a trial", lambda s: bool(s.run.trials))
_RIVALS = _Need(
    "an objective and several trials", lambda s: bool(s.goal.objectives and s.run.trials[1:])
)
_VARIETY = _Need(
    "an objective and parameters that vary", lambda s: bool(s.goal.objectives and s.parameters)
)
_STEPS = _Need("trials with several steps", lambda s: any(t._record.step > 1 for t in s.run.trials))
_FRONT = _Need("several objectives", lambda s: s.goal.has_front)
_PARENTS = _Need(
    "trials that start from others", lambda s: any(t.parent is not None for t in s.run.trials)
)
_COPIES = _Need(
    "a population or a schedule",
    lambda s: any(t.parent is not None and t._record.first_step for t in s.run.trials),
)


@dataclass(frozen=True)
class View:
    title: str
    draw: Callable[[Scene], Figure]
    need: _Need
    is_by_objective: bool = False
    log_axes: str = ""
    """Those that may be put on a log scale."""


VIEWS = {
    "best": View("Best so far", progress.best, _RIVALS, True, "xy"),
    "curves": View("Learning curves", progress.curves, _STEPS, False, "xy"),
    "parallel": View("Parallel coordinates", parameters.parallel, _VARIETY, True),
    "importance": View("Importance", parameters.importance, _VARIETY, True),
    "parameters": View("Score against each parameter", parameters.scatter, _VARIETY, True, "y"),
    "front": View("Pareto front", front.front, _FRONT, False, "xy"),
    "family": View("Family tree", lineage.family, _PARENTS),
    "schedule": View("The winner's schedule", lineage.schedule, _COPIES),
    "timeline": View("Timeline of the workers", timeline.timeline, _TRIALS),
    "endings": View("Why trials stopped", timeline.endings, _TRIALS),
}


def metrics_for(view: str, selection: Selection) -> list[str]:
    """Those that the view can show, with its default first."""
    objectives = [objective.metric for objective in selection.goal.objectives]
    if view != "curves":
        return objectives if VIEWS[view].is_by_objective else []
    trials = selection.run._ranked[:10] or selection.run.trials[-10:]
    entries = (entry for trial in trials for entry in trial.history[:50] + trial.history[-50:])
    numbers = (k for entry in entries for k, v in entry.items() if type(v) in (int, float))
    own = (name for name in numbers if name not in OWN_FIELDS)
    return list(dict.fromkeys([*selection.goal.metrics, *own, "step_seconds"]))


def draw(view: str, selection: Selection, metric: str | None, titled: bool = False) -> Figure:
    if view not in VIEWS:
        hint = did_you_mean(str(view), VIEWS) or f" There are: {', '.join(VIEWS)}."
        raise ValueError(f"there is no view {view!r}.{hint}")
    chosen, known = VIEWS[view], metrics_for(view, selection)
    if not chosen.need.is_met(selection):
        raise ValueError(f"the view {view!r} needs {chosen.need.what}")
    if metric not in (None, *known):
        is_reported = view == "curves" and column_of(str(metric)) in selection.columns
        if not is_reported or str(metric).startswith(CONFIG_PREFIX):
            offer = f"one of {known}" if known else "no metric"
            raise ValueError(f"the view {view!r} takes {offer}, not {metric!r}")
    figure = chosen.draw(Scene(selection, metric or next(iter(known), None)))
    if titled:
        figure["layout"]["title"] = {"text": chosen.title, "x": 0.01, "y": 1, "pad": {"t": 22}}
        figure["layout"]["margin"]["t"] += 36
        figure["layout"]["paper_bgcolor"] = "white"
    return figure
