"""The trials of a figure: which are drawn, in what colour, and with what label."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cached_property

from budwood.results.plots import style
from budwood.results.plots.style import text
from budwood.results.selection import Selection
from budwood.results.table import CONFIG_PREFIX
from budwood.results.trial import Trial

BEST = "best"
_CLASSES = {
    "infeasible": style.RED,
    "the rest": style.GREY,
    "top third": style.BLUE,
    "top tenth": style.GREEN,
    BEST: style.ORANGE,
}
"""In the order of drawing. Colours go by rank, which no outlier upsets."""
_LABELLED_PARAMETERS = 8


class Scene:
    def __init__(self, selection: Selection, metric: str | None) -> None:
        self.selection, self.trials, self.goal = selection, selection.trials, selection.goal
        self.metric = metric or next(iter(self.goal.metrics), "")
        self.objective = next((o for o in self.goal.objectives if o.metric == self.metric), None)
        self._labels: dict[int, str] = {}

    @cached_property
    def ranked(self) -> list[Trial]:
        if (objective := self.objective) is None or not self.goal.has_front:
            return self.selection.ranked
        return sorted(self.selection.ranked, key=lambda t: objective.loss(self.value(t)))

    @cached_property
    def scored(self) -> list[Trial]:
        return [t for t in self.trials if t.score is not None and t.status != "failed"]

    def value(self, trial: Trial) -> float:
        return trial.scores[self.metric]

    @cached_property
    def _places(self) -> dict[int, int]:
        return {trial.id: place for place, trial in enumerate(self.ranked)}

    def _class(self, trial: Trial) -> str:
        if (place := self._places.get(trial.id)) is None:
            return "the rest" if trial.feasible or trial.score is None else "infeasible"
        share = place / len(self.ranked)
        top = "top tenth" if share < 0.1 else "top third" if share < 1 / 3 else "the rest"
        return top if place else BEST

    def classes(self, trials: Iterable[Trial]) -> Iterator[tuple[str, str, list[Trial]]]:
        """A name and a colour, with their trials."""
        members: dict[str, list[Trial]] = {name: [] for name in _CLASSES}
        for trial in trials:
            members[self._class(trial)].append(trial)
        return ((name, _CLASSES[name], own) for name, own in members.items() if own)

    def thinned(self, trials: list[Trial], most: int) -> tuple[list[Trial], str]:
        """The leaders and the running trials, with a sample of the others; and a note of it."""
        if len(trials) <= most:
            return trials, ""
        running = [trial for trial in trials if trial.status == "running"][: most // 10]
        first = {trial.id for trial in (*self.ranked[: most // 10], *running)}
        chosen = [trial for trial in trials if trial.id in first]
        chosen += style.evenly([t for t in trials if t.id not in first], most - len(chosen))
        return chosen, f"{most:,} of {len(trials):,} trials: the leaders, and a sample"

    def label(self, trial: Trial) -> str:
        if trial.id not in self._labels:
            row, names = self.selection.row(trial), self.selection.parameters
            own = [(n.removeprefix(CONFIG_PREFIX), row[n]) for n in names if n in row]
            pairs = [*trial.scores.items(), *own[:_LABELLED_PARAMETERS]]
            parts = [f"<b>trial {trial.id}</b>, {trial.status}"]
            parts += [text(trial.reason, 70)] if trial.reason else []
            parts += [f"{text(name)}: {text(value)}" for name, value in pairs]
            self._labels[trial.id] = "<br>".join(parts)
        return self._labels[trial.id]

    def dots(self, points: dict[Trial, style.Point], size: float = 7) -> Iterator[style.Trace]:
        """A dot for each trial, in the colour of its class."""
        for name, colour, own in self.classes(points):
            marker = {"size": size + 4 * (name == BEST), "opacity": 1 if name == BEST else 0.75}
            labels = list(map(self.label, own))
            yield style.dots([points[t] for t in own], labels, name, colour, marker=marker)
