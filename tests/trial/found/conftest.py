"""Running a function both unbroken and with a restart after each step."""

import pytest

from tests.helpers import VARYING, PauseEveryStep


def plain_history(trial):
    return [
        {key: value for key, value in entry.items() if key not in VARYING}
        for entry in trial.history
    ]


@pytest.fixture
def continued(train):
    """Checks that pausing a function at each step changes nothing. Returns the paused job."""

    def check(fn, config=None, **options):
        options = {"backend": "inline"} | options
        unbroken = train(fn, config, **options)
        paused = train(fn, config, scheduler=PauseEveryStep(), **options)
        assert (paused.status, paused.inexact) == ("completed", None)
        assert len(paused._record.attempts) >= len(paused.history) - 1 > 0
        assert plain_history(paused) == plain_history(unbroken)
        return paused

    return check
