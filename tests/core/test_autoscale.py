"""The size that the groups of a search grow to, and start with."""

import pytest

from budwood.protocol.commands import Launch
from budwood.protocol.events import Heartbeat, MembershipRequest
from tests.core.harness import Harness, only


def grow_and_end(run, trial_id, speeds):
    """The trial trains at each of the speeds, with one more worker each time."""
    for size, speed in enumerate(speeds, 1):
        run.start(trial_id, process=size - 1)
        for process in reversed(range(size)):  # The newcomer asks first.
            operations = None if process == size - 1 > 0 else 0
            fields = {"operations": operations, "elastic": True, "at_gap": True}
            run.send(run.event(MembershipRequest, trial_id, process=process, **fields))
        for seconds in (0, 1):
            fields = {"elastic": True, "samples": speed * seconds, "seconds": seconds}
            run.send(run.event(Heartbeat, trial_id, **fields))
    run.step(trial_id, 1, 0.5)
    commands = []
    for process in range(len(speeds)):
        commands += run.end(trial_id, "returned", process=process)
    return only(commands, Launch)


@pytest.mark.parametrize(
    ("speeds_of_second_trial", "size"), [((10, 20, 30), 3), ((10, 20, 20), 2), ((10, 10), 1)]
)
def test_a_group_starts_with_the_size_that_has_paid_for_four_before_it(
    speeds_of_second_trial, size
):
    run = Harness(workers=(1, 3), trials=5, measures_growth=True)
    speeds = [(10, 20, 30), speeds_of_second_trial, (10, 20, 30), (10, 20, 30)]
    launches = [grow_and_end(run, trial_id, each) for trial_id, each in enumerate(speeds)]
    assert list(map(len, launches)) == [1, 1, 1, size]
