"""Telling the user's callbacks what happens."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from budwood.backends.base import Worker, WorkerNews
from budwood.protocol.commands import Announce
from budwood.protocol.events import CallbackNoted
from budwood.protocol.records import TrialRecord
from budwood.results.run import Run
from budwood.results.trial import Trial, history_entry
from budwood.trial import calls
from budwood.trial.notes import require_room

_KeepNotes = Callable[[CallbackNoted], None]


class Callback:
    """The base class of objects that are told of a run's progress.

    A subclass may define any of the methods. They are called in the process that started the run,
    so a slow callback holds up the run. Whatever a callback is told has already been recorded. An
    exception in a callback ends the run. In a method that is given a trial, `bw.note` adds notes to
    that trial.

    >>> import budwood as bw
    >>> class Notify(bw.Callback):
    ...     def on_trial_finish(self, trial):
    ...         print(trial.id, trial.score)
    """

    def on_worker_start(self, worker: Worker) -> None:
        """Called when a worker has started. `worker` has the attributes `id`, `host` and `pid`."""

    def on_worker_stop(self, worker: Worker) -> None:
        """Called when `worker` has ended."""

    def on_trial_start(self, trial: Trial) -> None:
        """Called when `trial` starts, and again whenever it resumes or is retried."""

    def on_report(self, trial: Trial, metrics: dict[str, Any]) -> None:
        """Called for each report of `trial`. `metrics` is the new entry of `trial.history`."""

    def on_trial_pause(self, trial: Trial) -> None:
        """Called when a scheduler has paused `trial`."""

    def on_trial_finish(self, trial: Trial) -> None:
        """Called when `trial` has completed or has been stopped."""

    def on_trial_fail(self, trial: Trial) -> None:
        """Called when `trial` has failed, and this call of the run will not try it again."""

    def on_run_end(self, run: Run) -> None:
        """Called when `run` has ended, also after a first Ctrl-C. No trial is running by then."""


HOOKS = tuple(name for name in vars(Callback) if name.startswith("on_"))
_TRIAL_HOOKS = {
    "start": "on_trial_start",
    "pause": "on_trial_pause",
    "finish": "on_trial_finish",
    "fail": "on_trial_fail",
}
"""The hook for each kind of `Announce` that is only about a trial."""


class CallbackDispatcher:
    """Calls the hooks that the user's callbacks define, and builds their arguments only then."""

    def __init__(
        self, callbacks: Sequence[Any], make_trial: Callable[[TrialRecord], Trial]
    ) -> None:
        self._make_trial = make_trial
        self._hooks = {name: _hooks_named(name, callbacks) for name in HOOKS}
        self.wants_reports = bool(self._hooks["on_report"])

    def dispatch(self, news: Announce | WorkerNews, keep_notes: _KeepNotes | None = None) -> None:
        """`keep_notes` is given what a hook notes on the trial that the news is about."""
        if isinstance(news, WorkerNews):
            for hook in self._hooks["on_worker_start" if news.started else "on_worker_stop"]:
                with calls.in_callback():
                    hook(news.worker)
        elif news.report is not None:
            for hook in self._hooks["on_report"]:
                entry = history_entry(news.trial, news.attempt, news.report)
                self._call_with_trial(hook, news.trial, keep_notes, entry)
        elif news.what in _TRIAL_HOOKS:
            for hook in self._hooks[_TRIAL_HOOKS[news.what]]:
                self._call_with_trial(hook, news.trial, keep_notes)

    def _call_with_trial(
        self,
        hook: Callable[..., object],
        record: TrialRecord,
        keep_notes: _KeepNotes | None,
        *more: object,
    ) -> None:
        def take_notes(notes: dict[str, str]) -> None:
            require_room(record.current_notes | notes)
            if keep_notes is not None:
                keep_notes(CallbackNoted(record.id, notes))

        with calls.in_callback(take_notes):
            hook(self._make_trial(record), *more)

    def dispatch_run_end(self, make_run: Callable[[], Run]) -> None:
        for hook in self._hooks["on_run_end"]:
            with calls.in_callback():
                hook(make_run())


def defines_hook(callback: Any, name: str) -> bool:
    """Returns True if the callback has this method, and has not just inherited the empty one."""
    method = getattr(callback, name, None)
    return method is not None and getattr(method, "__func__", None) is not getattr(Callback, name)


def _hooks_named(name: str, callbacks: Sequence[Any]) -> list[Callable[..., object]]:
    return [getattr(callback, name) for callback in callbacks if defines_hook(callback, name)]
