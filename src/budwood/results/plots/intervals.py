"""The intervals of a timeline: when each process worked on a trial, and how that work ended."""

from __future__ import annotations

import heapq
import time
from collections import defaultdict
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from budwood.protocol.records import Attempt, ProcessRecord
from budwood.results.plots.clock import RunClock
from budwood.results.trial import Trial


class IntervalEnd(StrEnum):
    """How an interval ended: with one of a trial's statuses, or with the loss of its process."""

    COMPLETED = "completed"
    PAUSED = "paused"
    STOPPED = "stopped"
    FAILED = "failed"
    RUNNING = "running"
    PENDING = "pending"
    KILLED = "killed"
    LEFT = "left"
    """The worker left a group that went on without it."""


_ENDING_BY_OUTCOME = {
    "error": IntervalEnd.FAILED,
    "obeyed": IntervalEnd.PAUSED,
    "lost": IntervalEnd.KILLED,
    "unreadable checkpoint": IntervalEnd.KILLED,
    None: IntervalEnd.KILLED,  # The driver was killed before it could record an outcome.
}


class Lane(NamedTuple):
    """One row of the timeline, in which no two intervals overlap."""

    host: str
    role: str
    """Either "worker" or "server"."""
    number: int


@dataclass
class Interval:
    """The time that one process spent on one attempt."""

    trial: Trial
    attempt: Attempt
    process: ProcessRecord
    start: float
    end: float
    ending: IntervalEnd
    lane: Lane = Lane("", "", 0)  # noqa: RUF009
    """`_assign_lanes` sets the lane, once all the intervals are known."""


class Activity(NamedTuple):
    """What a run's processes have done, and when."""

    intervals: list[Interval]
    """These are in the order of their starts, and their times are those of `clock`."""
    clock: RunClock

    @property
    def seconds(self) -> float:
        """The time at which the last interval ends."""
        return max((interval.end for interval in self.intervals), default=0)


def activity_of(trials: list[Trial], is_live: bool) -> Activity:
    now = time.time() if is_live else None
    intervals = []
    for trial in trials:
        for attempt in trial._record.attempts:
            if attempt.began is not None:
                intervals += _intervals_of_attempt(trial, attempt, now)
    intervals.sort(key=lambda interval: interval.start)
    _assign_lanes(intervals)
    clock = RunClock((interval.start, interval.end) for interval in intervals)
    for interval in intervals:
        interval.start = clock.seconds_at(interval.start)
        interval.end = clock.seconds_at(interval.end)
    return Activity(intervals, clock)


def _intervals_of_attempt(trial: Trial, attempt: Attempt, now: float | None) -> list[Interval]:
    attempt_ending = _ending_of_attempt(trial, attempt)
    is_open = attempt.ended is None and attempt.number == len(trial._record.attempts)
    if now is not None and attempt.is_retraining and is_open:
        attempt_ending = IntervalEnd.RUNNING  # A trial keeps its status while it is retrained.
    attempt_end = attempt.ended or _last_sign_of_life(trial, attempt)
    if now is not None and attempt_ending is IntervalEnd.RUNNING and not attempt.outcome:
        attempt_end = now
    intervals = []
    for process in attempt.members or [ProcessRecord(host="", pid=0)]:
        start = process.joined or attempt.began or 0
        end = process.left or attempt_end
        if process.outcome in ("lost", "error"):
            ending = _ENDING_BY_OUTCOME[process.outcome]
        elif process.outcome == "obeyed" and end < attempt_end - 1:
            ending = IntervalEnd.LEFT
        else:
            ending = attempt_ending
        intervals.append(Interval(trial, attempt, process, start, max(end, start), ending))
    return intervals


def _ending_of_attempt(trial: Trial, attempt: Attempt) -> IntervalEnd:
    """Return how an attempt ended. The trial's status tells this only for the last attempt."""
    later_attempts = trial._record.attempts[attempt.number :]
    is_last = all(later.is_retraining for later in later_attempts)
    if is_last and trial.status == "running" and not attempt.outcome:
        return IntervalEnd.RUNNING
    if attempt.outcome == "returned":
        ending = IntervalEnd.COMPLETED
    else:
        ending = _ENDING_BY_OUTCOME.get(attempt.outcome, IntervalEnd.FAILED)
    if is_last and ending is not IntervalEnd.KILLED and trial.status != "pending":
        return IntervalEnd(trial.status)
    return ending


def _last_sign_of_life(trial: Trial, attempt: Attempt) -> float:
    """Return the time of the last report of an attempt that has no recorded end."""
    report_times = [
        row.timestamp for row in trial._reports(trial.id) if row.attempt == attempt.number
    ]
    return max([attempt.began or 0, *report_times])


class _BusyLane(NamedTuple):
    """A lane's number, and the time at which its newest interval ends."""

    until: float
    number: int


def _assign_lanes(intervals: list[Interval]) -> None:
    """Give each interval the lowest lane of its host and role that is free at its start."""
    busy_heaps: defaultdict[tuple[str, str], list[_BusyLane]] = defaultdict(list)
    free_heaps: defaultdict[tuple[str, str], list[int]] = defaultdict(list)
    for interval in intervals:
        host = interval.process.host
        role = "server" if interval.process.is_server else "worker"
        busy = busy_heaps[host, role]
        free = free_heaps[host, role]
        while busy and busy[0].until <= interval.start:
            heapq.heappush(free, heapq.heappop(busy).number)
        number = heapq.heappop(free) if free else len(busy)
        heapq.heappush(busy, _BusyLane(interval.end, number))
        interval.lane = Lane(host, role, number)
