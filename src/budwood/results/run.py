"""`Run`, the results of a whole run, and `load`, which reads them from a run folder."""

from __future__ import annotations

import os
import warnings
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from budwood.core.ranking.final import FinalRanking
from budwood.errors import StorageError, needs
from budwood.layout import Layout
from budwood.protocol.records import DRIVER_KILLED, TrialRecord
from budwood.results.revisions import outdated_job_note, ranking_note
from budwood.results.table import Row, rows_of
from budwood.results.trial import Trial, short_repr
from budwood.space.values import ResultConfigCodec
from budwood.store import lock
from budwood.store.reader import Reader, ReportRow, snapshot
from budwood.store.schema import RunRecord
from budwood.wording import plural

if TYPE_CHECKING:
    import pandas
    from plotly.graph_objects import Figure

_TRIALS_IN_A_NOTEBOOK = 10


class Run:
    """The results of a run, as they were when this object was made.

    `bw.tune`, `bw.train` and `bw.load` each return a `Run`.

    Attributes:
        path: The run folder.
        trials: Every `bw.Trial` of the run, in order of creation.
        reason: Why the run ended. This is None while the run is going on, and after the run was
            killed.
        time_spent: A dict with the seconds that the workers spent on "training", "saving",
            "restoring", "deciding" and "waiting".
    """

    def __init__(
        self,
        layout: Layout,
        run: RunRecord,
        records: Sequence[TrialRecord],
        reader: Reader,
        objects: dict[str, Any] | None = None,
    ) -> None:
        reports_by_trial: defaultdict[int, list[ReportRow]] = defaultdict(list)
        for row in reader.reports():
            reports_by_trial[row.trial].append(row)
        codec = ResultConfigCodec(objects)
        reports_of = reports_by_trial.__getitem__
        goal = run.goal
        self._final = final = FinalRanking(records, goal)

        self.path: Path = layout.root
        self.reason: str | None = run.reason
        self.time_spent: dict[str, float] = dict(run.time_spent)
        self.trials: list[Trial] = [
            Trial(record, records, run, layout, codec, reports_of, final) for record in records
        ]
        self._record = run
        self._goal = goal
        self._is_live = False
        """True if a driver was at work on the run when it was read."""
        self._ranked = [self.trials[trial_id] for trial_id in final.ids]
        """The feasible trials that have a whole score and have not failed, best first."""
        self._best = self._find_best()
        self._ranking_note = ranking_note(records, run, final)
        """What to tell the user if the ranking has scores from other code or data."""
        self._job_note = outdated_job_note(records, run)

    @cached_property
    def best(self) -> Trial | None:
        """The trial with the best score, or None if no trial can win. For `bw.train`, the job.

        A trial cannot win if it failed, breaks a constraint, or has a partial score. With repeats,
        this is a trial of the configuration with the best mean.
        """
        self._warn_of_outdated_scores()
        return self._best

    def _warn_of_outdated_scores(self) -> None:
        note = self._ranking_note or self._job_note
        if note is not None:
            # The level is that of the user's line, above the property and its cache.
            warnings.warn(note, stacklevel=4)

    def _find_best(self) -> Trial | None:
        if self._record.kind == "train":
            # A job that follows a schedule is a chain of trials, of which the last is the result.
            return self.trials[-1] if self.trials else None
        return self._ranked[0] if self._ranked else None

    @cached_property
    def front(self) -> list[Trial]:
        """The Pareto front, as a list of trials.

        These are the feasible trials that no other trial beats in one objective without being worse
        in another. They are in order of the first objective, so `best` comes first.
        """
        self._warn_of_outdated_scores()
        return self._front

    @cached_property
    def _front(self) -> list[Trial]:
        return [self.trials[trial_id] for trial_id in self._final.front]

    @property
    def _winners(self) -> list[Trial]:
        """The run's result: the job, the Pareto front, or the best trial."""
        if self._goal.has_front and self._record.kind != "train":
            return self._front
        return [] if self._best is None else [self._best]

    @cached_property
    def findings(self) -> list[str]:
        """What the run has learned besides its winner, as a list of sentences.

        A finding says, for example, that the winner's lead is within the noise, or that a best
        value lies at the edge of its range. Most runs have no finding or one.
        """
        from budwood.results.findings import findings_of

        return findings_of(self)

    def importance(self, metric: str | None = None) -> dict[str, float]:
        """Return a dict with each parameter's share in how a metric varies, largest first.

        The shares add up to 1. `metric` names an objective or a constrained metric, and is the
        first objective by default.
        """
        from budwood.results.importance import metric_importance

        return metric_importance(self.trials, self._goal, metric)

    def plot(
        self,
        view: str,
        *,
        metric: str | None = None,
        where: str | None = None,
        parameters: Sequence[str] | None = None,
        others: Sequence[Run] | None = None,
    ) -> Figure:
        """Draw one of the dashboard's figures, as plotly's `Figure`. This needs the extra `ui`.

        Args:
            view: "curves", "best", "parallel", "importance", "parameters", "pair", "means",
                "front", "family", "schedule", "timeline", "endings" or "runs". A job of `bw.train`
                also has "metrics", "throughput" and "workers".
            metric: An objective other than the first. For "curves", and for "runs" of jobs, it may
                be any metric.
            where: A filter, as in "lr < 0.01, status = completed".
            parameters: For "pair", the names of the parameters on the x axis and on the y axis.
            others: For "runs", the runs to compare with this run.
        """
        with needs("ui", "run.plot"):
            from plotly.graph_objects import Figure

        from budwood.results import plots
        from budwood.results.selection import Selection

        if view != plots.RUNS_VIEW:
            if others is not None:
                raise ValueError(f"only the view 'runs' takes others, and {view!r} does not")
            return Figure(
                plots.draw(
                    view, Selection(self, where), metric, titled=True, chosen_parameters=parameters
                )
            )
        if where is not None or parameters is not None:
            raise ValueError("the view 'runs' shows whole runs, and takes no where or parameters")
        are_runs = isinstance(others, list | tuple) and all(type(run) is Run for run in others)
        if not (others and are_runs):
            raise TypeError(f"the view 'runs' needs others=[...], a list of runs, not {others!r}")
        return Figure(plots.draw_runs([self, *others], metric))

    def to_pandas(self, *, history: bool = False) -> pandas.DataFrame:
        """Return a data frame with each trial's configuration, metrics, notes and files in a row.

        A metric has its value at the step of the trial's score. If that step lacks the metric, the
        metric has its last value, and the column `step_of.NAME` gives the step of that value.

        With `history=True`, the data frame has a row for each step of each trial instead.
        """
        with needs("pandas", "run.to_pandas"):
            import pandas

        return pandas.DataFrame(rows_of(self.trials, history))

    @cached_property
    def _rows(self) -> list[Row]:
        """The row of each trial, by the trial's id."""
        return rows_of(self.trials)

    def _count_trials(self) -> str:
        """Return text such as "3 trials (2 completed, 1 failed)"."""
        counts = Counter(trial.status for trial in self.trials)
        by_status = ", ".join(f"{count} {status}" for status, count in counts.most_common())
        return f"{plural(len(self.trials), 'trial')} ({by_status or 'none yet'})"

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r}, {self._count_trials()}, best={self._best!r})"

    def _repr_html_(self) -> str:
        """Show the leading trials as a table in a notebook."""
        from html import escape

        def html_row(tag: str, values: list[Any]) -> str:
            cells = "".join(f"<{tag}>{escape(str(value))}</{tag}>" for value in values)
            return f"<tr>{cells}</tr>"

        metrics = list(dict.fromkeys(self._goal.metrics))
        leaders = self._front if self._goal.has_front else self._ranked
        rows = [html_row("th", ["trial", "status", *metrics, "step", "config"])]
        for trial in (leaders or self.trials)[:_TRIALS_IN_A_NOTEBOOK]:
            scores = [trial.scores.get(metric) for metric in metrics]
            config = short_repr(trial.config)
            status = f"{trial.status} (inexact)" if trial.inexact else trial.status
            if trial.outdated:
                status += " (outdated)"
            rows.append(html_row("td", [trial.id, status, *scores, trial.step, config]))
        title = f"<code>{escape(str(self.path))}</code>: {self._count_trials()}"
        if self._ranking_note is not None:
            title += f"; {self._ranking_note}"
        return f"<p>{title}</p><table>{''.join(rows)}</table>"


