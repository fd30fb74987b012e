"""Running a function both unbroken and with a restart after each step."""

import pytest

from tests.helpers import VARYING, PauseEveryStep


def plain_history(trial):
    return [
        {key: value for key, value in entry.items() if key not in VARYING}
        for entry in trial.history
    ]


@pytest.fixture
def paused(train):
    """Runs a function with a pause after each step, and returns the job."""

    def call(fn, config=None, **options):
        options = {"backend": "inline", "scheduler": PauseEveryStep()} | options
        if "minimize" in options:
            return train(fn, config, **options)

        def with_an_objective(config, **args):
            return {"done": 1} | (fn(config, **args) or {})

        return train(with_an_objective, config, minimize="done", **options)

    return call


@pytest.fixture
def continued(paused):
    """Checks that pausing a function at each step changes nothing. Returns the paused job."""

    def check(fn, config=None, **options):
        unbroken = paused(fn, config, scheduler=None, **options)
        job = paused(fn, config, **options)
        assert (job.status, job.inexact) == ("completed", None)
        assert len(job._record.attempts) >= len(job.history) - 1 > 0
        assert plain_history(job) == plain_history(unbroken)
        return job

    return check
