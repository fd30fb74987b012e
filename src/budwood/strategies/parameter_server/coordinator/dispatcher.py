"""Which worker gets which job, and what becomes of its outcome."""

from __future__ import annotations

import pickle
from collections import Counter
from collections.abc import Callable
from itertools import count

from budwood.data.position import Cursor
from budwood.errors import RemoteError
from budwood.protocol.records import Scalar
from budwood.strategies.parameter_server.coordinator.call_log import CallLog, Entry, Work
from budwood.strategies.parameter_server.coordinator.monitors import Monitors
from budwood.strategies.parameter_server.coordinator.registry import WorkerRegistry, WorkerState
from budwood.strategies.parameter_server.coordinator.scoring import Scoring
from budwood.strategies.parameter_server.coordinator.tasks import Lease
from budwood.strategies.parameter_server.coordinator.training import Progress, Training, Update
from budwood.strategies.parameter_server.coordinator.versions import Versions
from budwood.strategies.parameter_server.messages import (
    BatchJob,
    Computed,
    Goodbye,
    GoOn,
    Request,
    SchedulerStep,
    Score,
    ScoreJob,
    Train,
)
from budwood.strategies.settings import ParameterServer
from budwood.trial.session import Session

_MOST_SKIPPED = 10
"""In a row. Then it is the function that is broken, and not the records."""
_IDS_SHOWN = 20
_SET_BY_HAND = (
    "the loop over bw.batches changes an optimizer's settings, and in async mode a worker's may be "
    "stale. Compute them from batch.index and not from their old values, or use a scheduler"
)


