"""Reporting, saving and continuing boosted trees, for LightGBM and XGBoost alike.

Neither library can save the random number generators with which it samples rows and columns, so
a training that goes on from a saved model grows other trees than an unbroken one. A continued
trial therefore *catches up*: it trains its earlier rounds again without reporting them, and checks
that it has come to the saved model. That also rebuilds the state of early stopping, of all other
callbacks, and of the user's own objective and metrics.
"""

from __future__ import annotations

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

from budwood.trial import calls, program_client
from budwood.trial.checkpointing.checkpointer import LastingState
from budwood.trial.parts import AttemptParts
from budwood.trial.session import Session
from budwood.trial.step_loop import Phase
from budwood.trial.stopwatch import Activity

ROUNDING = 1e-9
"""Numbers that differ by less than this share are the same, as threads may sum in any order."""
_PROGRESS = "progress"
"""The name under which a checkpoint says which report it belongs to."""
_SECONDS_BETWEEN_EXCUSES = 0.1

_NOTHING_TO_REPORT = (
    "there is nothing to report: give {library} {argument}, or leave Report out of this training"
)
_SEVERAL_MODELS = (
    "the trial trains several models with Report, so its steps are those of one model after "
    "another, and its best step is that of the luckiest model. To cross-validate, use {name}.cv, "
    'or train one fold in each step of bw.steps(folds) and give the run score="mean"'
)
_CANNOT_INHERIT = (
    "Report cannot resume from the trees of another trial, as start_from and populations need. "
    "Read them with bw.last_checkpoint()[{name!r}], and give them to {library} as {argument}"
)
_CAME_OUT_DIFFERENTLY = (
    "its first {rounds} rounds gave another model or other scores when {library} trained them "
    "again. The data, the parameters or the number of threads have changed, or something random "
    "has no seed"
)
_NEVER_CAUGHT_UP = "its training did not come to the round of its checkpoint again"


class Training(ABC):
    """One call of a library's `train`, `fit` or `cv`. Its rounds count from 1."""

    library: ClassVar[str]
    """The library's name, which in lower case is also the model's name in a checkpoint."""
    validation_argument: ClassVar[str]
    model_argument: ClassVar[str]
    """The library's argument for a model to go on from."""

    def __init__(self, every: int, rounds_planned: int | None, earlier_rounds: int) -> None:
        self.every = every
        self.rounds_planned = rounds_planned
        self.earlier_rounds = earlier_rounds
        """The rounds of the model that the user has given the training to go on from."""
        self.rounds_done = 0
        self.rounds_reported = 0

    @property
    def name(self) -> str:
        return self.library.lower()

    @abstractmethod
    def scores(self, rounds: int) -> dict[str, float]:
        """Returns the metrics after so many rounds, with names like "valid/l2"."""

    @abstractmethod
    def closing_round(self) -> int | None:
        """Returns the round that is left to report once the training is over, if there is one."""

    @abstractmethod
    def export(self, rounds: int) -> Any:
        """Returns the model after so many rounds, as a checkpoint holds it."""

    @abstractmethod
    def keeps(self, rounds: int) -> bool:
        """Whether the model of so many rounds can be cut from the model of any later round."""

    @abstractmethod
    def is_same_model(self, exported: Any, other: Any) -> bool:
        """Whether two results of `export` have the same trees."""


