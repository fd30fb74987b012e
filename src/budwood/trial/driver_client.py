"""All that one process of an attempt says to the driver."""

from __future__ import annotations

import threading
import time
from typing import Protocol

from budwood.protocol import events
from budwood.protocol.commands import (
    MOST_UNANSWERED_STEPS,
    NO_PERMIT,
    Command,
    HeartbeatReply,
    Launch,
    Membership,
    StepReply,
    SuggestReply,
)
from budwood.protocol.records import CheckpointRecord, Report, Scalar
from budwood.trial.exit_state import ExitState
from budwood.trial.stopwatch import Activity, Stopwatch

_HEARTBEAT_SHARE = 0.02
"""A driver that is far or busy gets fewer heartbeats, so that they take this share of the time."""
_SLOWEST_HEARTBEAT_SECONDS = 2


class Link(Protocol):
    """The connection to the driver, which each backend provides."""

    def send(self, event: events.Event) -> None: ...

    def ask(self, event: events.Event) -> Command:
        """Send the event, and wait for the driver's reply."""

    def take_recall(self) -> bool:
        """Returns True if a `Recall` has come since the last call. This never waits."""


class DriverClient:
    """Numbers the process's events, and decides how often the process waits for the driver."""

    def __init__(
        self, link: Link, launch: Launch, stopwatch: Stopwatch, exit_state: ExitState
    ) -> None:
        self._link = link
        self._sender = launch.trial, launch.attempt, launch.process_number
        self._stopwatch = stopwatch
        self._exit_state = exit_state
        self._sequence = 0
        self._permit = NO_PERMIT
        self._unanswered_steps = 0
        self._last_report: events.StepReported | None = None
        self._last_scored_step: int | None = None
        self._owes_heartbeat = True
        self._last_heartbeat = stopwatch.last_lap
        self._shortest_heartbeat_interval = 0.25
        self.heartbeat_interval = self._shortest_heartbeat_interval
        self._samples = 0

    def next_header(self) -> tuple[int, int, int, int]:
        """The first fields of the next event: trial, attempt, process number and sequence."""
        self._sequence += 1
        return (*self._sender, self._sequence)

    def warn(self, text: str) -> None:
        self._link.send(events.WarningIssued(*self.next_header(), text))

    def report_inexact(self, reason: str) -> None:
        """Have the trial marked as inexact. `reason` is one line, and begins with the variable."""
        self._link.send(events.WentOnInexactly(*self.next_header(), reason))

    def report_notes(self, notes: dict[str, str], steps_done: int, is_repeated: bool) -> None:
        is_main_thread = threading.current_thread() is threading.main_thread()
        header = self.next_header() if is_main_thread else (*self._sender, events.UNORDERED)
        self._link.send(events.FunctionNoted(*header, notes, steps_done, is_repeated))

    def report_delay(self, seconds: float) -> None:
        """So many of the past seconds are not to count against `timeout` or `step_timeout`."""
        self._link.send(events.TransferDelayed(*self.next_header(), seconds))

    def report_records(self, paths: tuple[str, ...], checksum: str) -> None:
        self._link.send(events.RecordsOpened(*self.next_header(), paths, checksum))

    def report_inherited_weights(self, names: tuple[str, ...]) -> None:
        self._link.send(events.WeightsInherited(*self.next_header(), names))

    def report_checkpoint(self, checkpoint: CheckpointRecord) -> None:
        self._link.send(events.CheckpointSaved(*self.next_header(), checkpoint))

    def ask_again(self, incomplete: CheckpointRecord) -> StepReply:
        """Send a checkpoint that will not do for a pause, and wait for the step's new reply."""
        reply = self._link.ask(events.CheckpointSaved(*self.next_header(), incomplete, waits=True))
        return self._take_step_reply(reply)

    def report_checkpoint_from_thread(self, checkpoint: CheckpointRecord) -> None:
        self._link.send(events.CheckpointSaved(*self._sender, events.UNORDERED, checkpoint))

    def report_rank(self, rank: int, report: Report) -> None:
        """Send the metrics of a rank other than 0. They are recorded, and decide nothing."""
        self._link.send(events.RankReported(*self.next_header(), rank, report))

    def report_weights(self, moment: str, at_start: int, now: int, of_slice: int | None) -> None:
        """Send checksums of this rank's weights, to be compared with those of its peers."""
        self._link.send(events.WeightsSampled(*self.next_header(), moment, at_start, now, of_slice))

    def report_monitor(self, version: int, metrics: dict[str, Scalar]) -> None:
        report = Report(version, metrics, 0, self._stopwatch.trial_seconds(), time.time())
        self._link.send(events.MonitorReported(*self.next_header(), report))

    def report_workers(self, workers: tuple[int, ...], hung: tuple[int, ...]) -> None:
        self._link.send(events.WorkersChanged(*self.next_header(), workers, hung))
        self._owes_heartbeat = True

    def report_step(self, event: events.StepReported, has_score: bool) -> StepReply | None:
        """Returns None, without waiting, if the permit covers this step.

        With `has_score`, the report holds one of the goal's metrics.
        """
        self._look_for_recall()
        event.waits = not self._is_permitted(event, has_score)
        self._last_report = event
        if has_score:
            self._last_scored_step = event.report.step
        if event.waits:
            return self._take_step_reply(self._link.ask(event))
        self._unanswered_steps += 1
        self._link.send(event)
        return None

    def _is_permitted(self, event: events.StepReported, has_score: bool) -> bool:
        step = event.report.step
        until = self._permit.until if has_score else self._permit.unscored_until
        if step >= until or self._unanswered_steps >= MOST_UNANSWERED_STEPS:
            return False
        # The permit and the save threshold rest on the trial's length and on its scores so far.
        assert self._last_report is not None
        has_new_length = event.max_steps != self._last_report.max_steps
        replaces_a_score = has_score and step == self._last_scored_step
        return event.checkpoint is None and not (has_new_length or replaces_a_score)

    def _take_step_reply(self, reply: Command) -> StepReply:
        assert isinstance(reply, StepReply)
        self._stopwatch.lap(Activity.WAITING)
        self._permit = reply.permit
        self._unanswered_steps = 0
        return reply

    def _look_for_recall(self) -> None:
        if self._link.take_recall():
            self._permit = NO_PERMIT
            self._owes_heartbeat = True

    def suggest(self, name: str, distribution: str) -> str:
        """The value that the searcher chooses, as JSON text."""
        reply = self._link.ask(events.SuggestRequest(*self.next_header(), name, distribution))
        assert isinstance(reply, SuggestReply)
        if reply.value is None:
            self._exit_state.obey()
        return reply.value

    def request_membership(
        self,
        *,
        operations: int | None,
        is_elastic: bool,
        is_between_batches: bool,
        waited: float,
        prologue: bytes = b"",
    ) -> Membership:
        """Wait until the driver has formed the group's next membership."""
        request = events.MembershipRequest(
            *self.next_header(), operations, is_elastic, is_between_batches, waited, prologue
        )
        self._stopwatch.lap(Activity.TRAINING)
        membership = self._link.ask(request)
        assert isinstance(membership, Membership)
        self._stopwatch.lap(Activity.WAITING)
        # The group may have a new speed, and a recall may have gone to a leader that is lost.
        self._owes_heartbeat = True
        if not membership.members:
            self._exit_state.obey()
        return membership

    def count_samples(self, count: int) -> None:
        """Heartbeats carry the total, from which the driver measures a group's speed."""
        self._samples += count

    def set_heartbeat_interval(self, seconds: float) -> None:
        self._shortest_heartbeat_interval = seconds
        self.heartbeat_interval = seconds

    def is_heartbeat_due(self, now: float) -> bool:
        return now >= self._last_heartbeat + self.heartbeat_interval and self.is_heartbeat_wanted()

    def is_heartbeat_wanted(self) -> bool:
        self._look_for_recall()
        return self._owes_heartbeat

    def send_heartbeat(self, *, is_elastic: bool, is_in_step: bool) -> HeartbeatReply:
        stopwatch = self._stopwatch
        self._last_heartbeat = stopwatch.lap(Activity.TRAINING)
        heartbeat = events.Heartbeat(
            *self.next_header(), is_elastic, self._samples, stopwatch.training, is_in_step
        )
        reply = self._link.ask(heartbeat)
        assert isinstance(reply, HeartbeatReply)
        self._owes_heartbeat = reply.again
        waited = stopwatch.lap(Activity.WAITING) - self._last_heartbeat
        affordable = min(waited / _HEARTBEAT_SHARE, _SLOWEST_HEARTBEAT_SECONDS)
        self.heartbeat_interval = max(self._shortest_heartbeat_interval, affordable)
        return reply
