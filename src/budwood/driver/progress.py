"""Showing a run's progress: nothing, plain lines, or on a terminal a live display."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from typing import TextIO

from budwood import terminal
from budwood.core.ending import Ending
from budwood.driver.status import Status, duration
from budwood.protocol.commands import Announce

_BURST, _LINES_A_SECOND = 60, 4
_STATUS_EVERY = 30
SAVING = "Saving the running trials at their next step. Ctrl-C ends it at once."


def write_line(text: str, stream: TextIO) -> None:
    """A closed pipe or a narrow encoding must not end a run."""
    text = terminal.lines(text)
    with suppress(OSError, ValueError, AttributeError):
        encoding = getattr(stream, "encoding", None) or "utf-8"
        print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


_FRONT_LINES = 10


class Progress:
    """What `quiet=True` shows: only warnings."""

    def say(self, text: str) -> None:
        pass

    def warn(self, text: str) -> None:
        write_line(f"budwood: {text}", sys.stderr)

    def interrupted(self) -> None:
        """Called in a signal handler, which may have come in the middle of a print."""
        with suppress(OSError):
            os.write(2, f"\n{SAVING}\n".encode())

    def announce(self, news: Announce) -> None:
        if news.what == "warning":
            self.warn(f"trial {news.trial.id}: {news.text}")

    def refresh(self, now: float) -> None:
        pass

    def close(self) -> None:
        pass

    def conclude(self, ending: Ending, now: float, time_spent: dict[str, float]) -> None:
        pass


class Lines(Progress):
    """A line for each trial, thinned out when they come faster than anyone reads."""

    def __init__(self, status: Status) -> None:
        self._status = status
        self._allowance: float = _BURST
        self._refreshed = self._last_status = status.began
        self._first_with: dict[str | None, int] = {}

    def say(self, text: str) -> None:
        write_line(text, sys.stdout)

    def announce(self, news: Announce) -> None:
        super().announce(news)
        status, trial = self._status, news.trial
        # A population's members pause in every round, which is no news.
        routine = news.what == "pause" and status.state.plan.population
        if news.what in ("start", "warning") or routine or self._allowance < 1:
            return
        if news.what == "fail":
            first = self._first_with.setdefault(trial.reason, trial.id)
            text = f"failed: {trial.reason}" if first == trial.id else f"failed like trial {first}"
        elif news.what != "report":
            text = f"{trial.status}: {status.score(trial)}"
            text += f" ({trial.reason})" if trial.reason else ""
            has_rivals = not (status.single or status.state.plan.goal.has_front)
            text += ", the best so far" if has_rivals and status.leaders(1) == [trial] else ""
        elif status.single and news.report:
            text = f"step {news.report.step}: {status.metrics(news.report.metrics)}"
        else:
            return
        self._allowance -= 1
        self._show(
            news, text if status.single else f"trial {trial.id} {text}  {status.config(trial)}"
        )

    def _show(self, news: Announce, line: str) -> None:
        self.say(line)

    def refresh(self, now: float) -> None:
        self._allowance = min(self._allowance + (now - self._refreshed) * _LINES_A_SECOND, _BURST)
        self._refreshed = now
        self._show_status(now)

    def _show_status(self, now: float) -> None:
        if now >= self._last_status + _STATUS_EVERY:
            self._last_status = now
            self.say(self._status.line(now))

    def conclude(self, ending: Ending, now: float, time_spent: dict[str, float]) -> None:
        status, state, hints = self._status, self._status.state, self._status.hints
        took = duration(now - status.began)
        if status.single:
            job = state.trials[-1] if state.trials else None
            self.say(f"Ended after {took}: {job.status}, {status.score(job)}." if job else "Ended.")
            return
        self.say(f"Ended after {took}, as {ending.reason}: {status.tally() or 'no trials'}.")
        if ending.reason == "the space is used up" and state.plan.has_budget:
            self.say(f"To run each configuration more than once, pass {hints.repeats}.")
        if state.counts["paused"] and not (state.counts["completed"] or state.plan.population):
            self.say("No trial got to its end. With a larger budget, the run goes on.")
        if state.failed and ending.kind != "broken":
            self.say(f"For the first failure, see {hints.error.format(trial=state.failed[0])}.")
            if not state.plan.population:
                self.say(f"After a fix, {hints.retry} runs the failed trials again.")
        if total := sum(time_spent.values()):
            shares = (f"{seconds / total:.0%} {name}" for name, seconds in time_spent.items())
            self.say(f"The workers' time: {', '.join(shares)}.")
        if front := status.front():
            self.say(f"The Pareto front, {hints.front}, has {len(front)} of the trials:")
            for trial in front[:: -(-len(front) // _FRONT_LINES)]:
                self.say(f"  trial {trial.id}, {status.score(trial)}  {status.config(trial)}")
        elif leaders := status.leaders(1):
            best = leaders[0]
            self.say(f"Best: trial {best.id}, {status.score(best)}  {status.config(best)}")
        elif state.ranking:
            nearest = state.trials[state.ranking.entries[0][1]]
            self.warn(
                f"no trial met the constraints. Nearest: {nearest.id}, {status.score(nearest)}"
            )


def choose(status: Status, *, quiet: bool, may_redraw: bool) -> Progress:
    if quiet:
        return Progress()
    on_terminal = getattr(sys.stdout, "isatty", bool)() and os.environ.get("TERM") != "dumb"
    if on_terminal and may_redraw:
        from budwood.driver.display import Display

        return Display(status)
    return Lines(status)