class Trainings:
    """Turns the rounds of an attempt's trainings into steps. In a program, `parts` is None."""

    def __init__(self, parts: AttemptParts | None) -> None:
        self._parts = parts
        self._open_by_thread: dict[int, Training] = {}
        self._has_begun_any = False
        self._report_count = 0
        self._last_model: Callable[[], dict[str, Any]] | None = None
        self._catch_up: _CatchUp | None = None
        """This is None if the function continues the trial by its own means, or nothing can."""

    @property
    def open(self) -> Training | None:
        """The training that this thread has begun and not ended."""
        return self._open_by_thread.get(threading.get_ident())

    def begin(self, training: Training) -> None:
        self.end()
        self._open_by_thread[threading.get_ident()] = training
        parts = self._parts
        if parts is None:
            return
        if parts.loop.phase is not Phase.BEFORE_LOOP:
            parts.loop.at_step_end.append(self.end)
        elif not self._has_begun_any:
            self._catch_up = _CatchUp.unless_continued_otherwise(parts, training)
        elif not training.earlier_rounds:
            parts.driver.warn(_SEVERAL_MODELS.format(name=training.name))
        self._has_begun_any = True

    def after_round(self, training: Training) -> None:
        rounds = training.rounds_done
        if rounds == 1 and not training.scores(rounds):
            argument = training.validation_argument
            raise ValueError(_NOTHING_TO_REPORT.format(library=training.library, argument=argument))
        if self._catch_up is not None:
            self._catch_up.check_in()
        planned = training.rounds_planned
        if rounds % training.every and rounds != planned:
            return
        steps_after = None if planned is None else math.ceil((planned - rounds) / training.every)
        self._report(training, rounds, steps_after)

    def end(self) -> None:
        """This thread's training is over. If it has stopped early, report its best round."""
        self._close(self._open_by_thread.pop(threading.get_ident(), None))

    def finish(self) -> None:
        """The function has returned. LightGBM tells no callback of its end, so it may be open."""
        while self._open_by_thread:
            self._close(self._open_by_thread.popitem()[1])
        if self._catch_up is not None:
            self._catch_up.require_done()
            self._give_the_last_step_a_model()

    def _give_the_last_step_a_model(self) -> None:
        """The function may have reported a step of its own after the training, as a test score."""
        assert self._parts is not None
        checkpointer = self._parts.checkpointer
        model = self._last_model
        self._last_model = None
        if model is None or self._parts.loop.phase is not Phase.BEFORE_LOOP:
            return
        if not (checkpointer.has_state or checkpointer.is_step_saved):
            checkpointer.take_given_state(model)

    def _close(self, training: Training | None) -> None:
        if training is None or training.rounds_reported == training.rounds_planned:
            return
        if (rounds := training.closing_round()) is not None:
            self._report(training, rounds, steps_after=0)

    def _report(self, training: Training, rounds: int, steps_after: int | None) -> None:
        """`steps_after` is the number of further steps that the training has planned."""
        training.rounds_reported = rounds
        self._report_count += 1
        metrics = training.scores(rounds) | {"rounds": rounds}
        model = partial(_checkpoint, training, rounds, {})
        parts = self._parts
        if parts is None or parts.loop.phase is not Phase.BEFORE_LOOP:
            calls.report(metrics, checkpoint=model)
            return
        self._last_model = model
        if self._catch_up is not None and self._catch_up.is_under_way:
            self._catch_up.pass_report(self._report_count, training, metrics)
            return
        if steps_after is not None:
            parts.loop.expect_steps(parts.loop.step + 1 + steps_after)
        if self._catch_up is None:
            calls.report(metrics, checkpoint=model)
            return
        progress = {_PROGRESS: {"report": self._report_count, "metrics": metrics}}
        state = partial(_checkpoint, training, rounds, progress)
        calls.report(metrics, checkpoint=LastingState(state, partial(training.keeps, rounds)))


def _checkpoint(training: Training, rounds: int, further: dict[str, Any]) -> dict[str, Any]:
    return {training.name: training.export(rounds), **further}


