"""A worker's conversation with the coordinator."""

from __future__ import annotations

import pickle
from contextlib import suppress

from budwood.errors import TrialEnded
from budwood.strategies.parameter_server.cpu_pickling import dumps
from budwood.strategies.parameter_server.messages import (
    AFTER_LOOP,
    BEFORE_LOOP,
    BatchJob,
    BatchResult,
    FunctionEnd,
    LoopLeft,
    Proceed,
    Reply,
    Request,
    ScoreJob,
    SharedCall,
    StepEnd,
    WorkerFailed,
    WorkerLeaving,
)
from budwood.strategies.parameter_server.shard.gradient_checks import Rejected
from budwood.strategies.parameter_server.worker.replica import WorkerReplica
from budwood.transport.connections import ServerConnection
from budwood.trial.parts import AttemptParts
from budwood.trial.scorer import Scorer


class CoordinatorClient:
    """Tells the coordinator which call the worker is at, and keeps the replica up to date."""

    def __init__(
        self, parts: AttemptParts, connection: ServerConnection, replica: WorkerReplica
    ) -> None:
        place = parts.launch.place
        assert place is not None
        self._parts = parts
        self._connection = connection
        self.replica = replica
        self.rank = place.rank
        self.world_size = place.size
        self.step = BEFORE_LOOP
        self.has_job = False
        """The last reply was a job, so an error of the function may be that job's fault."""
        self._call_number = 0

    def move_to_step(self, step: int) -> None:
        self.step = step
        self._call_number = 0

    def ask(
        self,
        call: SharedCall | StepEnd,
        *,
        result: BatchResult | None = None,
        scorer: Scorer | None = None,
    ) -> BatchJob | Proceed:
        """Wait for a batch to train on, or for the end of the call. Scoring is done on the way."""
        replica = self.replica
        if self.step not in (BEFORE_LOOP, AFTER_LOOP):
            replica.require_unchanged()
        request = Request(
            step=self.step,
            call_number=self._call_number,
            call=call,
            changed_settings=replica.take_changed_settings(),
            known_version=replica.known_versions[0],
            job_result=result,
        )
        while True:
            instruction = self._exchange(request).instruction
            if not isinstance(instruction, ScoreJob):
                return instruction
            request.job_result = self._do_score_job(instruction, scorer)
            request.known_version = replica.known_versions[0]

    def wait_for(self, call: SharedCall | StepEnd, scorer: Scorer | None = None) -> Proceed:
        """Make a call that has no batches to train on."""
        instruction = self.ask(call, scorer=scorer)
        assert isinstance(instruction, Proceed)
        return instruction

    def tell(self, message: LoopLeft | WorkerFailed | WorkerLeaving) -> None:
        """Send a message that has no reply. A finaliser may call this, so it never raises."""
        if not self._parts.is_in_forked_child:
            with suppress(TrialEnded):
                self._connection.send(message)

    def wait_for_end_of_attempt(self, end: FunctionEnd) -> None:
        """The coordinator closes the connection once it has ended the attempt."""
        with suppress(TrialEnded):
            while True:
                self._connection.send(Request(self.step, self._call_number, end, {}, 0, None))
                self._connection.receive()

    def _exchange(self, request: Request) -> Reply:
        self._connection.send(request)
        reply: Reply | Rejected = self._connection.receive()
        if isinstance(reply, Rejected):
            raise reply
        self.rank = reply.rank
        self.world_size = reply.world_size
        self.has_job = not isinstance(reply.instruction, Proceed)
        self.replica.refresh(reply)
        if not self.has_job:
            self._call_number += 1
        return reply

    def _do_score_job(self, job: ScoreJob, own_scorer: Scorer | None) -> bytes:
        scorer = own_scorer
        if job.monitor is not None:
            scorer = self._parts.monitors.monitors[job.monitor].scorer
        assert scorer is not None
        if job.to_merge is None:
            (score,) = scorer.score([job.batch])
            return dumps(score)
        return dumps(scorer.merge([pickle.loads(score) for score in job.to_merge]))
