"""The lines that end a run's output: how it ended, its winner, and what the user can do next."""

from __future__ import annotations

import math
import shlex
from collections.abc import Iterator

from budwood.core.ending import EndCause, Ending, EndKind
from budwood.driver.status import RunStatus, duration
from budwood.files import shortest_form
from budwood.results.run import Run
from budwood.results.trial import Trial
from budwood.wording import plural

_MOST_WINNERS_SHOWN = 10
_OUTCOMES_OF_A_JOB = {"completed": "finished", "failed": "failed", "stopped": "was stopped"}


class Summary:
    """Words the ending of one run."""

    def __init__(self, status: RunStatus, run: Run, ending: Ending) -> None:
        self._status = status
        self._state = status.state
        self._settings = status.state.settings
        self._run = run
        self._ending = ending
        self._path = shortest_form(run.path).as_posix()

    def lines(self, now: float) -> Iterator[str]:
        took = duration(now - self._status.called_at)
        if self._status.is_job:
            yield from self._about_the_job(took)
        else:
            yield from self._about_the_search(took)

    # A job.

    def _about_the_job(self, took: str) -> Iterator[str]:
        job = self._run._best
        if job is None:
            yield f"The job ended after {took}, before it had started."
            return
        record = job._record
        outcome = _OUTCOMES_OF_A_JOB.get(job.status, "was paused")
        text = f"The job {outcome} after {took} and {plural(record.step, 'step')}"
        if record.scores is not None:
            text += f", with {self._status.score(record)}"
        if record.error is not None and job.status != "failed":
            text += f"; {record.reason}"
        yield f"{text}."
        if job.status != "failed":
            yield from self._how_to_load(job, "best")
        yield f"To see more: budwood dashboard {shlex.quote(self._path)}"

    # A search.

    def _about_the_search(self, took: str) -> Iterator[str]:
        verb = "finished" if self._ending.is_final else "ended"
        yield f"The search {verb} after {took}: {self._ending.reason}."
        yield f"{self._status.tally()}."
        yield from self._advice()
        if self._settings.population:
            yield from self._time_spent()
        for finding in self._run.findings:
            yield self._status.hints.reword(finding)
        if self._settings.goal.has_front:
            yield from self._about_the_front()
        elif (best := self._run._best) is not None:
            yield f"Best: {self._describe(best)}"
            yield f"  {self._status.config(best._record)}"
            yield from self._how_to_load(best, "best")
        has_survivors = self._state.counts["failed"] < len(self._state.trials)
        if has_survivors and not self._state.ranking:
            yield self._why_no_score()
        if self._state.trials:
            path = shlex.quote(self._path)
            yield f"To see more: budwood trials {path}, or budwood dashboard {path}"

    def _time_spent(self) -> Iterator[str]:
        """A population saves and restores in every round, which may cost more than its training."""
        time_spent = self._run.time_spent
        if total := sum(time_spent.values()):
            shares = [f"{seconds / total:.0%} {name}" for name, seconds in time_spent.items()]
            yield f"The workers' time: {', '.join(shares)}."

    def _why_no_score(self) -> str:
        text = "There is no winner, because no trial has a finite score."
        first = self._state.trials[0]
        if first.reason and first.status != "failed":  # A failure has had its own line.
            text += f" Trial {first.id} is {first.status}: {first.reason}."
        return text

    def _advice(self) -> Iterator[str]:
        state = self._state
        hints = self._status.hints
        has_population = bool(self._settings.population)
        if self._ending.cause is EndCause.SPACE_USED_UP and self._settings.has_budget:
            yield f"To run each configuration more than once, pass {hints.repeats}."
        if state.counts["paused"] and not state.counts["completed"] and not has_population:
            yield "No trial got to its last step. To train further, raise the budget and run again."
        if state.failed and self._ending.kind is not EndKind.BROKEN:
            yield f"For the first failure, see {hints.error.format(trial=state.failed[0])}."
            if not has_population:
                yield f"After a fix, {hints.retry} runs the failed trials again."

    def _about_the_front(self) -> Iterator[str]:
        front = self._run._front
        if not front:
            return
        shown = front[:: math.ceil(len(front) / _MOST_WINNERS_SHOWN)]
        heading = f"The Pareto front ({self._status.hints.front}) has {plural(len(front), 'trial')}"
        if len(shown) < len(front):
            heading += f". These are {len(shown)} of them"
        yield f"{heading}:"
        for trial in shown:
            yield f"  {self._describe(trial)}  {self._status.config(trial._record)}"
        yield from self._how_to_load(front[0], f"trials[{front[0].id}]")

    def _describe(self, trial: Trial) -> str:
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
        return text

    def _how_to_load(self, trial: Trial, attribute: str) -> Iterator[str]:
        """`attribute` leads from the run to the trial."""
        expression = f"bw.load({self._path!r}).{attribute}"
        if trial._checkpoint_record is not None:
            yield f"To load its checkpoint: {expression}.checkpoint.load()"
        elif not self._status.is_job:
            yield f"To load its configuration: {expression}.config"
            if self._has_saved_no_model(trial) and (cure := self._status.hints.save_model):
                yield f"No model was saved. To keep the best one, {cure}."

    def _has_saved_no_model(self, winner: Trial) -> bool:
        """A function that has no steps, or whose steps are folds, is not expected to save one."""
        has_epochs = winner._record.step > 1 and self._settings.goal.score != "mean"
        return has_epochs and not any(trial.checkpoints for trial in self._state.trials)
