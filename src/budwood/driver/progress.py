"""Showing a run's progress as plain lines, or with `quiet=True` showing only its warnings."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import TextIO

from budwood import terminal
from budwood.core.ending import EndCause, Ending, EndKind
from budwood.driver.status import RunStatus, duration
from budwood.protocol.commands import Announce
from budwood.protocol.records import TrialRecord
from budwood.results.run import Run
from budwood.results.trial import Trial

SAVING = "Saving the running trials at their next step. Ctrl-C ends it at once."
_LINES_IN_A_BURST = 60
_LINES_PER_SECOND = 4
"""Once a burst is used up, lines about trials are shown no faster than this."""
_SECONDS_BETWEEN_STATUS_LINES = 30
_MOST_LINES_FOR_THE_FRONT = 10


def _write_line(text: str, stream: TextIO) -> None:
    with suppress(*terminal.STREAM_ERRORS):
        print(terminal.lines(text), file=stream, flush=True)


class Progress:
    """What the driver tells the user. This base class, for `quiet=True`, shows only warnings."""

    def say(self, text: str) -> None:
        """Show a line of information."""

    def warn(self, text: str) -> None:
        _write_line(f"budwood: {text}", sys.stderr)

    def interrupted(self) -> None:
        """A signal handler calls this, and may do so in the middle of a print."""
        with suppress(OSError):
            os.write(2, f"\n{SAVING}\n".encode())

    def announce(self, news: Announce) -> None:
        """Show what has happened to a trial."""
        if news.what == "warning":
            self.warn(f"trial {news.trial.id}: {news.text}")

    def refresh(self, now: float) -> None:
        """The driver calls this each time that it wakes."""

    def close(self) -> None:
        """The driver calls this when its loop is over, however the loop ended."""

    def conclude(self, run: Run, ending: Ending, now: float) -> None:
        """Sum up a run that has ended. A winner that is probably wrong gets a warning."""
        winner = run._best
        has_rivals = run._record.kind == "tune" and len(run.trials) > 1
        if winner is None or not has_rivals:
            return
        has_repeats = any(trial._record.repeat_of is not None for trial in run.trials)
        if winner._record.step < 2 and not has_repeats:
            return  # There is nothing to warn of, so the run is spared the import.
        from budwood.results.findings import warnings_of

        for finding in warnings_of(run):
            self.warn(finding)

    def warn_of_inexact(self, winners: Sequence[TrialRecord]) -> None:
        """The driver calls this last, so that nobody takes an inexact result on trust."""
        inexact = [trial for trial in winners if trial.inexact is not None]
        for trial in inexact[:_MOST_LINES_FOR_THE_FRONT]:
            self.warn(
                f"the result, trial {trial.id}, is inexact: {trial.inexact}. Its numbers may "
                "differ from those of an unbroken run"
            )


class Lines(Progress):
    """Shows a line for each trial, but leaves lines out if they come faster than one can read."""

    def __init__(self, status: RunStatus) -> None:
        self._status = status
        self._state = status.state
        self._settings = status.state.settings
        self._lines_allowed: float = _LINES_IN_A_BURST
        self._refreshed_at = status.began_at
        self._status_shown_at = status.began_at
        self._first_to_fail: dict[str | None, int] = {}
        """The first trial that was shown as having failed for each reason."""

    def say(self, text: str) -> None:
        _write_line(text, sys.stdout)

    # While the run lasts.

    def announce(self, news: Announce) -> None:
        super().announce(news)
        if self._lines_allowed < 1 or (text := self._describe(news)) is None:
            return
        self._lines_allowed -= 1
        if not self._status.is_job:
            text = f"trial {news.trial.id} {text}  {self._status.config(news.trial)}"
        self._show(news, text)

    def _describe(self, news: Announce) -> str | None:
        """Returns None for news that is not worth a line."""
        match news.what:
            case "fail":
                return self._describe_failure(news.trial)
            case "finish":
                return self._describe_result(news.trial)
            case "pause" if not self._settings.population:  # Members pause in every round.
                return self._describe_result(news.trial)
            case "report" if self._status.is_job and news.report is not None:
                return f"step {news.report.step}: {self._status.metrics(news.report.metrics)}"
        return None

    def _describe_failure(self, trial: TrialRecord) -> str:
        first = self._first_to_fail.setdefault(trial.reason, trial.id)
        return f"failed: {trial.reason}" if first == trial.id else f"failed like trial {first}"

    def _describe_result(self, trial: TrialRecord) -> str:
        status = self._status
        text = f"{trial.status}: {status.score(trial)}"
        if trial.reason:
            text += f" ({trial.reason})"
        has_one_winner = not (status.is_job or self._settings.goal.has_front)
        if has_one_winner and self._is_best_so_far(trial):
            text += ", the best so far"
        return text

    def _is_best_so_far(self, trial: TrialRecord) -> bool:
        """A configuration with repeats is not called the best before all of them have run."""
        repeats = self._state.scoreboard.repeats_of(trial)
        if trial.confirms or any(each.turn is not None for each in repeats):
            return False
        if self._may_turn_out_partial(trial):
            return False
        return any(best in repeats for best in self._status.best_trials(1))

    def _may_turn_out_partial(self, trial: TrialRecord) -> bool:
        """Until a trial has completed, it is not known whether the function returns its score."""
        state = self._state
        if trial.status != "completed":
            return not state.counts["completed"]
        has_left_its_loop = trial.max_steps is not None and not state.loop_is_over(trial)
        return has_left_its_loop and state.scoreboard.terms.is_mean

    def _show(self, news: Announce, line: str) -> None:
        self.say(line)

    def refresh(self, now: float) -> None:
        earned = (now - self._refreshed_at) * _LINES_PER_SECOND
        self._lines_allowed = min(self._lines_allowed + earned, _LINES_IN_A_BURST)
        self._refreshed_at = now
        self._show_status(now)

    def _show_status(self, now: float) -> None:
        if now >= self._status_shown_at + _SECONDS_BETWEEN_STATUS_LINES:
            self._status_shown_at = now
            self.say(self._status.line(now))

    # When the run has ended.

    def conclude(self, run: Run, ending: Ending, now: float) -> None:
        status = self._status
        took = duration(now - status.began_at)
        if not status.is_job:
            self.say(f"Ended after {took}, as {ending.reason}: {status.tally() or 'no trials'}.")
            self._give_advice(ending)
            self._show_time_spent(run.time_spent)
            for finding in run.findings:
                self.say(status.hints.reword(finding))
            self._show_winners(run)
        elif self._state.trials:
            job = self._state.trials[-1]
            text = f"Ended after {took}: {job.status}, {status.score(job)}"
            if job.error is not None and job.status != "failed":
                text += f"; {job.reason}"
            self.say(f"{text}.")
        else:
            self.say("Ended.")

    def _give_advice(self, ending: Ending) -> None:
        state = self._state
        hints = self._status.hints
        has_population = bool(self._settings.population)
        if ending.cause is EndCause.SPACE_USED_UP and self._settings.has_budget:
            self.say(f"To run each configuration more than once, pass {hints.repeats}.")
        if state.counts["paused"] and not state.counts["completed"] and not has_population:
            self.say("No trial got to its end. With a larger budget, the run goes on.")
        if state.failed and ending.kind is not EndKind.BROKEN:
            self.say(f"For the first failure, see {hints.error.format(trial=state.failed[0])}.")
            if not has_population:
                self.say(f"After a fix, {hints.retry} runs the failed trials again.")

    def _show_time_spent(self, time_spent: dict[str, float]) -> None:
        total = sum(time_spent.values())
        if total:
            shares = [f"{seconds / total:.0%} {name}" for name, seconds in time_spent.items()]
            self.say(f"The workers' time: {', '.join(shares)}.")

    def _show_winners(self, run: Run) -> None:
        status = self._status
        whole = self._state.scoreboard.whole()
        if self._settings.goal.has_front and (front := run._front):
            self.say(f"The Pareto front, {status.hints.front}, has {len(front)} of the trials:")
            stride = math.ceil(len(front) / _MOST_LINES_FOR_THE_FRONT)
            for trial in front[::stride]:
                self.say(f"  {self._summary_of(trial)}")
        elif run._best is not None:
            self.say(f"Best: {self._summary_of(run._best)}")
        elif whole:
            _, nearest_id = whole.entries[0]
            score = status.score(self._state.trials[nearest_id])
            self.warn(f"no trial met the constraints. Nearest: {nearest_id}, {score}")

    def _summary_of(self, trial: Trial) -> str:
        text = f"trial {trial.id}, {self._status.score(trial._record)}"
        if trial.repeats > 1 and trial._summary is not None and not trial._summary.squares:
            text += f"; the same in all {trial.repeats} repeats"
        elif trial.repeats > 1:
            mean = f"{trial.mean:.6g} ± {trial.standard_error:.2g}"
            text += f"; mean {mean} over {trial.repeats} repeats"
        elif trial.standard_error is not None:
            text += f", standard error {trial.standard_error:.2g}"
        if trial.status != "completed":
            verb = "stopped" if trial.status == "stopped" else "paused"
            text += f" ({verb} early, after step {trial._record.step})"
        return f"{text}  {self._status.config(trial._record)}"
