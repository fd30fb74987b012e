"""Running a function both unbroken and with a restart after each step."""

import pytest

from tests.helpers import VARYING, PauseEveryStep


class PauseEvenWithNoScore(PauseEveryStep):
    needs_score = False


def plain_history(trial):
    return [
        {key: value for key, value in entry.items() if key not in VARYING}
        for entry in trial.history
    ]


@pytest.fixture
def paused(train):
    """Runs a function with a pause after each step, and returns the job."""

    def call(fn, config=None, **options):
        defaults = {"backend": "inline", "scheduler": PauseEvenWithNoScore()}
        return train(fn, config, **defaults | options)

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


@pytest.fixture
def named_as_unsaved(train, capsys):
    """Checks that a warning names the variable and the cure, and that going on is marked."""

    def check(fn, name, cure):
        assert train(fn, path="run", max_steps=2).inexact is None
        warning = " ".join(capsys.readouterr().err.split())
        assert f"{name} changes in the loop, and cannot be saved" in warning
        assert cure in warning
        assert name in train(fn, path="run", max_steps=4).inexact

    return check
