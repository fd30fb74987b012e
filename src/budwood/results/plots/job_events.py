"""What has happened to a job's processes: starts, faults, restarts and changes of size."""

from __future__ import annotations

from collections.abc import Iterator
from enum import StrEnum
from itertools import groupby
from typing import NamedTuple

from budwood.protocol.records import DRIVER_KILLED, Attempt
from budwood.results.plots.intervals import Activity, Interval, IntervalEnd
from budwood.wording import plural

_GOOD_OUTCOMES = ("returned", "obeyed", "gave up")
_FAULT_BY_OUTCOME = {
    None: DRIVER_KILLED,
    "lost": "its process was killed",
    "error": "it failed",
    "damaged checkpoint": "its checkpoint was damaged",
    "unreadable checkpoint": "its checkpoint could not be read",
    "unusable checkpoint": "it failed as it resumed from its checkpoint",
    "misfit": "the weights that it started from did not fit",
    "storage": "the run folder could not be written",
    "stateless": "its function has no state to pass on",
}


class EventKind(StrEnum):
    START = "start"
    FAULT = "fault"
    RESTART = "restart"
    JOINED = "joined"
    LEFT = "left"


class JobEvent(NamedTuple):
    """One thing that happened to a job."""

    seconds: float
    """The time of the event, on the run's clock."""
    kind: EventKind
    text: str
    trial: int


def events_of(activity: Activity) -> list[JobEvent]:
    """Return a job's events in the order in which they happened."""
    intervals = sorted(activity.intervals, key=_attempt_key)
    events = []
    follows_a_fault = False
    for _, of_one_attempt in groupby(intervals, _attempt_key):
        processes = list(of_one_attempt)
        events.append(_start_of(processes, follows_a_fault))
        changes = list(_changes_of_the_group(processes))
        events += changes
        follows_a_fault = _has_ended_in_a_fault(processes)
        if follows_a_fault and not any(map(_has_caused_the_end, processes)):
            events.append(_fault_of_attempt(processes))
    return sorted(events, key=lambda event: event.seconds)


def _attempt_key(interval: Interval) -> tuple[int, int]:
    return interval.trial.id, interval.attempt.number


def _start_of(processes: list[Interval], follows_a_fault: bool) -> JobEvent:
    first = processes[0]
    attempt = first.attempt
    step = max(attempt.from_step, first.trial._record.first_step)
    kind = EventKind.START
    if attempt.is_retraining:
        text = "trained its best step again, as that step had no checkpoint"
    elif follows_a_fault:
        kind = EventKind.RESTART
        text = f"restarted from step {step}"
    elif attempt.number > 1:
        text = f"resumed from step {step}"
    elif first.trial.parent is not None:
        text = f"took up the schedule's next configuration at step {step}"
    else:
        text = f"started from step {step}" if step else "started"
    founders = [each.process for each in processes if each.process.joined is None]
    # Under a parameter server, every worker joins after the start.
    if worker_count := sum(not process.is_server for process in founders):
        text += f", with {plural(worker_count, 'worker')}"
    return JobEvent(first.start, kind, text, first.trial.id)


def _changes_of_the_group(processes: list[Interval]) -> Iterator[JobEvent]:
    for interval in processes:
        process = interval.process
        role = "server" if process.is_server else "worker"
        name = f"a {role} (pid {process.pid} on {process.host})"
        trial_id = interval.trial.id
        if process.joined is not None:
            yield JobEvent(interval.start, EventKind.JOINED, f"{name} joined", trial_id)
        if _is_at_fault(interval):
            verb = "was killed or lost" if process.outcome == "lost" else "failed"
            yield JobEvent(interval.end, EventKind.FAULT, f"{name} {verb}", trial_id)
        elif interval.ending is IntervalEnd.LEFT:
            yield JobEvent(interval.end, EventKind.LEFT, f"{name} left", trial_id)


def _is_at_fault(interval: Interval) -> bool:
    return interval.process.outcome not in (None, *_GOOD_OUTCOMES)


def _has_caused_the_end(interval: Interval) -> bool:
    """Return True if the fault of this process of a group is also that of its whole attempt."""
    return _is_at_fault(interval) and interval.process.outcome == interval.attempt.outcome


def _has_ended_in_a_fault(processes: list[Interval]) -> bool:
    is_running = any(interval.ending is IntervalEnd.RUNNING for interval in processes)
    return not is_running and processes[0].attempt.outcome not in _GOOD_OUTCOMES


def _fault_of_attempt(processes: list[Interval]) -> JobEvent:
    attempt: Attempt = processes[0].attempt
    end = max(interval.end for interval in processes)
    text = _FAULT_BY_OUTCOME.get(attempt.outcome, _FAULT_BY_OUTCOME["error"])
    return JobEvent(end, EventKind.FAULT, text, processes[0].trial.id)