class _CatchUp:
    """Promises that the trial can be continued, once the attempt has come to its checkpoint.

    Until that promise, the session drops the function's own reports too, as made already.
    """

    def __init__(self, parts: AttemptParts) -> None:
        self._parts = parts
        self._saved = parts.checkpointer.peek_at_start()
        self._excused_until = parts.stopwatch.now()
        self._trial_seconds = parts.stopwatch.trial_seconds()
        if parts.launch.continues_from is None:
            parts.checkpointer.is_resumable = True

    @classmethod
    def unless_continued_otherwise(cls, parts: AttemptParts, first: Training) -> _CatchUp | None:
        """Returns None if the function has taken up its checkpoint, or cannot be run again alike.

        The ranks of a group would have to catch up together, and a warm start loses its donor.
        """
        launch = parts.launch
        checkpointer = parts.checkpointer
        if checkpointer.is_resumable or launch.place is not None:
            return None
        is_a_copy = launch.continues_from is not None and not launch.own_checkpoint
        if is_a_copy or checkpointer.lacks_needed_state:
            reason = _CANNOT_INHERIT.format(
                name=first.name, library=first.library, argument=first.model_argument
            )
            parts.exit_state.fail("stateless", reason)
        if launch.inherited:
            return None
        return cls(parts)

    @property
    def is_under_way(self) -> bool:
        return self._parts.checkpointer.ignores_its_checkpoint

    def check_in(self) -> None:
        """While no step is reported, hold the time limits off, and hear of the run's end."""
        if not self.is_under_way:
            return
        parts = self._parts
        now = parts.stopwatch.lap(Activity.RESTORING)
        if now >= self._excused_until + _SECONDS_BETWEEN_EXCUSES:
            self._excuse_time(now)
        if not parts.driver.is_heartbeat_due(now):
            return
        if parts.driver.send_heartbeat(is_elastic=False, is_in_step=True).halt:
            parts.exit_state.obey()

    def _excuse_time(self, now: float) -> None:
        self._parts.driver.report_delay(now - self._excused_until)
        self._excused_until = now

    def pass_report(self, number: int, training: Training, metrics: dict[str, Any]) -> None:
        """An earlier attempt has made this report. At the checkpoint's report, compare the two."""
        progress = self._saved.get(_PROGRESS)
        if progress is None or training.name not in self._saved:
            return
        rounds = metrics["rounds"]
        if (number, rounds) != (progress["report"], progress["metrics"]["rounds"]):
            return
        is_exact = _are_same_metrics(metrics, progress["metrics"]) and training.is_same_model(
            training.export(rounds), self._saved[training.name]
        )
        parts = self._parts
        if not is_exact:
            reason = _CAME_OUT_DIFFERENTLY.format(rounds=rounds, library=training.library)
            parts.driver.report_inexact(reason)
        self._saved = {}
        parts.checkpointer.is_resumable = True
        self._excuse_time(parts.stopwatch.lap(Activity.RESTORING))
        parts.stopwatch.set_trial_seconds(self._trial_seconds)

    def require_done(self) -> None:
        """An attempt that has reported nothing is run again from an earlier checkpoint."""
        if self.is_under_way:
            self._parts.exit_state.fail("unusable checkpoint", _NEVER_CAUGHT_UP)


def _are_same_metrics(metrics: Mapping[str, float], saved: Mapping[str, float]) -> bool:
    """A metric that the user has added or removed since the checkpoint makes no difference."""
    pairs = [(metrics[name], saved[name]) for name in metrics.keys() & saved.keys()]
    return all(
        math.isclose(new, old, rel_tol=ROUNDING) or (math.isnan(new) and math.isnan(old))
        for new, old in pairs
    )


_trainings_by_session: WeakKeyDictionary[Session, Trainings] = WeakKeyDictionary()
_trainings_of_a_program = Trainings(None)


def current_trainings() -> Trainings | None:
    """Returns the trainings of the running attempt, or None outside a run.

    The callbacks keep nothing themselves, so trials may share one, and estimators may copy it.
    """
    session = calls.running_session("bw.report")
    if session is None:
        return _trainings_of_a_program if program_client.is_open() else None
    trainings = _trainings_by_session.get(session)
    if trainings is None:
        trainings = _trainings_by_session.setdefault(session, Trainings(session.parts))
        session.at_return.append(trainings.finish)
    return trainings
