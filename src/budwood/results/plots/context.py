"""The trials of a figure: which are drawn, in what colour, and with what label."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from enum import Enum
from functools import cached_property
from typing import NamedTuple

from budwood.protocol.goal import Objective
from budwood.results.plots import style
from budwood.results.plots.intervals import Activity, activity_of
from budwood.results.plots.style import Point, Trace, label_text
from budwood.results.selection import Selection
from budwood.results.table import CONFIG_PREFIX
from budwood.results.trial import Trial

_PARAMETERS_IN_A_LABEL = 8


class Tier(Enum):
    """How well a trial ranks. Colours go by rank rather than by score, so no outlier upsets them.

    The tiers are drawn in this order, which puts the best trials on top.
    """

    INFEASIBLE = ("infeasible", style.RED)
    PARTIAL = ("partial", style.VIOLET)
    REST = ("the rest", style.GREY)
    TOP_THIRD = ("top third", style.BLUE)
    TOP_TENTH = ("top tenth", style.GREEN)
    BEST = ("best", style.ORANGE)

    def __init__(self, title: str, colour: str) -> None:
        self.title = title
        self.colour = colour


class Sample(NamedTuple):
    """The trials that a figure has room for."""

    trials: list[Trial]
    note: str
    """Tells the reader that trials were left out. The note is empty if none were."""


class PlotContext:
    """The selected trials and the metric that one figure shows."""

    def __init__(
        self, selection: Selection, metric: str | None, parameters: Sequence[str] = ()
    ) -> None:
        self.selection = selection
        self.parameters = parameters
        """The columns of the parameters that the user has chosen, in a view that takes some."""
        self.trials = selection.trials
        self.all_trials = selection.run.trials
        """The trials of the whole run, by id, whether or not they pass the filter."""
        self.goal = selection.goal
        self.metric = metric or next(iter(self.goal.metrics), "")
        self._labels: dict[int, str] = {}

    @cached_property
    def objective(self) -> Objective | None:
        """The objective that the figure's metric belongs to, if there is one."""
        for objective in self.goal.objectives:
            if objective.metric == self.metric:
                return objective
        return None

    @cached_property
    def activity(self) -> Activity:
        """What the processes of the whole run have done, and when."""
        return activity_of(self.all_trials, self.selection.run._is_live)

    @cached_property
    def ranked(self) -> list[Trial]:
        """The feasible trials that have not failed, best first by the figure's objective."""
        if self.objective is None or not self.goal.has_front:
            return self.selection.ranked
        return sorted(self.selection.ranked, key=self.loss)

    @cached_property
    def scored(self) -> list[Trial]:
        """The trials that have a score and have not failed, whether feasible or not."""
        return [
            trial for trial in self.trials if trial.score is not None and trial.status != "failed"
        ]

    def value(self, trial: Trial) -> float:
        """Return the figure's metric at the step of the trial's score."""
        return trial.scores[self.metric]

    def mean(self, trial: Trial) -> float:
        """Return the mean of the figure's metric over the repeats of a trial's configuration."""
        if trial._summary is None:
            return self.value(trial)
        return trial._summary.means[self.goal.metrics.index(self.metric)]

    def loss(self, trial: Trial) -> float:
        """Return the `mean` of the figure's objective, turned so that lower is better."""
        assert self.objective is not None
        return self.objective.loss(self.mean(trial))

    def by_tier(self, trials: Iterable[Trial]) -> dict[Tier, list[Trial]]:
        """Group trials by tier, in the order of drawing. Empty tiers are left out."""
        groups: dict[Tier, list[Trial]] = {tier: [] for tier in Tier}
        for trial in trials:
            groups[self._tier_of(trial)].append(trial)
        return {tier: group for tier, group in groups.items() if group}

    @cached_property
    def _rank_by_id(self) -> dict[int, int]:
        return {trial.id: rank for rank, trial in enumerate(self.ranked)}

    def _tier_of(self, trial: Trial) -> Tier:
        rank = self._rank_by_id.get(trial.id)
        if trial.partial:
            return Tier.PARTIAL
        if rank is None:
            breaks_a_constraint = trial.score is not None and not trial.feasible
            return Tier.INFEASIBLE if breaks_a_constraint else Tier.REST
        if rank == 0:
            return Tier.BEST
        share_ahead = rank / len(self.ranked)
        if share_ahead < 1 / 10:
            return Tier.TOP_TENTH
        if share_ahead < 1 / 3:
            return Tier.TOP_THIRD
        return Tier.REST

    def sample(self, trials: list[Trial], limit: int) -> Sample:
        """Choose up to `limit` trials: the best, the running, and an even sample of the others."""
        if len(trials) <= limit:
            return Sample(trials, "")
        tenth = limit // 10
        running = [trial for trial in trials if trial.status == "running"]
        favoured_ids = {trial.id for trial in self.ranked[:tenth] + running[:tenth]}
        chosen = [trial for trial in trials if trial.id in favoured_ids]
        others = [trial for trial in trials if trial.id not in favoured_ids]
        chosen += style.sample_evenly(others, limit - len(chosen))
        return Sample(chosen, f"{limit:,} of {len(trials):,} trials: the leaders, and a sample")

    def label(self, trial: Trial) -> str:
        """Return the text that is shown while the pointer is over one of the trial's dots."""
        if trial.id not in self._labels:
            self._labels[trial.id] = self._make_label(trial)
        return self._labels[trial.id]

    def _make_label(self, trial: Trial) -> str:
        row = self.selection.row(trial)
        parameters = [
            (column.removeprefix(CONFIG_PREFIX), row[column])
            for column in self.selection.parameters
            if column in row
        ]
        lines = [f"<b>trial {trial.id}</b>, {trial.status}"]
        if trial.partial:
            lines.append("a partial score, which cannot win")
        if trial.reason:
            lines.append(label_text(trial.reason, 70))
        for name, value in [*trial.scores.items(), *parameters[:_PARAMETERS_IN_A_LABEL]]:
            lines.append(f"{label_text(name)}: {label_text(value)}")
        if len(parameters) > _PARAMETERS_IN_A_LABEL:
            lines.append(f"and {len(parameters) - _PARAMETERS_IN_A_LABEL} more: click to see all")
        return "<br>".join(lines)

    def dots(self, points: dict[Trial, Point], size: float = 7) -> list[Trace]:
        """Return traces that have a dot for each trial, in the colour of the trial's tier."""
        traces = []
        for tier, trials in self.by_tier(points).items():
            is_best = tier is Tier.BEST
            trace = style.dots(
                [points[trial] for trial in trials],
                [self.label(trial) for trial in trials],
                tier.title,
                tier.colour,
                size=size + 4 if is_best else size,
                opacity=1 if is_best else 0.75,
            )
            traces.append(trace)
        return traces
