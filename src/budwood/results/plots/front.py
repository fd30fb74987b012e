"""The Pareto front, for each pair of objectives."""

from __future__ import annotations

from itertools import combinations

from budwood.core.ranking import pareto
from budwood.results.plots import style
from budwood.results.plots.scene import Scene
from budwood.results.plots.style import Figure, Panel, axis

_MOST_DOTS = 2000


def front(scene: Scene) -> Figure:
    goal, trials = scene.goal, scene.selection.run.trials
    losses = {trial.id: goal.losses(trial._record.scores) for trial in scene.ranked}
    leaders = [trials[number] for number in pareto.front(losses)]
    shown, note = scene.thinned(scene.scored, _MOST_DOTS)
    others = sorted(set(shown).difference(leaders), key=lambda trial: trial.id)
    groups = {
        ("infeasible", style.RED, 5): [trial for trial in others if not trial.feasible],
        ("dominated", style.GREY, 6): [trial for trial in others if trial.feasible],
        ("front", style.ORANGE, 10): leaders,
    }
    panels: list[Panel] = []
    for y, x in combinations(goal.objectives, 2):
        traces = []
        for (name, colour, size), own in groups.items():
            points = [(trial.scores[x.metric], trial.scores[y.metric], trial.id) for trial in own]
            if own is leaders and len(goal.objectives) == 2:
                traces.append(style.lines([points], name, colour, 1.5, line={"shape": "vh"}))
            marker = {"size": size, "opacity": 1 if own is leaders else 0.65}
            traces.append(style.dots(points, [*map(scene.label, own)], name, colour, marker=marker))
        titles = (axis(f"{objective.metric} ({objective.direction})") for objective in (x, y))
        panels.append((traces, next(titles), next(titles)))
    return style.panels(panels, note, least_height=520)
