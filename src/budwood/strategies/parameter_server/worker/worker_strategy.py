"""A worker under a parameter server. It runs the function, and the sequencer steers its calls."""

from __future__ import annotations

import os
import pickle
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from budwood.errors import TrialEnded, UnsupportedByParameterServer
from budwood.protocol.events import RankReported
from budwood.protocol.records import Scalar
from budwood.strategies.parameter_server.local_state import LocalState
from budwood.strategies.parameter_server.messages import (
    AFTER,
    BEFORE,
    BatchJob,
    Computed,
    End,
    Failed,
    Finish,
    Goodbye,
    GoOn,
    Hello,
    Left,
    ModelSpec,
    Request,
    SchedulerStep,
    Score,
    ScoreJob,
    Train,
)
from budwood.strategies.parameter_server.network import ProcessSession
from budwood.strategies.parameter_server.partition import ModelPartition, dumps
from budwood.strategies.parameter_server.shard.gradient_checks import Rejected
from budwood.strategies.parameter_server.shard_client import ShardClient
from budwood.strategies.parameter_server.worker.replica import WorkerReplica
from budwood.transport.communicator import Communicator
from budwood.transport.connections import ServerConnection
from budwood.trial.batches import Batch, Batches
from budwood.trial.frames import is_breaking
from budwood.trial.loading import Loader
from budwood.trial.scorer import Scorer
from budwood.trial.state import rng
from budwood.trial.state.objects import Objects

_IN_THE_LOOP = "give the model and the optimizer to bw.steps, and do this in its loop"
_BY_HAND = "the servers save what is given to bw.steps"


@dataclass
class _Out:
    """A batch that the loop's body has, or had when it left the loop."""

    call: Train
    lease: int
    batch: Batch
    is_plain: bool
    was_left: bool = False
    by_break: bool = False


def _score(scorer: Scorer) -> Score:
    return Score(scorer.source.length, scorer.batch_size, str(scorer.source))


