"""The record of a whole run."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from budwood.core.model import DRIVER_KILLED, TrialRecord
from budwood.errors import StorageError
from budwood.layout import Layout
from budwood.results.trial import Trial, brief
from budwood.space.values import ResultNames
from budwood.store import lock
from budwood.store.reader import Reader, ReportRow, snapshot
from budwood.store.schema import RunRecord

if TYPE_CHECKING:
    import pandas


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
        names, goal, rows_of = ResultNames(objects), run.goal, reports.__getitem__
        self.path: Path = layout.root
        self.reason: str | None = run.reason
        self.time_spent: dict[str, float] = dict(run.time_spent)
        self.trials: list[Trial] = [
            Trial(r, records, goal, layout, names, rows_of) for r in records
        ]
        scored = (r for r in records if goal.is_met(r.scores) and r.status != "failed")
        self._losses = {record.id: goal.losses(record.scores) for record in scored}
        self._ranked = [self.trials[n] for n in sorted(self._losses, key=self._losses.__getitem__)]
        self._goal = goal
        self.best: Trial | None = next(
            iter(self.trials[-1:] if run.kind == "train" else self._ranked), None
        )

    @cached_property
    def front(self) -> list[Trial]:
        """The Pareto front: the feasible trials that no other beats without losing somewhere.

        It is in order of the first objective, so `best` comes first.
        """
        from budwood.core.pareto import front

        return [self.trials[number] for number in front(self._losses)]

    def importance(self, metric: str | None = None) -> dict[str, float]:
        """Each parameter's share in how an objective varies, largest first. They add up to 1.

        `metric` is an objective or a constrained metric; by default the first objective.
        """
        from budwood.results.importance import importance

        names = self._goal.metrics
        if not names or metric not in (None, *names):
            raise ValueError(
                f"importance is for what the run is judged by ({names}), not {metric!r}"
            )
        metric = metric or names[0]
        objective = next((o for o in self._goal.objectives if o.metric == metric), None)
        scored = [t for t in self.trials if t.scores and t.status != "failed"]
        values = [trial.scores[metric] for trial in scored]
        losses = list(map(objective.loss, values)) if objective else values
        return importance([trial.config for trial in scored], losses)

    def to_pandas(self, *, history: bool = False) -> pandas.DataFrame:
        """A row for each trial, with its metrics at its score; with `history`, for each step."""
        from budwood.results.table import to_pandas

        return to_pandas(self.trials, history)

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
            rows.append(row("td", trial.id, trial.status, *scores, trial.step, brief(trial.config)))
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
    layout = Layout(Path(path).expanduser().absolute())
    was_held = lock.is_held(layout)
    with snapshot(layout) as reader:
        if (run := reader.run()) is None:
            raise StorageError(f"the run at {layout.root} has recorded nothing yet")
        records, layout.remote = reader.trials(), run.remote
        if not was_held and not lock.is_held(layout) and run.kind != "Tuner":
            for record in records:
                if record.status == "running":
                    record.status, record.reason = record.idle_status, DRIVER_KILLED
        return Run(layout, run, records, reader)
