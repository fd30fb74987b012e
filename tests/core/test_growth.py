"""An event costs the same in a large run as in a small one. These tests count, and time nothing."""

import statistics
import sys
from collections import Counter

import pytest

from benchmarks import growth

SIZES = {
    growth.groups: (4, 60),
    growth.holders: (5, 100),
    growth.front: (5, 200),
    growth.pauses: (6, 200),
    growth.hosts: (4, 100),
    growth.restarts: (10, 200),
    growth.running_trials: (40, 120),
    growth.notes: (2000, 100_000),
}


def effort(work, store):
    """Returns Python's calls, the steps of SQLite's machine, and the bytes given to SQLite."""
    counts = Counter()

    def trace(frame, event, argument):
        counts["python"] += 1

    store._db.set_progress_handler(lambda: counts.update(sqlite=1), 10)
    store._db.set_trace_callback(lambda statement: counts.update(bytes=len(statement)))
    earlier_trace = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(earlier_trace)
    return counts


@pytest.mark.parametrize("case", growth.CASES, ids=lambda case: case.run.__name__)
def test_an_event_costs_no_more_in_a_large_run(case):
    small, large = growth.repeat(case, SIZES[case.run], effort, repetitions=9)
    # What the default scheduler does with ten steps varies widely.
    allowance = 2 if case.run is growth.running_trials else 1.2
    for kind in ("python", "sqlite", "bytes"):
        usual = statistics.median(counts[kind] for counts in small)
        assert 0 < statistics.median(counts[kind] for counts in large) <= allowance * usual, kind
