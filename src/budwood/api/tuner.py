"""Ask and tell: the search alone, for those who run their trials themselves."""

from __future__ import annotations

import sys
import threading
import time
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from budwood.api.entry import Schedulers, search_request
from budwood.core.algorithms import Searcher
from budwood.core.ask_tell import AskTellCore
from budwood.driver import resume
from budwood.driver.progress import Progress
from budwood.driver.run import new_record
from budwood.errors import BudwoodError
from budwood.files import AnyPath
from budwood.protocol.commands import Write
from budwood.protocol.records import TrialRecord
from budwood.results.run import Run, load
from budwood.results.trial import Trial
from budwood.space.values import ResultConfigCodec
from budwood.store.reader import read_reports
from budwood.store.schema import storage_errors
from budwood.store.writer import Store
from budwood.trial.metrics import clean, to_metrics
from budwood.trial.runner import as_report
from budwood.validate import require_int

if TYPE_CHECKING:
    from optuna.samplers import BaseSampler

_open: weakref.WeakValueDictionary[Path, Tuner] = weakref.WeakValueDictionary()


class Tuner:
    """Gives out configurations, and takes in their results. The arguments are those of `tune`.

    Each call is in the run folder when it returns. A new `Tuner` with the same `path` goes on,
    and can be told of the trials that an earlier one gave out.

    >>> import budwood as bw, tempfile
    >>> with tempfile.TemporaryDirectory() as path:
    ...     with bw.Tuner({"x": bw.integer(0, 5)}, minimize="y", path=path) as tuner:
    ...         while trial := tuner.ask():
    ...             tuner.tell(trial, (trial.config["x"] - 2) ** 2)
    ...     tuner.run.best.config
    {'x': 2}
    """

    def __init__(
        self,
        space: Mapping[str, Any],
        *,
        minimize: str | Sequence[str] | None = None,
        maximize: str | Sequence[str] | None = None,
        constraints: str | Sequence[str] = (),
        score: Literal["best", "last"] = "best",
        trials: int | None = None,
        max_steps: int | None = None,
        searcher: Searcher | str | BaseSampler = "auto",
        scheduler: Schedulers = "auto",
        first: Iterable[Mapping[str, Any]] = (),
        repeats: int = 1,
        path: AnyPath | None = None,
        seed: int | None = None,
    ) -> None:
        given = locals() | {"fn": tuner, "backend": "inline"}
        given["trials"] = sys.maxsize if trials is None else trials
        request = search_request(given, "Tuner")
        if not request.plan.space.parameters:
            raise ValueError("bw.Tuner needs a space with at least one distribution")
        if request.plan.population:
            raise ValueError("a population copies checkpoints, which bw.Tuner has not: use bw.tune")
        self._job, self._lock = request.job, threading.RLock()
        layout = self._job.layout
        if earlier := _open.get(layout.root.resolve()):  # As when a notebook's cell is run again.
            earlier.close()
        self._store = store = Store(layout)
        self._close = weakref.finalize(self, store.close)
        try:
            with storage_errors(layout, "read"):
                old, records = store.reader.run(), store.reader.trials()
            self._record = new_record(request, old if records else None)
            self._record.code = ""  # The user's code is not Budwood's to see.
            for change in resume.changes(old, self._record) if old and records else ():
                Progress().warn(change)
            plan = replace(request.plan, seed=self._record.seed)
            self._core = AskTellCore(plan, records, store.reader.past_reports())
            store.write_run(self._record)
            store.commit()
        except BaseException:
            self._close()
            raise
        _open[layout.root.resolve()] = self

    def ask(self) -> Trial | None:
        """A new trial to run; None if `trials` or the space is used up. Any number may be out."""
        with self._change():
            record = self._core.ask(time.time())
        if record is None:
            return None
        job, reports = self._job, partial(read_reports, self._job.layout)
        names = ResultConfigCodec(job.objects)
        return Trial(record, self._core.state.trials, self._record, job.layout, names, reports)

    def report(
        self, trial: Trial | int, metrics: Mapping[str, Any] | float | None = None, /, **more: Any
    ) -> bool:
        """Record one step. Returns whether the trial should go on; either way, `tell` ends it."""
        with self._change():
            return self._core.report(
                self._running(trial), self._metrics(metrics, more), time.time()
            )

    def tell(
        self, trial: Trial | int, metrics: Mapping[str, Any] | float | None = None, /, **more: Any
    ) -> None:
        """End the trial with the objective's value, with metrics, or with what it has reported."""
        with self._change():
            self._core.tell(self._running(trial), self._metrics(metrics, more), time.time())

    def fail(self, trial: Trial | int, reason: object = "it was told to have failed") -> None:
        """End the trial with no result. The search then keeps away from its configuration."""
        with self._change():
            self._core.fail(self._running(trial), clean(str(reason)), time.time())

    @property
    def run(self) -> Run:
        """The results so far. The trials that are out have the status "running"."""
        with self._lock:
            if not self._close.alive:
                return load(self._job.layout.root)
            parts = self._record, self._core.state.trials, self._store.reader, self._job.objects
            return Run(self._job.layout, *parts)

    def close(self) -> None:
        """Let go of the run folder, so that another process may go on with it."""
        with self._lock:
            self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    @contextmanager
    def _change(self) -> Iterator[None]:
        with self._lock:
            if not self._close.alive:
                raise BudwoodError(
                    f"this Tuner is closed; make one with path={str(self.run.path)!r}"
                )
            try:
                yield
            finally:
                for command in self._core.state.drain():
                    if isinstance(command, Write):
                        self._store.write(command)
                try:
                    self._store.commit()
                except BaseException:  # What is in memory is now ahead of the record.
                    self._close()
                    raise

    def _running(self, trial: Trial | int) -> TrialRecord:
        trials, folder = self._core.state.trials, self._job.layout.root
        if isinstance(trial, Trial) and trial._layout.root.resolve() != folder.resolve():
            raise ValueError(f"trial {trial.id} is from another run than the one at {folder}")
        number = (
            trial.id if isinstance(trial, Trial) else require_int("the trial, or its id,", trial)
        )
        if not 0 <= number < len(trials) or trials[number].status == "pending":
            raise ValueError(f"no trial {number} has been asked for")
        if trials[number].status != "running":
            raise ValueError(f"trial {number} has ended already: it is {trials[number].status}")
        return trials[number]

    def _metrics(self, given: Any, more: dict[str, Any]) -> dict[str, Any]:
        metrics = as_report(self._job.goal, given, "the Tuner was given") | more
        if "step" in metrics:
            raise ValueError("each call of report is one step: leave step out, or rename it")
        return to_metrics(metrics, self._job.goal)


def tuner(config: dict[str, Any]) -> None:
    """Stands where a request has the function, and so names the default folder."""