class WorkerSession(ProcessSession):
    def _set_up(self) -> None:
        assert self.launch.place is not None
        self.dealer = self
        self._place = self.launch.place.rank, self.launch.place.size
        self._line: ServerConnection | None = None
        self._at, self._call = BEFORE, 0
        self._out: _Out | None = None
        self._has_a_job = self._is_starved = False
        self._warned: set[str] = set()

    @property
    def leads(self) -> bool:
        return False

    @property
    def rank_and_size(self) -> tuple[int, int]:
        return self._place

    def _ask(self, what: Any, outcome: Computed | None = None, scorer: Scorer | None = None) -> Any:
        """Returns a batch to train on, or the word to go on. It does any scoring on the way."""
        assert self._line is not None
        mirror, done = self._mirror, outcome
        if self._at not in (BEFORE, AFTER):
            mirror.require_unchanged()
        request = Request(
            self._at, self._call, what, mirror.changed_settings(), mirror.have[0], done
        )
        while True:
            self._line.send(request)
            if isinstance(reply := self._line.receive(), Rejected):
                raise reply
            self._place, word = reply.place, reply.word
            self._has_a_job = not isinstance(word, GoOn)
            mirror.refresh(reply)
            self._call += isinstance(word, GoOn)
            if not isinstance(word, ScoreJob):
                return word
            request.outcome, request.have = self._do(word, scorer), mirror.have[0]

    def _do(self, job: ScoreJob, scorer: Scorer | None) -> bytes:
        scorer = scorer if job.monitor is None else self.monitors[job.monitor].scorer
        assert scorer is not None
        if job.to_merge is None:
            return dumps(scorer.score([job.batch])[0])
        return dumps(scorer.merge([pickle.loads(part) for part in job.to_merge]))

    def _tell(self, message: Left | Failed | Goodbye) -> None:
        if self._line is not None and os.getpid() == self.pid:
            with suppress(TrialEnded):
                self._line.send(message)

    def leave_loop(self) -> None:
        if self.loop == "inside":
            self._tell(Left(steps=True))
        super().leave_loop()

    def _catch_up(self, call: str) -> None:
        """The function has gone on, so it was a `break` that left a loop, and no error."""
        if (out := self._out) is not None:
            if not out.was_left:
                cure = "use budwood.torch.monitor" if call == "evaluate" else "end that loop first"
                raise UnsupportedByParameterServer(
                    f"{call} cannot come inside a loop over bw.batches", cure
                )
            if not out.is_plain:
                raise UnsupportedByParameterServer(
                    "batches that are taken through enumerate, islice or next must all be taken",
                    "each worker would count only its own. Give bw.batches a count=",
                )
            self._ask(replace(out.call, broke_off=True), self._hand_in())
        if self.loop == "left" and self._at != AFTER:
            self._end_of_step(broke_off=True)

    def steps(self, count: int, objects: Objects) -> tuple[Iterator[int], int]:
        self._enter_loop()
        parts = ModelPartition(objects, self.strategy.servers)
        if self.strategy.evaluators and not self.monitors:
            raise UnsupportedByParameterServer(
                "evaluators= has nothing to do", "call monitor above bw.steps"
            )
        lines = self._connect()
        self._line, self._own = lines[0], LocalState(objects, parts)
        self._line.send(Hello(self.launch.process_number))
        if self._line.receive():
            self._line.send(self._blueprint(count, objects))
            self._line.receive()
        self._mirror = WorkerReplica(parts, ShardClient(lines), self._tick, self._exits)
        word = self._end_of_step()
        return self._iterate_from(word), word.left

    def _blueprint(self, count: int, objects: Objects) -> ModelSpec:
        try:
            built = dumps(objects.given)
        except Exception as error:
            raise UnsupportedByParameterServer(
                "the objects of bw.steps must be picklable", str(error)
            ) from None
        monitors = [(each.cadence, _score(each.scorer)) for each in self.monitors]
        suggested = {name: self.config[name] for name in self.suggested if name in self.config}
        return ModelSpec(built, count, dumps(suggested), rng.capture(), monitors)

    def _iterate_from(self, word: GoOn) -> Iterator[int]:
        while word.step != AFTER:
            try:
                yield word.index
            except GeneratorExit:
                self.leave_loop()
                raise
            with self.lock:
                self._catch_up("the end of a step")
                word = self._end_of_step()

    def _end_of_step(self, broke_off: bool = False) -> GoOn:
        is_joining, metrics, self.metrics = self._at == BEFORE, self.metrics, {}
        if metrics and (rank := self._place[0]):
            self._link.send(RankReported(*self.stamp(), rank, self._make_report(metrics)))
        # Any worker may be rank 0 by the time that the step ends.
        word: GoOn = self._ask(End(metrics, None if is_joining else self._own.capture(), broke_off))
        if word.own_state is not None:
            saved = self._own.restore(word.own_state)
            if is_joining and self._place[0] == 0:
                rng.restore(saved)
            elif is_joining:  # Or all workers would draw the same noise.
                purpose = self.launch.seed, self.launch.attempt, self.launch.process_number
                rng.seed(hash(purpose) % 2**32, gpus=bool(self.launch.gpus))
        self._at, self._call, self._is_starved = word.step, 0, False
        self._step_is_open = word.step != AFTER
        self.loop = "inside" if self._step_is_open else "left"
        self._begin_step(word.step if self._step_is_open else word.index)
        self.course.ledger.next_step()
        return word

    def batches(self, call: Batches, plain: bool) -> Iterator[Batch]:
        if self.loop != "inside":
            raise UnsupportedByParameterServer(
                "bw.batches cannot come outside bw.steps", _IN_THE_LOOP
            )
        if call._prefetch > 1:
            raise UnsupportedByParameterServer(
                "prefetch cannot work", "a worker's next batch is not known ahead"
            )
        self._catch_up("bw.batches")
        source, ledger = call._source, self.course.ledger
        name = ledger.name(source.identity, source.length, source.mark())
        what = Train(
            source.length, call._size, call._count, call._shuffle, source.edges, name, str(source)
        )
        order, loader = (
            ledger.order(source.edges, call._shuffle),
            Loader(source, Communicator(), 0, ledger.seed),
        )
        before, job = self._own.checksums(), self._ask(what)
        self._is_starved |= not isinstance(job, BatchJob)
        what = replace(what, edges=())  # Only the one who opens the call needs to give them.
        while isinstance(job, BatchJob):
            batch = Batch(
                job.index, job.epoch, order.ids(job.epoch, *job.positions), loader, Communicator()
            )
            batch._share = job.share * call._size
            out = self._out = _Out(what, job.lease, batch, plain)
            self._mirror.begin_batch()
            try:
                yield batch
            except GeneratorExit:
                out.was_left, out.by_break = True, is_breaking(sys._getframe())
                if plain:
                    self._tell(Left(steps=False))
                raise
            self.require_running()
            job = self._ask(what, self._hand_in())
        self._warn_of_changes(before)

    def _hand_in(self) -> Computed:
        out, self._out = self._out, None
        assert out is not None
        return self._mirror.end_batch(out.lease, out.batch._weight)

    def _warn_of_changes(self, before: dict[str, int]) -> None:
        changed = {name for name, own in self._own.checksums().items() if before.get(name) != own}
        for name in changed - self._warned:
            self.warn(
                f"the loop over bw.batches changes {name!r}, which the servers do not hold: each "
                "worker has its own, from its own batches, and checkpoints get that of rank 0"
            )
        self._warned |= changed

    def score(self, scorer: Scorer) -> Any:
        if self._line is None:
            return scorer.together(Communicator())
        self._catch_up("evaluate")
        return pickle.loads(self._ask(_score(scorer), None, scorer).result)

    def _tick(self, tick: SchedulerStep) -> None:
        self._catch_up("a scheduler's step")
        self._ask(tick)

    def begin_training(self) -> None:
        if self._out is not None and self._mirror.has_stepped:
            raise UnsupportedByParameterServer(
                "backward cannot come after step() in the same batch",
                "the update is made on the servers, once the batch has ended",
            )

    def report(self, metrics: dict[str, Scalar], step: int | None, offer: Any) -> None:
        if offer is not None:
            raise UnsupportedByParameterServer("bw.report takes no checkpoint=", _BY_HAND)
        if self.loop == "not yet":
            raise UnsupportedByParameterServer("a report cannot come above bw.steps", _IN_THE_LOOP)
        super().report(metrics, step, None)

    def last_checkpoint(self) -> NoReturn:
        raise UnsupportedByParameterServer("bw.last_checkpoint cannot work", _BY_HAND)

    def inherited_weights(self) -> NoReturn:
        raise UnsupportedByParameterServer(
            "bw.inherited_weights cannot work", "bw.steps takes them by itself"
        )

    def finish(self, returned: dict[str, Scalar], step: int | None) -> None:
        if self._line is None:
            raise UnsupportedByParameterServer(
                "the function never called bw.steps", "give it the model and optimizer"
            )
        self.leave_loop()
        self._catch_up("the function's end")
        self._wait_for_the_end(Finish(self.metrics, returned))

    def _wait_for_the_end(self, finish: Finish) -> None:
        with suppress(TrialEnded):
            while self._line is not None:
                self._line.send(Request(self._at, self._call, finish, {}, 0, None))
                self._line.receive()

    def last_report(self, ended_well: bool) -> None:
        return None

    def excuses(self, error: BaseException, reason: str, text: str) -> str | None:
        is_of_the_job = self._has_a_job and not (self._out and self._out.by_break)
        if isinstance(error, UnsupportedByParameterServer) or not (
            is_of_the_job or self._is_starved
        ):
            self._tell(Goodbye())
            return None
        reason = reason if is_of_the_job else f"{reason}, after a loop that had no batch for it"
        self._tell(Failed(reason, text, not is_of_the_job))
        return reason

    def close(self) -> None:
        if self.gave_up is not None:
            self._wait_for_the_end(Finish(self.metrics, {}, self.gave_up))
        elif self.told_to_end:
            self._tell(Goodbye())
        super().close()
