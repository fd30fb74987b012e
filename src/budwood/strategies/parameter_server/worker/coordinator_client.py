"""A worker's conversation with the coordinator."""

from __future__ import annotations

import pickle
from contextlib import suppress

from budwood.errors import TrialEnded
from budwood.strategies.parameter_server.cpu_pickling import dumps
from budwood.strategies.parameter_server.messages import (
    AFTER_LOOP,
    BEFORE_LOOP,
    BatchesCall,
    BatchJob,
    BatchResult,
    FunctionEnd,
    Instruction,
    LoopLeft,
    NoJobAhead,
    Proceed,
    Reply,
    Request,
    ScoreJob,
    SharedCall,
    StepEnd,
    WorkerFailed,
    WorkerLeaving,
)
from budwood.strategies.parameter_server.pipeline import Answer, Pipeline
from budwood.strategies.parameter_server.shard.gradient_checks import Rejected
from budwood.strategies.parameter_server.worker.replica import WorkerReplica
from budwood.trial.parts import AttemptParts
from budwood.trial.scorer import Scorer


class CoordinatorClient:
    """Tells the coordinator which call the worker is at, and keeps the replica up to date."""

    def __init__(self, parts: AttemptParts, pipeline: Pipeline, replica: WorkerReplica) -> None:
        place = parts.launch.place
        assert place is not None
        self._parts = parts
        self._pipeline = pipeline
        self.replica = replica
        self.rank = place.rank
        self.world_size = place.size
        self.step = BEFORE_LOOP
        self.has_job = False
        """The last reply was a job, so an error of the function may be that job's fault."""
        self._call_number = 0
        self._reply_ahead: Answer | None = None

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
        if self.step not in (BEFORE_LOOP, AFTER_LOOP):
            self.replica.require_unchanged()
        request = self._request(call, result)
        while True:
            instruction = self._take_reply(self._pipeline.ask(request))
            if isinstance(instruction, BatchJob | Proceed):
                return instruction
            assert isinstance(instruction, ScoreJob)
            request.job_result = self._do_score_job(instruction, scorer)
            request.known_version = self.replica.known_versions[0]

    def ask_ahead(self, call: BatchesCall, result: BatchResult | None) -> None:
        """Hand in the last batch's result, if any, and ask for a batch without waiting for it."""
        request = self._request(call, result)
        request.is_ahead = True
        self._reply_ahead = self._pipeline.ask(request)

    def take_job_ahead(self) -> BatchJob | None:
        """Returns the batch that `ask_ahead` has got, if any. Call this after each batch."""
        answer = self._reply_ahead
        if answer is None:
            return None
        self._reply_ahead = None
        self.replica.require_unchanged()
        instruction = self._take_reply(answer)
        assert isinstance(instruction, BatchJob | NoJobAhead)
        return instruction if isinstance(instruction, BatchJob) else None

    def wait_for(self, call: SharedCall | StepEnd, scorer: Scorer | None = None) -> Proceed:
        """Make a call that has no batches to train on."""
        instruction = self.ask(call, scorer=scorer)
        assert isinstance(instruction, Proceed)
        return instruction

    def tell(self, message: LoopLeft | WorkerFailed | WorkerLeaving) -> None:
        """Send a message that has no reply. A finaliser may call this, so it never raises."""
        if not self._parts.is_in_forked_child:
            with suppress(TrialEnded):
                self._pipeline.tell(message)

    def wait_for_end_of_attempt(self, end: FunctionEnd) -> None:
        """The coordinator closes the connection once it has ended the attempt."""
        with suppress(TrialEnded):
            while True:
                self._pipeline.ask(Request(self.step, self._call_number, end, {}, 0, None)).wait()

    def _request(self, call: SharedCall | StepEnd, result: BatchResult | None) -> Request:
        return Request(
            step=self.step,
            call_number=self._call_number,
            call=call,
            changed_settings=self.replica.take_changed_settings(),
            known_version=self.replica.known_versions[0],
            job_result=result,
        )

    def _take_reply(self, answer: Answer) -> Instruction:
        reply: Reply | Rejected = answer.wait()
        if isinstance(reply, Rejected):
            raise reply
        self.rank = reply.rank
        self.world_size = reply.world_size
        self.has_job = not isinstance(reply.instruction, Proceed)
        self.replica.refresh(reply)
        if not self.has_job:
            self._call_number += 1
        return reply.instruction

    def _do_score_job(self, job: ScoreJob, own_scorer: Scorer | None) -> bytes:
        scorer = own_scorer
        if job.monitor is not None:
            scorer = self._parts.monitors.monitors[job.monitor].scorer
        assert scorer is not None
        if job.to_merge is None:
            (score,) = scorer.score([job.batch])
            return dumps(score)
        return dumps(scorer.merge([pickle.loads(score) for score in job.to_merge]))
