"""What each process did, and when: the stretches of a timeline."""

from __future__ import annotations

import heapq
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from budwood.protocol.records import Attempt, ProcessRecord
from budwood.results.run import Run
from budwood.results.trial import Trial

_LONG_GAP = 60
_BY_OUTCOME = {"lost": "killed", "error": "failed", "obeyed": "paused", None: "killed"}
_BY_OUTCOME |= {"unreadable checkpoint": "killed"}


@dataclass
class Stint:
    trial: Trial
    attempt: Attempt
    member: ProcessRecord
    start: float
    end: float
    how: str
    """How it ended: a status, "killed" or "left"."""
    row: tuple[str, int] = ("", 0)
    """Its host and role, and a place there that it has to itself."""


def _last_sign(trial: Trial, attempt: Attempt) -> float:
    """For an attempt whose driver was killed."""
    stamps = (row[6] for row in trial._reports(trial.id) if row[1] == attempt.number)
    return max([attempt.began or 0, *stamps])


def _of_attempt(trial: Trial, attempt: Attempt, now: float | None) -> Iterator[Stint]:
    is_last = all(later.is_retraining for later in trial._record.attempts[attempt.number :])
    is_running = is_last and trial.status == "running"
    end = attempt.ended or _last_sign(trial, attempt)
    how = _BY_OUTCOME.get(attempt.outcome, "failed")
    if is_running and not attempt.outcome:
        how, end = "running", now or end
    elif attempt.outcome == "returned":
        how = trial.status if is_last and trial.status != "pending" else "completed"
    elif is_last and attempt.outcome and how != "killed" and trial.status != "pending":
        how = trial.status
    for member in attempt.members or (ProcessRecord("", 0),):
        own = how
        if member.outcome in ("lost", "error"):
            own = _BY_OUTCOME[member.outcome]
        elif member.outcome == "obeyed" and (member.left or end) < end - 1:
            own = "left"
        start = member.joined or attempt.began or 0
        yield Stint(trial, attempt, member, start, max(member.left or end, start), own)


def _give_rows(stints: list[Stint]) -> None:
    busy: defaultdict[str, list[tuple[float, int]]] = defaultdict(list)
    free: defaultdict[str, list[int]] = defaultdict(list)
    for stint in stints:
        kind = f"{stint.member.host} {'server' if stint.member.is_server else 'worker'}"
        while busy[kind] and busy[kind][0][0] <= stint.start:
            heapq.heappush(free[kind], heapq.heappop(busy[kind])[1])
        place = heapq.heappop(free[kind]) if free[kind] else len(busy[kind])
        heapq.heappush(busy[kind], (stint.end, place))
        stint.row = kind, place


def _close_gaps(stints: list[Stint]) -> None:
    """Count from the run's start, and leave out the time between two drivers."""
    skipped = reached = stints[0].start if stints else 0
    for stint in stints:
        if (gap := stint.start - reached) > _LONG_GAP:
            skipped += gap
        reached = max(reached, stint.end)
        stint.start, stint.end = stint.start - skipped, stint.end - skipped


def stints_of(run: Run) -> list[Stint]:
    """In the order of their starts."""
    now = time.time() if run._is_live else None
    attempts = ((t, a) for t in run.trials for a in t._record.attempts if a.began is not None)
    stints = [stint for trial, attempt in attempts for stint in _of_attempt(trial, attempt, now)]
    stints.sort(key=lambda stint: stint.start)
    _give_rows(stints)
    _close_gaps(stints)
    return stints
