"""The first server. It owns the ledger, commits the updates, and speaks for the trial.

To the driver it is an ordinary trial: a loop over `steps`, whose body is to serve the workers
until they have ended that step.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from budwood.checkpoints.writer import ARRAY_NOTE_PREFIX
from budwood.errors import TrialEnded
from budwood.protocol.events import WorkersChanged
from budwood.protocol.records import CheckpointRecord, Scalar
from budwood.strategies.parameter_server.coordinator.call_log import Entry
from budwood.strategies.parameter_server.coordinator.dispatcher import Dispatcher
from budwood.strategies.parameter_server.coordinator.monitors import Monitors
from budwood.strategies.parameter_server.coordinator.registry import WorkerRegistry, WorkerState
from budwood.strategies.parameter_server.coordinator.scoring import Scoring
from budwood.strategies.parameter_server.coordinator.training import Training
from budwood.strategies.parameter_server.coordinator.versions import Versions
from budwood.strategies.parameter_server.local_state import LocalState
from budwood.strategies.parameter_server.messages import (
    AFTER,
    BEFORE,
    BatchJob,
    End,
    Failed,
    Finish,
    Goodbye,
    GoOn,
    Hello,
    Left,
    ModelSpec,
    Reply,
    Request,
    ScoreJob,
)
from budwood.strategies.parameter_server.network import ProcessSession
from budwood.strategies.parameter_server.shard.gradient_checks import Rejected
from budwood.strategies.parameter_server.shard_client import Call
from budwood.transport.connections import ClientConnection
from budwood.trial.checkpointing.storage import Allowance
from budwood.trial.state import rng
from budwood.trial.step_replay import MidStepState
from budwood.trial.stopwatch import TRAINING

T = TypeVar("T")
_CLOCK = 0.1
"""Seconds between two looks at the time, while no message comes."""
_MOST_IN_VAIN = 10
"""Workers that may be lost between jobs, with none done in the meantime."""
_MONITORS = f"{ARRAY_NOTE_PREFIX}monitors"


class SequencerSession(ProcessSession):
    def _set_up(self) -> None:
        self.job = replace(self.job, fn=self._conduct, args={}, wrap=None)
        self._crew = WorkerRegistry(self.strategy.evaluators)
        self._resumed: MidStepState | None = None
        self._is_last_step, self._in_vain = False, (0, 0)
        self._waiting_since: float | None = None

    @property
    def version(self) -> int:
        return self._versions.current

    @property
    def _now(self) -> float:
        """This clock stands still while a save or the driver holds everybody up."""
        self.watch.lap(TRAINING)
        return self.watch.training

    def _conduct(self, config: dict[str, Any]) -> dict[str, Scalar]:
        self._board = self._listen()
        loop = self._build(self._await_blueprint())
        self._exits.callback(loop.close)  # Not before, as closing it would save the step.
        for self._index in loop:
            began = self._now
            end = self._serve(self.step, self._end_of_step)
            if end.own_state is not None:
                rng.restore(self._own.restore(end.own_state))
            self.report(self._dispatch.metrics(self._now - began) | end.metrics, None, None)
            if self._is_last_step:
                loop.close()
        finish = self._serve(AFTER, self._finish)
        self.report(finish.metrics, None, None)
        return finish.returned

    def _await_blueprint(self) -> ModelSpec:
        """From the first worker that lives to send it."""
        asked = None
        while True:
            blueprint = None
            for caller, message in self._board.wait(60):
                if isinstance(message, Hello):
                    self._crew.add(WorkerState(message.process_number, caller, 0))
                elif isinstance(message, ModelSpec):
                    blueprint = message
                elif message is None and caller in self._crew.by_caller:
                    self._crew.remove(self._crew.by_caller[caller])
            if blueprint is not None:
                return blueprint
            if asked not in self._crew.hands and (asked := next(iter(self._crew), None)):
                asked.caller.send(True)

    def _build(self, blueprint: ModelSpec) -> Any:
        lines = self._connect(first=1)
        self._versions = versions = Versions(blueprint.objects, lines, self.strategy)
        self._own = LocalState(versions.objects, versions.parts)
        self.config.update(pickle.loads(blueprint.suggested))
        rng.restore(blueprint.streams)
        loop = self.steps(blueprint.steps, versions.objects)[0]
        versions.start(self._start.version if self._start else 0)
        self._monitors = Monitors(blueprint.monitors, versions)
        if self.launch.own_checkpoint and _MONITORS in self.restorer.notes:
            self._monitors.restore(self.restorer.notes.pop(_MONITORS))
        parts = versions, self._monitors, self._crew, self._on_version
        self._dispatch = Dispatcher(self, self.strategy, *parts)
        self._agenda = self._dispatch.agenda
        for hand in self._crew:
            hand.caller.send(False)
        self._tell_roster()
        return loop

    def _serve(self, step: int, result: Callable[[], T | None]) -> T:
        """Answer the workers, until `result` gives one."""
        self._agenda.begin(step, {BEFORE, *(hand.step for hand in self._crew)})
        self._waiting_since, resumed, self._resumed = None, self._resumed, None
        if resumed is not None:
            self._agenda.entries.extend(Entry(what, None, own) for (what, own), _ in resumed.calls)
            self._agenda.entries.append(Entry(resumed.progress[0]))
            self._dispatch.counts.update(resumed.progress[2])
            self._dispatch.resume(resumed.progress[1])
        while True:
            if (training := self._training) and step != AFTER:
                self.between_batches(training.progress.done)
            while [hand for hand in self._crew if self._answer(hand)] and self._crew.waits:
                pass
            self._versions.own.settle()
            if (found := result()) is not None:
                return found
            for caller, message in self._board.wait(_CLOCK):
                self._hear(caller, message)
            self._mind_the_time()

    @property
    def _training(self) -> Training | None:
        return work if isinstance(work := self._agenda.work, Training) else None

    def _hear(self, caller: ClientConnection, message: Any) -> None:
        hand = self._crew.by_caller.get(caller)
        if isinstance(message, Call):
            caller.send(message.on(self._versions.own))
        elif isinstance(message, Hello):
            self._crew.add(WorkerState(message.process_number, caller, self._now))
            self._tell_roster()
            caller.send(False)
        elif hand is None:
            pass  # It has been given up as hung, or has not said hello.
        elif isinstance(message, Request):
            self._take(hand, message)
        elif isinstance(message, Failed | Goodbye):
            hand.last_word = message
        elif isinstance(message, Left):
            hand.left = message
        else:
            self._lose(hand, "the death of its worker")

    def _take(self, hand: WorkerState, request: Request) -> None:
        what, hand.since = request.what, self._now
        if isinstance(what, Finish) and what.gave_up is not None:
            self.report(what.metrics, None, None)
            self.gave_up = what.gave_up
            raise TrialEnded
        try:
            if request.outcome is not None:
                self._dispatch.take(hand, request.outcome, hand.since)
        except Rejected as rejected:
            hand.caller.send(rejected)
            return
        hand.request = request
        if not (hand.left and hand.left.steps) or isinstance(what, End):
            hand.left = None
        self._is_last_step |= isinstance(what, End) and what.broke_off

    def _answer(self, hand: WorkerState) -> bool:
        if (request := hand.request) is None:
            return False
        if isinstance(request.what, Finish) or (
            self._is_last_step and self._agenda.is_late(request)
        ):
            return False
        word: BatchJob | ScoreJob | GoOn | None = self._dispatch.monitor_job(hand, self._now)
        if word is None and isinstance(request.what, End):
            word = self._next_step(hand, request, request.what)
        elif word is None:
            word = self._dispatch.answer(hand, request, self._now)
        if word is None:
            return False
        work, parts, hands = hand.work, self._versions.parts, self._crew.hands
        held = work.version if isinstance(work, Scoring) and work.monitor is not None else None
        version, tensors = self._versions.own.pull(request.have, held)
        model = version, held is not None, tensors, parts.settings(), parts.schedules()
        hand.request, hand.since = None, self._now
        hand.caller.send(Reply(word, (hands.index(hand), len(hands)), *model))
        return True

    def _next_step(self, hand: WorkerState, request: Request, end: End) -> GoOn | None:
        step = self._agenda.step
        if not end.broke_off:
            self._agenda.find(request)
        if hand.is_reserved or request.step == step or (end.broke_off and step != AFTER):
            return None
        has_missed_some = request.step == BEFORE or request.step < self.steps_done
        hand.step, state = step, self._own.capture() if has_missed_some else None
        if step == AFTER:
            return GoOn(step=step, index=self.step, own_state=state)
        last = min(self._loop_end or step, self.job.max_steps or AFTER)
        return GoOn(step=step, index=self._index, left=last - step + 1, own_state=state)

    def _has_come(self, hand: WorkerState | None, kind: type) -> bool:
        request = hand.request if hand else None
        return bool(request and request.step == self._agenda.step and type(request.what) is kind)

    def _end_of_step(self) -> End | None:
        """Rank 0 makes the history. The last step also waits for the monitors."""
        leader, is_last = self._crew.leader, self.step in (self._loop_end, self.job.max_steps)
        if not (leader and leader.request and self._has_come(leader, End)) or self._agenda.work:
            return None
        if self._monitors.pending and (is_last or self._is_last_step):
            return None
        if any(hand.left for hand in self._crew):
            return None
        self._versions.parts.set_settings(leader.request.changed)
        assert isinstance(leader.request.what, End)
        return leader.request.what

    def _finish(self) -> Finish | None:
        """Workers that are in the code below the loop may have something to write."""
        leader = self._crew.leader
        if not (leader and leader.request and isinstance(leader.request.what, Finish)):
            return None
        busy = (hand for hand in self._crew if hand.step == AFTER and not hand.work)
        if not all(self._has_come(hand, Finish) for hand in busy):
            return None
        # Only one may have come to a `return` in the loop.
        said = (hand.request.what for hand in self._crew if hand.request)
        returned = (own.returned for own in said if isinstance(own, Finish) and own.returned)
        return replace(leader.request.what, returned=next(returned, {}))

    def _mind_the_time(self) -> None:
        self.leave_soon |= self._versions.is_asked_to_leave
        now, patience, leader = self._now, self.strategy.hang_timeout or 0, self._crew.leader
        is_done = self._has_come(leader, Finish)
        if not (is_done or any(self._has_come(hand, End) for hand in self._crew)):
            self._waiting_since = None
        elif self._waiting_since is None:
            self._waiting_since = now
        for hand in self._crew:
            if hand.left and hand.left.steps:
                continue  # The code below the loop may take any time.
            is_awaited = self._waiting_since is not None and (is_done or hand is leader)
            since = hand.since if hand.work else max(hand.since, self._waiting_since or 0)
            if hand.request is None and (hand.work or is_awaited) and now > since + patience:
                self._lose(hand, f"taking over {patience:g} s (hang_timeout)", is_hung=True)

    def _lose(self, hand: WorkerState, cause: str, is_hung: bool = False) -> None:
        self._crew.remove(hand)
        self._tell_roster(*[hand.process_number] * is_hung)
        failure = hand.last_word if isinstance(hand.last_word, Failed) else None
        progress = self._dispatch.progress
        cause = failure.reason if failure else cause
        if self._dispatch.lose(hand, cause, failure.details if failure else None):
            return
        self._in_vain = progress, 1 + self._in_vain[1] * (self._in_vain[0] == progress)
        if self._in_vain[1] >= _MOST_IN_VAIN + len(self._crew.hands):
            if failure and failure.starved and not progress and self.launch.own_checkpoint:
                reason = f"its step needs a batch to end ({cause})"
                self.saver.fault = "unusable checkpoint", reason
            else:
                self.saver.fault = "lost", f"one worker after another was lost, by: {cause}"
            raise TrialEnded

    def _tell_roster(self, *hung: int) -> None:
        self._link.send(WorkersChanged(*self.stamp(), self._crew.roster, hung))

    def _on_version(self) -> None:
        every, training = self.strategy.save_every, self._training
        if every and training and self.version % every == 0:
            self._save_midway(training.progress.done, may_defer=True)

    def _midway(self, batch: int) -> MidStepState:
        *finished, entry = self._agenda.entries
        assert isinstance(entry.work, Training)
        calls = [((each.what, each.result), dict[str, Any]()) for each in finished]
        counts = {name: count for name, count in self._dispatch.counts.items() if name != "samples"}
        return MidStepState({}, calls, batch, {}, (entry.what, entry.work.state(), counts))

    def _start_midway(self, midway: MidStepState, restore: Callable[[], object]) -> None:
        self._resumed = midway if self.launch.own_checkpoint else None

    def _notes(self, midway: MidStepState | None) -> dict[str, Any]:
        pending = {_MONITORS: self._monitors.state()} if self._monitors.pending else {}
        return super()._notes(midway) | pending

    def _save(
        self,
        may_defer: bool = False,
        midway: MidStepState | None = None,
        allowance: Allowance | None = None,
    ) -> CheckpointRecord:
        self._versions.gather()
        return super()._save(may_defer, midway, allowance)
