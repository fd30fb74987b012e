"""A virtual process of an elastic group. It speaks the protocol of `budwood.strategies.allreduce`.

Its model is the number of batches that it has applied. Every operation carries that number and the
position, so a batch that is dropped, or applied twice, shows as a difference between ranks.
"""

import itertools
import json
import math
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from random import Random

from budwood.protocol.causes import Cause
from budwood.protocol.events import (
    UNORDERED,
    AttemptEnded,
    CheckpointSaved,
    Heartbeat,
    MembershipRequest,
    StepReported,
)
from budwood.protocol.records import CheckpointRecord, Position, Report
from simulator.trial import HANG


@dataclass
class Work:
    seconds: float


@dataclass
class Exchange:
    """Is answered with every rank's value; or if the mesh is broken, with the seconds waited."""

    value: object


class PeerLost(Exception):
    pass


class Replica:
    def __init__(self, launch, function, plan, disk, rng):
        self.launch, self.function, self.plan, self.disk, self.rng = (
            launch,
            function,
            plan,
            disk,
            rng,
        )
        self.rank, self.size = launch.place.rank, launch.place.size
        self.connected, self.elastic = self.size == 1, launch.place.joining
        self.operations, self.last, self.waited = 0, None, 0
        self.step = self.batch = self.model = self.samples = self.seconds = 0
        self.bars, self.deferred = (launch.save_threshold, launch.offer_from), None
        self._sequence, self._saves = itertools.count(1), itertools.count(1)

    def stamp(self):
        return (
            self.launch.trial,
            self.launch.attempt,
            self.launch.process_number,
            next(self._sequence),
        )

    def end(self, outcome, reason=None, cause=None):
        yield from self.finish_writing()
        yield AttemptEnded(*self.stamp(), outcome, reason, resumable=True, cause=cause)

    def save(self, may_defer=False):
        name = "-".join(map(str, [*self.stamp()[:3], next(self._saves)]))
        position = Position(self.step, int(self.batch > 0), self.batch)
        self.disk[name] = self.launch.trial, self.step
        record = CheckpointRecord(name, position, "host", 0, True)
        if may_defer and self.rng.random() < 0.3:
            self.deferred = record
            return CheckpointRecord(name, position, "host", 0, False)
        return record

    def finish_writing(self):
        record, self.deferred = self.deferred, None
        if record:
            yield CheckpointSaved(*self.stamp()[:3], UNORDERED, record)

    def exchange(self, value):
        values = (yield Exchange(value)) if self.size > 1 else [value]
        if not isinstance(values, list):
            self.connected, self.waited = False, values
            raise PeerLost
        return values

    def regroup(self, operations, at_gap=False):
        group = yield MembershipRequest(
            *self.stamp(), operations, self.elastic, at_gap, self.waited
        )
        if not group.members:
            yield from self.end("obeyed")
        self.rank, self.size = group.members.index(self.launch.process_number), len(group.members)
        self.connected, self.waited = True, 0
        assert operations is None or group.operations - operations in (0, 1)
        own = self.last, (self.step, self.batch, self.model, self.bars)
        last, state = (yield from self.exchange(own))[group.members.index(group.source)]
        if operations is None:
            self.step, self.batch, self.model, self.bars = state
        self.last, self.operations = last, group.operations

    def run(self, operation):
        done = self.operations
        while self.operations == done:
            try:
                if self.connected:
                    self.last = yield from operation()
                    self.operations += 1
                else:
                    yield from self.regroup(self.operations)
            except PeerLost:
                pass
        return self.last

    def gradient(self):
        yield Work(seconds := self.function.batch_seconds(self.size))
        self.seconds += seconds
        if "hangs" in self.function.mishaps and self.size > 1 and self.rng.random() < 0.005:
            yield HANG
        shares = yield from self.exchange((self.step, self.batch, self.model))
        assert len(set(shares)) == 1, f"the replicas differ: {shares}"
        yield from self.exchange(None)
        return self.model + 1

    def gap(self):
        yield from self.finish_writing()
        if self.rank or not self.elastic:
            return
        beat = yield Heartbeat(*self.stamp(), True, self.samples, self.seconds)
        if beat.halt or (self.batch and self.rng.random() < 0.1):
            yield CheckpointSaved(*self.stamp(), self.save())
        if beat.halt:
            yield from self.end("obeyed")
        if beat.regroup:
            with suppress(PeerLost):
                yield from self.regroup(self.operations, at_gap=True)

    def submit(self):
        plan, function = self.plan, self.function
        assert self.model == self.step * function.batches, "a batch was lost, or applied twice"
        noise = Random(self.launch.seed + self.launch.trial + self.step).random()
        metrics = {"loss": json.loads(self.launch.config)["x"] + noise / self.step, "cost": noise}
        needed = self.step >= self.bars[1] or self.step in (function.steps, plan.max_steps)
        wanted = needed or plan.goal.loss(plan.goal.scores(metrics)) < self.bars[0]
        yield from self.finish_writing()
        checkpoint = self.save(may_defer=not needed) if wanted else None
        report = Report(self.step, metrics, 0, 0, 0)
        verdict = yield StepReported(*self.stamp(), report, checkpoint, True, True, function.steps)
        if verdict.save and not checkpoint:
            yield CheckpointSaved(*self.stamp(), self.save())
        if not verdict.go_on:
            yield from self.finish_writing()
        return verdict

    def end_of_step(self, verdicts):
        if self.rank == 0 and not verdicts:
            verdicts.append((yield from self.submit()))
        return (yield from self.exchange(verdicts[0] if verdicts else None))[0]

    def program(self):
        launch, function = self.launch, self.function
        last = min(function.steps, self.plan.max_steps or math.inf)
        if (start := launch.checkpoint) and self.disk[start.id] is None:
            yield from self.end("damaged checkpoint", "damaged")
        if start and not (launch.heritage and launch.heritage.what == "weights"):
            self.step, self.batch = start.step, start.position.batch
            self.model = self.step * function.batches + self.batch
        joined = not launch.place.joining
        while not joined:
            with suppress(PeerLost):
                yield from self.regroup(None)
                joined = True
        while self.step < last:
            while self.batch < function.batches:
                yield from self.gap()
                self.connected, self.elastic = self.connected and self.elastic, True
                self.model = yield from self.run(self.gradient)
                self.batch, self.samples = self.batch + 1, self.samples + 1
            self.step, self.batch = self.step + 1, 0
            verdict = yield from self.run(partial(self.end_of_step, []))
            self.bars = verdict.save_threshold, verdict.offer_from
            if not verdict.go_on:
                yield from self.end("obeyed")
        yield from self.end(
            "returned", cause=Cause.REACHED_MAX_STEPS if last < function.steps else None
        )
