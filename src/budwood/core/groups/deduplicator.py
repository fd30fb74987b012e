"""A group's requests to the core: one at a time, and none twice, whichever process sends them."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from budwood.protocol.commands import StepReply, SuggestReply, ToAttempt
from budwood.protocol.events import CheckpointSaved, StepReported, SuggestRequest
from budwood.protocol.records import CheckpointRecord, TrialRecord

Request = StepReported | CheckpointSaved | SuggestRequest
Reply = StepReply | SuggestReply


class _AnsweredStep(NamedTuple):
    """A step, with the reply that the core gave to it."""

    request: StepReported
    reply: StepReply


class RequestDeduplicator:
    """Queues the requests of a group's processes, and answers a repeated request by itself."""

    def __init__(
        self,
        trial: TrialRecord,
        send: Callable[[ToAttempt], None],
        keep_checkpoint: Callable[[CheckpointRecord], None],
    ) -> None:
        self._trial = trial
        self._send = send
        self._keep_checkpoint = keep_checkpoint
        self._requests: deque[Request] = deque()
        self._awaits_reply = False
        """The core has been given the first of `_requests`, and has not yet replied."""
        self._last_step: _AnsweredStep | None = None

    @property
    def has_open_requests(self) -> bool:
        return bool(self._requests)

    def add(self, request: Request) -> None:
        self._requests.append(request)

    def next_request(self) -> Request | None:
        """Returns the request to give to the core now, after answering any repeated requests."""
        while self._requests and not self._awaits_reply:
            request = self._requests[0]
            reply = self._known_reply(request)
            if reply is None:
                self._awaits_reply = True
                return request
            self._requests.popleft()
            if isinstance(request, StepReported) and request.checkpoint is not None:
                self._keep_checkpoint(request.checkpoint)
            self._send(replace(reply, process_number=request.process_number))
        return None

    def pass_on(self, reply: Reply) -> None:
        """Send the core's reply to the process that asked."""
        request = self._requests.popleft()
        self._awaits_reply = False
        if isinstance(reply, StepReply):
            if isinstance(request, StepReported):
                self._last_step = _AnsweredStep(request, reply)
            elif self._last_step is not None:  # The leader has asked again about its last step.
                self._last_step = self._last_step._replace(reply=reply)
        self._send(replace(reply, process_number=request.process_number))

    def _known_reply(self, request: Request) -> Reply | None:
        if isinstance(request, SuggestRequest):
            for suggested in self._trial.suggested:
                if suggested.name == request.name:
                    return SuggestReply(request.trial, request.attempt, suggested.value)
            return None
        if self._last_step is None or isinstance(request, CheckpointSaved):
            return None
        # If a leader dies before it has passed a reply on, the next leader reports the step again.
        earlier = self._last_step.request
        is_same_step = request.report.step == earlier.report.step
        is_new_leader = request.process_number != earlier.process_number
        return self._last_step.reply if is_same_step and is_new_leader else None
