"""Who started from whom, and the configurations that the winner went through."""

from __future__ import annotations

from budwood.results.plots import style
from budwood.results.plots.scale import Scale
from budwood.results.plots.scene import Scene
from budwood.results.plots.style import Figure, Panel, Point, axis
from budwood.results.trial import Trial

_MOST_TRIALS, _MOST_PARAMETERS = 2000, 12
_WINNER = "the winner's line"


def _winner(scene: Scene) -> Trial | None:
    is_job = scene.selection.run._record.kind == "train"
    return next(iter(scene.trials[-1:] if is_job else scene.ranked), None)


def _ancestors(scene: Scene, trial: Trial | None) -> list[Trial]:
    """Oldest first, and ending in itself."""
    line = [trial] if trial else []
    while line and (parent := line[-1].parent) is not None:
        line.append(scene.selection.run.trials[parent])
    return line[::-1]


class _Tree:
    """A member of a population keeps its row. A warm start begins where its donor was scored."""

    def __init__(self, trials: list[Trial]) -> None:
        self.rows: list[int] = []
        self._trials, self._shifts, self.count = trials, list[int](), 0
        for trial in trials:
            self.rows.append(self.count if trial.replaces is None else self.rows[trial.replaces])
            self.count += trial.replaces is None
            shift = 0 if trial.parent is None else self._shifts[trial.parent]
            is_warm = trial.parent is not None and not trial._record.first_step
            self._shifts.append(shift + (trials[trial.parent or 0].step if is_warm else 0))

    def at(self, trial: Trial, step: float) -> Point:
        return self._shifts[trial.id] + step, self.rows[trial.id], trial.id

    def branch(self, trial: Trial, end: float) -> list[Point]:
        """From its parent's row into its own, and along that."""
        start = trial._record.first_step
        if trial.parent is None:
            return [self.at(trial, start), self.at(trial, end)]
        x, row, _ = self.at(trial, start)
        reach, above = min(0.8, (end - start) * 0.8), self.rows[trial.parent]
        bend = [
            (x + reach * share, above + (row - above) * share**2 * (3 - 2 * share), trial.id)
            for share in (n / 8 for n in range(9))
        ]
        return [*bend, self.at(trial, end)]


def family(scene: Scene) -> Figure:
    tree, line = _Tree(scene.selection.run.trials), _ancestors(scene, _winner(scene))
    trials, note = scene.thinned(scene.trials, _MOST_TRIALS)
    branches = (tree.branch(trial, trial._record.step) for trial in trials)
    ends = [child._record.first_step for child in line[1:]] + [0]
    path = [
        point
        for trial, end in zip(line, ends, strict=False)
        for point in tree.branch(trial, end or trial.step)
    ]
    traces = [
        style.lines(branches, "branches", style.SLATE, 1.3, opacity=0.7, showlegend=False),
        style.lines([path], _WINNER, style.ORANGE, 4),
        *scene.dots({trial: tree.at(trial, trial._record.step) for trial in trials}, 8),
    ]
    rows = axis("member", autorange="reversed", showgrid=False, dtick=-(-tree.count // 24))
    height = min(max(140 + 34 * tree.count, 300), 720)
    return style.figure(traces, height, note, xaxis=axis("step"), yaxis=rows)


def schedule(scene: Scene) -> Figure:
    line = _ancestors(scene, _winner(scene))
    starts = [n for n, trial in enumerate(line) if not trial._record.first_step]
    line = line[starts[-1] if starts else 0 :]
    others, note = scene.thinned(scene.trials, _MOST_TRIALS)
    panels: list[Panel] = []
    for column in scene.selection.parameters[:_MOST_PARAMETERS]:
        scale, row = Scale(scene.selection, column), scene.selection.row

        def at(trial: Trial, step: int, scale: Scale = scale) -> Point:
            value = scene.selection.row(trial)[scale.column]
            return step, scale.position(value), trial.id

        own = [trial for trial in line if column in row(trial)]
        points = [at(trial, trial._record.first_step) for trial in own]
        end = [at(trial, trial.step) for trial in own[-1:]]
        records = ((t, t._record) for t in others if column in row(t))
        rest = ([at(trial, r.first_step), at(trial, r.step)] for trial, r in records)
        traces = [
            style.lines(rest, "other trials", style.SLATE, 1.3, opacity=0.5),
            style.lines([points + end], _WINNER, style.ORANGE, 3, line={"shape": "hv"}),
            style.dots(points, list(map(scene.label, own)), _WINNER, style.ORANGE),
        ]
        panels.append((traces, axis("step"), scale.axis()))
    return style.panels(panels, note, least_height=320)
