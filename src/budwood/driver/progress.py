"""Showing a run's progress as plain lines, or with `quiet=True` showing only its warnings."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import TextIO

from budwood import terminal
from budwood.core.ending import Ending
from budwood.driver.status import RunStatus
from budwood.protocol.commands import Announce
from budwood.protocol.records import Report, TrialRecord
from budwood.results.run import Run

SAVING = "Saving the running trials at their next step. Press Ctrl-C again to quit without saving."
_LINES_IN_A_BURST = 60
_LINES_PER_SECOND = 4
"""Once a burst is used up, lines about trials are shown no faster than this."""
_SECONDS_BETWEEN_STATUS_LINES = (10, 600)
_SHARE_OF_TIME_BETWEEN_STATUS_LINES = 0.1
"""Status lines grow rarer as a run gets older, within the bounds above."""
_MOST_INEXACT_WINNERS_NAMED = 10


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
        for trial in inexact[:_MOST_INEXACT_WINNERS_NAMED]:
            self.warn(
                f"the result, trial {trial.id}, is inexact: {trial.inexact}. Its numbers may "
                "differ from those of an uninterrupted run"
            )


class Lines(Progress):
    """Shows the progress, each new best trial, failures and a job's steps, as plain lines.

    Lines are left out if they come faster than one can read.
    """

    def __init__(self, status: RunStatus) -> None:
        self._status = status
        self._state = status.state
        self._settings = status.state.settings
        self._lines_allowed: float = _LINES_IN_A_BURST
        self._refreshed_at = status.began_at
        self._status_due_at = status.began_at + min(_SECONDS_BETWEEN_STATUS_LINES)
        leader = None if status.is_job else self._settled_leader()
        self._loss_shown = None if leader is None else self._best_loss()
        """Neither the best trial of an earlier call nor a tie with the best trial is news."""
        self._first_to_fail: dict[str | None, int] = {}
        """The first trial that was shown as having failed for each reason."""

    def say(self, text: str) -> None:
        _write_line(text, sys.stdout)

    # While the run lasts.

    def announce(self, news: Announce) -> None:
        super().announce(news)
        if self._lines_allowed < 1 or (line := self._describe(news)) is None:
            return
        self._lines_allowed -= 1
        self._show(news, line)

    def _describe(self, news: Announce) -> str | None:
        """Returns None for news that is not worth a line."""
        if self._status.is_job:
            return self._describe_step(news.report) if news.report is not None else None
        if news.what == "fail":
            return self._describe_failure(news.trial)
        if news.what in ("finish", "pause"):
            return self._describe_new_best()
        return None

    def _describe_step(self, report: Report) -> str:
        if not report.metrics:
            return f"step {report.step}"
        return f"step {report.step}: {self._status.metrics(report.metrics)}"

    def _describe_failure(self, trial: TrialRecord) -> str:
        first = self._first_to_fail.setdefault(trial.reason, trial.id)
        text = f"failed: {trial.reason}" if first == trial.id else f"failed like trial {first}"
        return f"Trial {trial.id} {text}  {self._status.config(trial)}"

    def _describe_new_best(self) -> str | None:
        leader = self._settled_leader()
        if leader is None or self._best_loss() == self._loss_shown:
            return None
        self._loss_shown = self._best_loss()
        score = self._status.score_with_repeats(leader)
        return f"New best: trial {leader.id}, {score}  {self._status.config(leader)}"

    def _best_loss(self) -> float:
        loss, _ = self._state.scoreboard.whole().entries[0]
        return loss

    def _settled_leader(self) -> TrialRecord | None:
        """Returns the best trial, unless it or one of its repeats is running or due to run."""
        if self._settings.goal.has_front or not (best := self._status.best_trials(1)):
            return None
        (leader,) = best
        if any(each.turn is not None for each in self._state.scoreboard.repeats_of(leader)):
            return None
        return None if self._may_turn_out_partial(leader) else leader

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
        if now < self._status_due_at:
            return
        least, most = _SECONDS_BETWEEN_STATUS_LINES
        interval = (now - self._status.began_at) * _SHARE_OF_TIME_BETWEEN_STATUS_LINES
        self._status_due_at = now + min(max(interval, least), most)
        line = f"Progress: {self._status.line(now)}"
        if not self._settings.goal.has_front:
            for leader in self._status.best_trials(1):
                line += f" Best so far: {self._status.score_with_repeats(leader)}."
        self.say(line)

    # When the run has ended.

    def conclude(self, run: Run, ending: Ending, now: float) -> None:
        from budwood.driver.summary import Summary

        for line in Summary(self._status, run, ending).lines(now):
            self.say(line)
        whole = self._state.scoreboard.whole()
        if whole and not run._winners:
            _, nearest_id = whole.entries[0]
            score = self._status.score(self._state.trials[nearest_id])
            self.warn(f"no trial met the constraints. The nearest is trial {nearest_id}, {score}")
