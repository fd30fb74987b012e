"""The record of a whole run."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from budwood.errors import StorageError, needs
from budwood.layout import Layout
from budwood.protocol.records import DRIVER_KILLED, TrialRecord
from budwood.results.selection import Selection
from budwood.results.table import Row, rows_of
from budwood.results.trial import Trial, short_repr
from budwood.space.values import ResultConfigCodec
from budwood.store import lock
from budwood.store.reader import Reader, ReportRow, snapshot
from budwood.store.schema import RunRecord

if TYPE_CHECKING:
    import pandas
    from plotly.graph_objects import Figure


class Run:
    """A run as it was when this object was made.

    Attributes:
        path: The run folder.
        trials: Every trial, in order of creation.
        best: The feasible trial with the best score that did not fail, or None; for `bw.train`,
            the job.
        reason: Why the run ended; None while it runs, or if its driver was killed.
        time_spent: The workers' seconds of training, saving, restoring, deciding and waiting.
    """

    def __init__(
        self,
        layout: Layout,
        run: RunRecord,
        records: list[TrialRecord],
        reader: Reader,
        objects: dict[str, Any] | None = None,
    ) -> None:
        reports: defaultdict[int, list[ReportRow]] = defaultdict(list)
        for row in reader.reports():
            reports[row[0]].append(row)
        names, goal, rows_of = ResultConfigCodec(objects), run.goal, reports.__getitem__
        self.path: Path = layout.root
        self.reason: str | None = run.reason
        self.time_spent: dict[str, float] = dict(run.time_spent)
        self.trials: list[Trial] = [Trial(r, records, run, layout, names, rows_of) for r in records]
        scored = (r for r in records if goal.is_met(r.scores) and r.status != "failed")
        self._losses = {record.id: goal.losses(record.scores) for record in scored}
        self._ranked = [self.trials[n] for n in sorted(self._losses, key=self._losses.__getitem__)]
        self._goal, self._record, self._is_live = goal, run, False
        self.best: Trial | None = next(
            iter(self.trials[-1:] if run.kind == "train" else self._ranked), None
        )

    @cached_property
    def front(self) -> list[Trial]:
        """The Pareto front: the feasible trials that no other beats without losing somewhere.

        It is in order of the first objective, so `best` comes first.
        """
        from budwood.core.ranking.pareto import front

        return [self.trials[number] for number in front(self._losses)]

    def importance(self, metric: str | None = None) -> dict[str, float]:
        """Each parameter's share in how an objective varies, largest first. They add up to 1.

        `metric` is an objective or a constrained metric; by default the first objective.
        """
        from budwood.results.importance import importance_in

        return importance_in(self.trials, self._goal, metric)

    def plot(self, view: str, *, metric: str | None = None, where: str | None = None) -> Figure:
        """One of the dashboard's figures, as plotly's `Figure`. It needs the extra `ui`.

        Args:
            view: "curves", "best", "parallel", "importance", "parameters", "front", "family",
                "schedule", "timeline" or "endings".
            metric: An objective other than the first; for "curves", any metric.
            where: A filter, as in "lr < 0.01, status = completed".
        """
        with needs("ui", "run.plot"):
            from plotly.graph_objects import Figure

        from budwood.results import plots

        return Figure(plots.draw(view, Selection(self, where), metric, titled=True))

    def to_pandas(self, *, history: bool = False) -> pandas.DataFrame:
        """A row for each trial, with its metrics at its score; with `history`, for each step."""
        with needs("pandas", "run.to_pandas"):
            import pandas

        return pandas.DataFrame(rows_of(self.trials, history))

    @cached_property
    def _rows(self) -> list[Row]:
        return rows_of(self.trials)

    def _summary(self) -> str:
        counts = Counter(trial.status for trial in self.trials)
        tally = ", ".join(f"{count} {status}" for status, count in counts.most_common())
        return f"{len(self.trials)} trial{'s' * (len(self.trials) != 1)} ({tally or 'none yet'})"

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r}, {self._summary()}, best={self.best!r})"

    def _repr_html_(self) -> str:
        from html import escape

        def row(tag: str, *cells: object) -> str:
            return f"<tr>{''.join(f'<{tag}>{escape(str(cell))}</{tag}>' for cell in cells)}</tr>"

        names = list(dict.fromkeys(self._goal.metrics))
        rows = [row("th", "trial", "status", *names, "step", "config")]
        for trial in ((self.front if self._goal.has_front else self._ranked) or self.trials)[:10]:
            scores = map(trial.scores.get, names)
            rows.append(
                row("td", trial.id, trial.status, *scores, trial.step, short_repr(trial.config))
            )
        title = f"<code>{escape(str(self.path))}</code>: {self._summary()}"
        return f"<p>{title}</p><table>{''.join(rows)}</table>"


def load(path: str | os.PathLike[str]) -> Run:
    """Read the run in a folder. This is safe while it runs, and starts no work.

    A class or other object in a configuration comes back as its name.

    >>> import budwood as bw, tempfile
    >>> with tempfile.TemporaryDirectory() as path:
    ...     space = {"x": bw.grid([3, 1])}
    ...     _ = bw.tune(lambda c: c["x"], space, minimize="y", path=path, quiet=True)
    ...     bw.load(path).best.config
    {'x': 1}
    """
    layout = Layout.at(path)
    was_held = lock.is_held(layout)
    with snapshot(layout) as reader:
        if (run := reader.run()) is None:
            raise StorageError(f"the run at {layout.root} has recorded nothing yet")
        records, layout.remote = reader.trials(), run.remote
        is_held = was_held or lock.is_held(layout)
        for record in () if is_held or run.kind == "Tuner" else records:
            if record.status == "running":
                record.status, record.reason = record.idle_status, DRIVER_KILLED
        loaded = Run(layout, run, records, reader)
    loaded._is_live = is_held and run.reason is None
    return loaded
