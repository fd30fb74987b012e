"""How trials, and the run, improve."""

from __future__ import annotations

from budwood.results.plots import style
from budwood.results.plots.scene import BEST, Scene
from budwood.results.plots.style import Figure, Point, axis, counting_axis, range_without_outliers
from budwood.results.trial import Trial

_MOST_CURVES, _MOST_DOTS, _MOST_POINTS = 300, 1000, 30_000
_ON_A_CURVE = "trial %{customdata}<br>step %{x}<br>%{y:.5g}<extra></extra>"


def _curve(scene: Scene, trial: Trial, most: int) -> list[Point]:
    """That of a copy branches off its parent's."""
    entries, start = trial.history, trial._record.first_step
    if trial.parent is not None and start:
        entries = [scene.selection.run.trials[trial.parent]._entry_at(start), *entries]
    entries = [entry for entry in entries if style.is_finite(entry.get(scene.metric))]
    return [(e["step"], e[scene.metric], trial.id) for e in style.evenly(entries, most)]


def curves(scene: Scene) -> Figure:
    trials, note = scene.thinned(scene.trials, _MOST_CURVES)
    paths = {t: _curve(scene, t, min(_MOST_POINTS // len(trials), 2000)) for t in trials}
    traces = []
    for name, colour, own in scene.classes(trials):
        width, opacity = (3, 1) if name == BEST or len(trials) == 1 else (1.3, 0.7)
        hover = {"hoverinfo": None, "hovertemplate": _ON_A_CURVE, "opacity": opacity}
        traces.append(style.lines(map(paths.__getitem__, own), name, colour, width, **hover))
    traces += scene.dots({trial: path[-1] for trial, path in paths.items() if path}, size=4)
    last = max((path[-1][0] for path in paths.values() if path), default=0)
    values = [point[1] for path in paths.values() for point in style.evenly(path, 3)]
    axes = {
        "xaxis": counting_axis("step", last),
        "yaxis": axis(scene.metric, **range_without_outliers(values)),
    }
    return style.figure(traces, 380, note, showlegend=len(trials) > 1, **axes)


def best(scene: Scene) -> Figure:
    assert scene.objective is not None
    records: list[Trial] = []
    for trial in sorted(scene.ranked, key=lambda trial: trial.id):
        loss = scene.objective.loss
        if not records or loss(scene.value(trial)) < loss(scene.value(records[-1])):
            records.append(trial)
    steps: list[Point] = [(trial.id, scene.value(trial), trial.id) for trial in records]
    steps += [(scene.trials[-1].id, *steps[-1][1:])] if steps else []
    trials, note = scene.thinned(scene.scored, _MOST_DOTS)
    points = {trial: (trial.id, scene.value(trial), trial.id) for trial in (*trials, *records)}
    line = style.lines([steps], "best so far", style.ORANGE, 2, line={"shape": "hv"})
    traces = [line | {"showlegend": False}, *scene.dots(points, 4 if note else 7)]
    y = axis(scene.metric, **range_without_outliers(map(scene.value, trials)))
    return style.figure(
        traces, 380, note, xaxis=counting_axis("trial", len(scene.selection.run.trials)), yaxis=y
    )


def history(scene: Scene, metrics: list[str]) -> Figure:
    """Of one trial, with a panel for each metric."""
    panels: list[style.Panel] = []
    for metric in metrics:
        path = _curve(Scene(scene.selection, metric), scene.trials[0], 500)
        looks = {"hoverinfo": None, "hovertemplate": _ON_A_CURVE, "showlegend": False}
        looks |= {"mode": "lines+markers" if len(path) < 40 else "lines"}
        line = style.lines([path], "history", style.GREEN, 2, **looks)
        panels.append(([line], counting_axis("step", scene.trials[0]._record.step), axis(metric)))
    return style.panels(panels, least_height=280)