def load(path: str | os.PathLike[str]) -> Run:
    """Read the run in the folder `path`, and return a `bw.Run`.

    Reading is safe while the run is going on, and starts no work. If a configuration holds a class
    or another object, that value comes back as its name.

    >>> import budwood as bw, tempfile
    >>> with tempfile.TemporaryDirectory() as path:
    ...     space = {"x": bw.grid([3, 1])}
    ...     _ = bw.tune(lambda c: c["x"], space, minimize="y", path=path, quiet=True)
    ...     bw.load(path).best.config
    {'x': 1}
    """
    layout = Layout.at(path)
    was_locked = lock.is_held(layout)
    with snapshot(layout) as reader:
        run = reader.run()
        if run is None:
            raise StorageError(f"the run at {layout.root} has recorded nothing yet")
        records = reader.trials()
        layout.remote = run.remote
        # The lock is tested both before and after, as a driver may start or end during the read.
        has_driver = was_locked or lock.is_held(layout)
        # The trials of a Tuner run in the user's own processes, and so can outlive the Tuner.
        # Those of a SearchCV cannot, although it has a Tuner too.
        if not has_driver and (run.kind != "Tuner" or layout.search_terms.exists()):
            _mark_interrupted(records)
        loaded = Run(layout, run, records, reader)
    loaded._is_live = has_driver and run.reason is None
    return loaded


def _mark_interrupted(records: list[TrialRecord]) -> None:
    """Correct the status of the trials that were running when their driver was killed."""
    for record in records:
        if record.status == "running":
            record.status = record.idle_status
            record.reason = DRIVER_KILLED