class Dispatcher:
    def __init__(
        self,
        session: Session,
        strategy: ParameterServer,
        versions: Versions,
        monitors: Monitors,
        crew: WorkerRegistry,
        on_version: Callable[[], None],
    ) -> None:
        self._session, self._strategy, self._ledger = session, strategy, session.course.ledger
        self._versions, self._monitors, self._crew = versions, monitors, crew
        self._on_version, self._numbers = on_version, count()
        self.agenda, self._has_warned = CallLog(), False
        self.counts: Counter[str] = Counter()
        """In this step."""
        self.progress = self._skipped = 0
        """The jobs that have been done."""

    def metrics(self, seconds: float) -> dict[str, Scalar]:
        counts, self.counts = self.counts, Counter()
        metrics: dict[str, Scalar] = {
            "version": self._versions.current,
            "samples_per_second": counts["samples"] / seconds,
            "staleness": counts["staleness"] / (counts["gradients"] or 1),
            "refused": counts["refused"],
        }
        if self._strategy.skip_failed:
            metrics["skipped"] = counts["skipped"]
        return metrics

    def monitor_job(self, hand: WorkerState, now: float) -> ScoreJob | None:
        if hand.is_reserved or not (self._monitors.pending and self._crew.reserved):
            for scoring in self._monitors.pending:
                if lease := self._lease(scoring, hand, now):
                    return ScoreJob(scoring.monitor, lease.ranges[0].start, scoring.to_merge(lease))
        return None

    def answer(
        self, hand: WorkerState, request: Request, now: float
    ) -> BatchJob | ScoreJob | GoOn | None:
        """For a call. None means to wait."""
        entry = self.agenda.find(request) or self._open(request)
        work = entry.work
        if isinstance(work, Training) and getattr(request.what, "broke_off", False):
            self._apply(work, work.break_off())
        if work is None or entry.work is None:
            return GoOn(entry.result)
        must_wait = self._monitors.is_behind or any(h.left and h.work is work for h in self._crew)
        if isinstance(work, Training) and must_wait:
            return None
        if (lease := self._lease(work, hand, now)) is None:
            return None
        if isinstance(work, Scoring):
            return ScoreJob(None, lease.ranges[0].start, work.to_merge(lease))
        index = self._ledger.batches - work.progress.done + lease.index
        return BatchJob(lease.number, index, work.share, work.progress.epoch, lease.ranges)

    def _open(self, request: Request) -> Entry:
        what = request.what
        assert isinstance(what, Train | Score | SchedulerStep)
        self._versions.parts.set_settings(request.changed)
        self.agenda.entries.append(entry := Entry(what))
        if isinstance(what, SchedulerStep):
            self._versions.tick(what)
        elif isinstance(what, Score):
            entry.work = Scoring(what.batches, self._versions.current)
        else:
            self.resume(self._plan(what))
        return entry

    def _plan(self, what: Train) -> Progress:
        ledger, batches = self._ledger, what.count
        key, order = ledger.open(*what.name), ledger.order(what.edges, what.shuffle)
        if batches is None:
            ledger.begin_pass(key)
            batches = -(-what.records // what.batch_size)
        return Progress(key, order, what.batch_size, batches, Cursor(*ledger.cursors[key]))

    def resume(self, progress: Progress) -> None:
        """Go on with the last call of the agenda."""
        self.agenda.entries[-1].work = training = Training(progress, self._strategy)
        self._apply(training, None)

    def _lease(self, work: Work, hand: WorkerState, now: float) -> Lease | None:
        lease = work.lease(hand.process_number, now)
        if lease is None and (stalled := work.tasks.take_over(now)) is not None:
            self._crew.demote(stalled)
            lease = work.lease(hand.process_number, now)
        if lease is not None:
            hand.work, lease.number = work, next(self._numbers)
            lease.version = work.version if isinstance(work, Scoring) else self._versions.current
        return lease

    def take(self, hand: WorkerState, outcome: Computed | bytes, now: float) -> None:
        """Raises `Rejected`, with nothing changed, if the gradient is no good."""
        work = hand.work
        assert work is not None
        if isinstance(outcome, Computed) and outcome.push and hand.process_number in work.tasks.out:
            self._versions.own.stage(work.tasks.out[hand.process_number].number, outcome.push)
        hand.work, lease = None, work.tasks.redeem(hand.process_number, now)
        if isinstance(work, Training) and isinstance(outcome, Computed):
            hand.fed_by = work if lease else hand.fed_by
            self._trained(work, lease, outcome)
        elif isinstance(work, Scoring) and isinstance(outcome, bytes) and lease is not None:
            self._scored(work, lease, outcome)

    def _trained(self, training: Training, lease: Lease | None, outcome: Computed) -> None:
        version, has_gradient = self._versions.current, bool(outcome.optimizers)
        if lease is None or not training.accepts(lease, version):
            self.counts["refused"] += has_gradient
            if lease is not None:
                training.tasks.give_back(lease)
            return
        staleness = (version - lease.version) * has_gradient
        self.counts.update(samples=lease.size, gradients=has_gradient, staleness=staleness)
        if staleness and (outcome.before or outcome.after) and not self._has_warned:
            self._session.warn(_SET_BY_HAND)
            self._has_warned = True
        self._session.samples += lease.size
        self.progress, self._skipped = self.progress + 1, 0
        self._apply(training, training.stage(lease, outcome))

    def _apply(self, training: Training, update: Update | None) -> None:
        self._ledger.batches += update is not None
        self._ledger.cursors[training.progress.key] = training.progress.cursor
        if update and self._versions.commit(update, training.open_leases):
            self._monitors.on_version()
            self._on_version()
        if training.is_over:
            self._crew.favour(training)
            self.agenda.entries[-1].work = None

    def _scored(self, scoring: Scoring, lease: Lease, value: bytes) -> None:
        scoring.take(lease, value)
        self.progress += 1
        if scoring.result is not None and scoring.monitor is not None:
            self._session.evaluated(scoring.version, pickle.loads(scoring.result))
            self._monitors.finish(scoring)
        elif scoring.result is not None:
            entry = self.agenda.entries[-1]
            entry.work, entry.result = None, scoring.result

    def lose(self, hand: WorkerState, cause: str, details: str | None) -> bool:
        """The worker has gone. Returns whether that counts as a failure of its lease."""
        work = hand.work
        is_to_blame = work is not None and not isinstance(hand.last_word, Goodbye)
        lease = work.tasks.out.pop(hand.process_number, None) if work and is_to_blame else None
        for each in filter(None, [*self._monitors.pending, self.agenda.work]):
            each.tasks.release(hand.process_number)
        if work is None or lease is None:
            return False
        if (failures := work.tasks.failed(lease)) <= self._strategy.batch_retries:
            work.tasks.give_back(lease)
            return True
        text = f"{self._records(work, lease)} failed {failures} times, last by: {cause}"
        if isinstance(work, Scoring):
            raise RemoteError(text, details)
        if not self._strategy.skip_failed:
            raise RemoteError(f"{text}. To leave such records out, give skip_failed=True", details)
        self._skip(work, lease, text, details)
        return True

    def _skip(self, training: Training, lease: Lease, text: str, details: str | None) -> None:
        self._skipped += 1
        if self._skipped >= _MOST_SKIPPED:
            raise RemoteError(f"{self._skipped} batches in a row were skipped; {text}", details)
        if not training.has_room_for(lease):
            training.tasks.give_back(lease)
            return
        self.counts["skipped"] += lease.size
        self._session.warn(f"{text}. They are skipped")
        self._apply(training, training.stage(lease, None))

    def _records(self, work: Work, lease: Lease) -> str:
        monitor = work.monitor if isinstance(work, Scoring) else None
        what = self.agenda.entries[-1].what if monitor is None else self._monitors.data[monitor]
        assert not isinstance(what, SchedulerStep)
        if isinstance(work, Training):
            ids = sorted(work.progress.order.ids(work.progress.epoch, *lease.ranges).tolist())
        else:
            start = lease.ranges[0].start * what.batch_size
            if not (ids := list(range(what.records)[start : start + what.batch_size])):
                return f"combining the scores of {what.data}"
        if len(ids) > 2 and ids[-1] - ids[0] == len(ids) - 1:
            return f"the records {ids[0]} to {ids[-1]} of {what.data}"
        shown = ", ".join(map(str, ids[:_IDS_SHOWN]))
        if len(ids) > _IDS_SHOWN:
            print(f"The records that failed: {ids}")
            shown += f" and {len(ids) - _IDS_SHOWN} more (all are in the trial's log)"
        return f"the records {shown} of {what.data}"
