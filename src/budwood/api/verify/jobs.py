"""Running the function as a short job, either unbroken or with a restart after each step."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from budwood import terminal
from budwood.api.function import check_wrap
from budwood.api.options import Options
from budwood.api.request import job_request
from budwood.api.verify.trace import Trace
from budwood.core.algorithms import Decision, Scheduler
from budwood.core.view import RunView, TrialView
from budwood.driver.progress import Progress
from budwood.driver.run import execute
from budwood.errors import RunFailed
from budwood.protocol.commands import Announce
from budwood.protocol.records import Attempt
from budwood.results.trial import Trial
from budwood.trial.metrics import OWN_FIELDS
from budwood.trial.probe import Observations, Probe

_GOOD_OUTCOMES = ("returned", "obeyed", "gave up")


class _RestartAfterEachStep(Scheduler):
    """Pauses the job after each step, and resumes it at once."""

    needs_score = False

    def after_step(self, run: RunView, trial: TrialView) -> Decision | None:
        return Decision.pause("it is being verified")

    def on_room(self, run: RunView) -> Decision | None:
        if not run.paused:
            return None
        return Decision.resume(run.paused[0], "it is being verified")


class _KeptWarnings(Progress):
    """Shows nothing. The jobs repeat each other's warnings, so each text is kept once."""

    def __init__(self) -> None:
        self.texts: dict[str, None] = {}

    def announce(self, news: Announce) -> None:
        if news.what == "warning":
            self.texts[news.text] = None

    def warn(self, text: str) -> None:
        """The driver's own remarks are about a run folder that will be gone."""

    def interrupted(self) -> None:
        """No trial is worth saving."""


class TraceMaker:
    """Runs one function with one configuration, each time in a folder that is then removed."""

    def __init__(
        self, fn: Callable[..., Any], config: Mapping[str, Any] | None, options: Options
    ) -> None:
        check_wrap(options.wrap)
        self._fn = fn
        self._config = config
        self._options = replace(options, reuse_workers=False, restarts=0, grace=0)
        self._progress = _KeptWarnings()

    @property
    def warnings(self) -> tuple[str, ...]:
        return tuple(self._progress.texts)

    def unbroken(self) -> Trace:
        """Raises `RunFailed` if the function fails, as there is then nothing to compare with."""
        return self._run(scheduler=None)

    def restarted(self) -> Trace:
        return self._run(_RestartAfterEachStep())

    def _run(self, scheduler: Scheduler | None) -> Trace:
        with tempfile.TemporaryDirectory(prefix="budwood-verify-") as folder:
            probe = Probe(Path(folder, "observations.json"), self._options.wrap)
            path = Path(folder, "run")
            options = replace(self._options, scheduler=scheduler, wrap=probe, path=path)
            request = job_request(self._fn, self._config, options)
            plan = replace(request.plan, allows_inexact_pauses=True)
            try:
                run = execute(replace(request, plan=plan, progress=self._progress))
            except RunFailed as failure:
                if scheduler is None:
                    error = failure.run.trials[0].error
                    message = terminal.lines(f"the function fails even with no restart: {error}")
                    raise RunFailed(message) from None
                run = failure.run
            return _trace_of(run.trials[0], probe.read())


def _trace_of(job: Trial, observations: Observations) -> Trace:
    metrics = {
        entry["step"]: {name: value for name, value in entry.items() if name not in OWN_FIELDS}
        for entry in job.history
    }
    attempts = [attempt for attempt in job._record.attempts if not attempt.is_retraining]
    failed = next((each for each in attempts if each.outcome not in _GOOD_OUTCOMES), None)
    return Trace(
        metrics=metrics,
        digests=observations.digests,
        found=tuple(observations.found),
        has_state=job._record.resumable,
        restarts=sum(attempt.from_step > 0 for attempt in attempts),
        inexact=job.inexact,
        error=None if failed is None else _error_of(job, failed),
        failed_after=None if failed is None else failed.from_step,
    )


def _error_of(job: Trial, attempt: Attempt) -> str:
    """A job that got past its failure has no error, and only its warnings tell the rest."""
    return job.error or f"{attempt.outcome}. The warnings give the cause."
