"""The record of a whole run."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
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
        best: The trial with the best score that did not fail, or None; for `bw.train`, the job.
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
        scored = (r for r in records if r.scores and r.status != "failed")
        ranked = sorted(scored, key=lambda record: goal.loss(record.scores))
        self._ranked = [self.trials[record.id] for record in ranked]
        self._goal = goal
        self.best: Trial | None = next(
            iter(self.trials[-1:] if run.kind == "train" else self._ranked), None
        )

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

        metric = self._goal.objectives[0].metric if self._goal.objectives else "score"
        rows = [row("th", "trial", "status", metric, "step", "config")]
        for trial in (self._ranked or self.trials)[:10]:
            rows.append(
                row("td", trial.id, trial.status, trial.score, trial.step, brief(trial.config))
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
    layout = Layout(Path(path).expanduser().absolute())
    was_held = lock.is_held(layout)
    with snapshot(layout) as reader:
        if (run := reader.run()) is None:
            raise StorageError(f"the run at {layout.root} has recorded nothing yet")
        records, layout.remote = reader.trials(), run.remote
        if not was_held and not lock.is_held(layout):
            for record in records:
                if record.status == "running":
                    record.status, record.reason = record.idle_status, DRIVER_KILLED
        return Run(layout, run, records, reader)
