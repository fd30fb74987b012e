"""Ask and tell: the search alone, for those who run their trials themselves."""

from __future__ import annotations

import sys
import time
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, Literal, Self

from budwood.api.call import Call
from budwood.api.options import Conditions, Options, Schedulers
from budwood.api.request import make_request
from budwood.api.tuner_run import TunerRun
from budwood.core.algorithms import Searcher
from budwood.driver.progress import Progress
from budwood.files import AnyPath
from budwood.protocol.records import TrialRecord
from budwood.results.run import Run, load
from budwood.results.trial import Trial
from budwood.space.values import ResultConfigCodec
from budwood.store.reader import read_reports, snapshot
from budwood.trial.function_process import as_report
from budwood.trial.metrics import clean, to_metrics
from budwood.trial.notes import require_room, split_result, to_notes
from budwood.validate import require_int

if TYPE_CHECKING:
    from optuna.samplers import BaseSampler

_open_tuners: weakref.WeakValueDictionary[Path, Tuner] = weakref.WeakValueDictionary()
"""The latest `Tuner` of this process for each run folder."""


class Tuner:
    """A search whose trials you run yourself: ask for a configuration, and tell the result.

    Each call is recorded in the run folder before the call returns. Any number of processes may use
    a Tuner with the same `path`, at the same time or one after another. If a process dies or raises
    an exception, its running trials are handed out again. If a Tuner is closed normally, its
    running trials stay running until some Tuner is told their results.

    Use a Tuner in a `with` statement, which closes it. Wherever a method takes a trial, the trial's
    id works too.

    Args:
        trials: The budget of trials, summed over all processes. A Tuner needs no budget.
        max_steps: The number of steps of a whole trial. The default scheduler needs this number to
            stop trials early.
        restarts: How many times a trial is handed out again after its process has died.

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
        space: Any,
        *,
        minimize: str | Sequence[str] | None = None,
        maximize: str | Sequence[str] | None = None,
        constraints: str | Sequence[str] = (),
        score: Literal["best", "last", "mean"] = "best",
        trials: int | None = None,
        max_steps: int | None = None,
        searcher: Searcher | str | BaseSampler = "auto",
        scheduler: Schedulers = "auto",
        conditions: Conditions = (),
        first: Iterable[Any] = (),
        known_results: Any = None,
        related_results: Any = None,
        repeats: int = 1,
        confirm: float = 0,
        restarts: int = 3,
        path: AnyPath | None = None,
        seed: int | None = None,
    ) -> None:
        if confirm and trials is None:
            raise ValueError(f"confirm={confirm!r} is a share of the budget: give trials=")
        options = Options(
            minimize=minimize,
            maximize=maximize,
            constraints=constraints,
            score=score,
            # The caller decides when to stop asking, so an endless space needs no budget.
            trials=sys.maxsize if trials is None else trials,
            max_steps=max_steps,
            searcher=searcher,
            scheduler=scheduler,
            conditions=conditions,
            # The arguments may have to be read twice.
            first=list(first) if isinstance(first, Iterator) else first,
            known_results=known_results,
            related_results=related_results,
            repeats=repeats,
            confirm=confirm,
            restarts=restarts,
            path=path,
            seed=seed,
            backend="inline",
        )
        call = Call(kind="Tuner", fn=tuner, space=space, options=options)
        request = make_request(call)
        if not request.plan.space.parameters:
            raise ValueError("bw.Tuner needs a space with at least one distribution")
        if request.plan.population:
            raise ValueError(
                "a population copies checkpoints, which bw.Tuner does not have: use bw.tune"
            )
        self._layout = request.job.layout
        self._goal = request.job.goal
        self._attempts: dict[int, int] = {}
        """The number of the attempt that this Tuner has asked for or reported on, by trial."""

        # When a notebook's cell is run again, the cell's earlier Tuner is still open.
        if (earlier := _open_tuners.get(self._layout.root.resolve())) is not None:
            earlier.close()
        self._run = TunerRun(request, make_request_again=partial(make_request, call))
        self._finalizer = weakref.finalize(self, _close_at_the_end, self._run, _uncaught_error())
        _open_tuners[self._layout.root.resolve()] = self

    def ask(self) -> Trial | None:
        """Return a `bw.Trial` to run, or None if the budget or the space is used up.

        Any number of trials may be running at once, and None does not mean that they have all
        ended.
        """
        run = self._run
        with run.transaction():
            record = run.hand_out()
            if record is None:
                return None
            self._attempts[record.id] = len(record.attempts)
            codec = ResultConfigCodec(run.request.job.objects)
            reports = partial(read_reports, self._layout)
            return Trial(record, run.core.trials, run.record, self._layout, codec, reports)

    def report(
        self, trial: Trial | int, metrics: Mapping[str, Any] | float | None = None, /, **more: Any
    ) -> bool:
        """Record one step of `trial`, and return whether the trial should go on.

        Give the metrics as keywords (`more`), or give `metrics` as a dict or as the objective's
        value. Whatever the answer is, call `tell` to end the trial.
        """
        with self._run.transaction():
            checked = to_metrics(self._values_of(metrics, more), self._goal)
            record = self._find_trial(trial, f"the report {checked}")
            if record is None:
                return False
            self._attempts[record.id] = len(record.attempts)
            self._run.adopt_if_orphan(record.id)
            return self._run.core.report(record, checked, time.time())

    def tell(
        self, trial: Trial | int, metrics: Mapping[str, Any] | float | None = None, /, **more: Any
    ) -> None:
        """End `trial` with its result.

        Give the metrics as keywords (`more`), or give `metrics` as a dict or as the objective's
        value. Give neither if the trial has already reported its score. A value that cannot be a
        metric, such as a list, becomes a note.
        """
        with self._run.transaction():
            checked, notes = split_result(self._values_of(metrics, more), self._goal)
            record = self._find_trial(trial, f"the result {checked or ''}".strip())
            if record is not None:
                require_room(record.current_notes | notes)
                self._run.core.tell(record, checked, time.time())
                self._run.core.add_notes(record, notes)

    def fail(self, trial: Trial | int, reason: object = "it was told to have failed") -> None:
        """End `trial` with no result, and record `reason`, which may be text or an exception.

        The search then keeps away from the trial's configuration.
        """
        with self._run.transaction():
            record = self._find_trial(trial, "the failure")
            if record is not None:
                self._run.core.fail(record, clean(str(reason)), time.time())

    def note(
        self, trial: Trial | int, values: Mapping[str, Any] | None = None, /, **more: Any
    ) -> None:
        """Keep facts about `trial`, as `bw.note` does, even after the trial has ended.

        Give the facts as a dict (`values`) or as keywords (`more`).
        """
        if not isinstance(values, Mapping | None):
            raise TypeError(
                f"note takes a dict or keywords, not {type(values).__name__}; "
                'for example tuner.note(trial, data_version="v7")'
            )
        with self._run.transaction():
            record = self._find_trial(trial, "the note", may_have_ended=True)
            if record is not None:
                notes = to_notes({**(values or {}), **more}, earlier=record.current_notes)
                self._run.core.add_notes(record, notes)

    @property
    def run(self) -> Run:
        """A `bw.Run` with the results so far, from all processes.

        A trial that has been handed out and has not ended has the status "running".
        """
        with self._run.lock:
            if self._run.is_closed:
                return load(self._layout.root)
            with snapshot(self._layout) as reader:
                objects = self._run.request.job.objects
                return Run(self._layout, self._run.record, reader.trials(), reader, objects)

    def close(self) -> None:
        """Release the run folder. Running trials stay running until some Tuner ends them."""
        self._close(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        has_succeeded = isinstance(error, SystemExit) and not error.code
        self._close(None if has_succeeded or isinstance(error, GeneratorExit) else error)

    def _close(self, error: BaseException | None) -> None:
        self._finalizer.detach()
        self._run.close(error)

    def _find_trial(
        self, trial: Trial | int, what_is_given: str, *, may_have_ended: bool = False
    ) -> TrialRecord | None:
        """Returns the record of a trial that has been given out, or raises a `ValueError`.

        Returns None if the caller's attempt has been given up, as its process was taken for dead.
        """
        if isinstance(trial, Trial):
            folder = self._layout.root
            if (
                trial._layout is not self._layout
                and trial._layout.root.resolve() != folder.resolve()
            ):
                raise ValueError(f"trial {trial.id} is from another run than the one at {folder}")
            trial_id = trial.id
            # A trial of `run.trials` may be from before the trial was first asked for.
            attempt = len(trial._record.attempts) or None
        else:
            trial_id = require_int("the trial, or its id,", trial)
            attempt = self._attempts.get(trial_id)

        records = self._run.core.trials
        if not 0 <= trial_id < len(records) or records[trial_id].status == "pending":
            raise ValueError(f"no trial {trial_id} has been asked for")
        record = records[trial_id]
        if attempt is not None and _was_given_up(record, attempt):
            Progress().warn(
                f"trial {trial_id}: {what_is_given} is not recorded, as it comes from attempt "
                f"{attempt}, whose process was taken for dead. The trial is {record.status} now"
            )
            return None
        if record.status != "running" and not may_have_ended:
            raise ValueError(f"trial {trial_id} has ended already: it is {record.status}")
        if attempt is None and record.restarts and self._run.has_other_owner(trial_id):
            raise ValueError(
                f"trial {trial_id} was handed out again after its process died, so its id does not "
                f"say which attempt is meant. For the newest, pass tuner.run.trials[{trial_id}]"
            )
        return record

    def _values_of(self, positional: Any, keywords: dict[str, Any]) -> dict[str, Any]:
        """Returns the arguments of `report` or `tell` as one dict."""
        values = as_report(self._goal, positional, "the Tuner was given") | keywords
        if "step" in values:
            raise ValueError("each call of report is one step: leave step out, or rename it")
        return values


def _was_given_up(record: TrialRecord, attempt: int) -> bool:
    """Returns True if a later attempt has begun, or if this was the last that the trial had."""
    if attempt == len(record.attempts):
        return record.attempts[-1].outcome == "lost"
    return attempt < len(record.attempts)


def _uncaught_error() -> BaseException | None:
    """Returns the exception that is ending the script. At a prompt, an exception ends nothing."""
    return None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)


def _close_at_the_end(run: TunerRun, error_before: BaseException | None) -> None:
    """Close a Tuner that was left open, when the script ends or nothing refers to the Tuner."""
    error = _uncaught_error()
    run.close(None if error is error_before else error)


def tuner(config: dict[str, Any]) -> None:
    """Takes the place of the user's function in the request. Its name names the default folder."""
