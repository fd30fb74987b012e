"""The workers that a loss leaves end with the weights of one unbroken process."""

import os
import random
import signal
from itertools import pairwise

import psutil
import pytest

from tests.helpers import column, note, notes, wait_for
from tests.parallel.prepared_loop import BATCHES, PLACES, loop_with_habits

SMALL = {"cpus": 0.2}


def assert_like_one_unbroken_process(train, job, config):
    unbroken = train(loop_with_habits, config | {"prepares": False, "kills": {}})
    first, second = (each.latest_checkpoint.load()["model"] for each in (job, unbroken))
    assert max((first[name] - second[name]).abs().max() for name in first) < 1e-9
    assert column(job, "is_even") == [True] * config["epochs"]
    assert job.inexact is None


def furthest_step_back():
    """Returns how many finished batches were done again at once. The unbroken run comes later."""
    return max(earlier - later for earlier, later in pairwise(map(int, notes("bodies"))))


@pytest.mark.parametrize(
    "habits",
    [["zeroes first", "sets the rate", "has a critic"], ["accumulates", "zeroes in place"]],
    ids=" and ".join,
)
def test_only_the_batch_that_is_under_way_is_done_again(train, habits):
    config = {"epochs": 1, "habits": habits, "kills": {"0 3 top": 1, "0 4 before backward": 0}}
    job = train(loop_with_habits, config, workers=(1, 3), **SMALL)
    assert furthest_step_back() == 0
    assert len(job._record.attempts) == 1
    assert_like_one_unbroken_process(train, job, config)


@pytest.mark.parametrize("habit", ["counts in a dict", "flips a flag"])
def test_a_body_that_changes_state_before_its_backward_pass_goes_back_to_the_mark(train, habit):
    config = {"epochs": 1, "habits": [habit], "kills": {"0 3 top": 1}}
    job = train(loop_with_habits, config, workers=(1, 2), **SMALL)
    assert len(job._record.attempts) == 1
    assert_like_one_unbroken_process(train, job, config)


def test_kills_at_random_places_and_a_killed_driver_change_nothing(train):
    draws = random.Random(0)
    batches = draws.sample(range(6 * BATCHES), 7)
    places = [f"{n // BATCHES} {n % BATCHES} {draws.choice(PLACES)}" for n in sorted(batches)]
    kills = {place: draws.randrange(3) for place in places} | {places[3]: "driver"}
    config = {"epochs": 6, "habits": ["accumulates", "has a critic"], "kills": kills}
    options = {"path": "job", "checkpoint_every": 0, "restarts": 20, **SMALL}
    if (driver := os.fork()) == 0:
        try:
            note("driver", os.getpid())
            train(loop_with_habits, config, workers=(1, 3), **options)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(driver, 0)[1]) == -signal.SIGKILL
    wait_for(lambda: not any(is_running(int(pid)) for pid in notes("orphans")))

    job = train(loop_with_habits, config, workers=(1, 2), **options)
    assert os.path.exists(f"killed at {places[0]}")
    assert_like_one_unbroken_process(train, job, config)


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
