"""A group's questions to the core: one at a time, and none twice, whichever process asks."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

from msgspec.structs import replace

from budwood.core.state import RunState
from budwood.protocol.commands import StepReply, SuggestReply, ToAttempt
from budwood.protocol.events import StepReported, SuggestRequest
from budwood.protocol.records import CheckpointRecord, TrialRecord


class RequestDeduplicator:
    def __init__(
        self, state: RunState, trial: TrialRecord, keep: Callable[[CheckpointRecord], None]
    ) -> None:
        self._state, self._trial, self._keep = state, trial, keep
        self._questions: deque[StepReported | SuggestRequest] = deque()
        self._is_out = False
        self._last: tuple[StepReported, StepReply] | None = None

    @property
    def is_busy(self) -> bool:
        return bool(self._questions)

    def hear(self, question: StepReported | SuggestRequest) -> None:
        self._questions.append(question)

    def next_question(self) -> StepReported | SuggestRequest | None:
        """The one to put to the core now. Those whose answers are known are answered here."""
        while self._questions and not self._is_out:
            question = self._questions[0]
            if (answer := self._known(question)) is None:
                self._is_out = True
                return question
            self._questions.popleft()
            self._state.emit(replace(answer, process_number=question.process_number))
        return None

    def _known(self, question: StepReported | SuggestRequest) -> ToAttempt | None:
        if isinstance(question, SuggestRequest):
            values = [s.value for s in self._trial.suggested if s.name == question.name]
            return SuggestReply(question.trial, question.attempt, values[0]) if values else None
        if self._last is None:
            return None
        asked, verdict = self._last
        # A rank 0 that dies before it has passed a verdict on leaves its heir to ask again.
        if (
            asked.process_number == question.process_number
            or asked.report.step != question.report.step
        ):
            return None
        if question.checkpoint:
            self._keep(question.checkpoint)
        return verdict

    def answered(self, answer: StepReply | SuggestReply) -> ToAttempt:
        """The core's answer, addressed to whoever asked."""
        question, self._is_out = self._questions.popleft(), False
        if isinstance(question, StepReported) and isinstance(answer, StepReply):
            answer.holds_until = 0
            self._last = question, answer
        return replace(answer, process_number=question.process_number)
