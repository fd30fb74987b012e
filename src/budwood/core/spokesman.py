"""A group's questions to the core: one at a time, and none twice, whichever process asks."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

from msgspec.structs import replace

from budwood.core.commands import Answer, ToAttempt, Verdict
from budwood.core.events import Asked, Stepped
from budwood.core.model import CheckpointRecord, TrialRecord
from budwood.core.state import RunState


class Spokesman:
    def __init__(
        self, state: RunState, trial: TrialRecord, keep: Callable[[CheckpointRecord], None]
    ) -> None:
        self._state, self._trial, self._keep = state, trial, keep
        self._questions: deque[Stepped | Asked] = deque()
        self._is_out = False
        self._last: tuple[Stepped, Verdict] | None = None

    @property
    def is_busy(self) -> bool:
        return bool(self._questions)

    def hear(self, question: Stepped | Asked) -> None:
        self._questions.append(question)

    def next_question(self) -> Stepped | Asked | None:
        """The one to put to the core now. Those whose answers are known are answered here."""
        while self._questions and not self._is_out:
            question = self._questions[0]
            if (answer := self._known(question)) is None:
                self._is_out = True
                return question
            self._questions.popleft()
            self._state.emit(replace(answer, member=question.member))
        return None

    def _known(self, question: Stepped | Asked) -> ToAttempt | None:
        if isinstance(question, Asked):
            values = [s.value for s in self._trial.suggested if s.name == question.name]
            return Answer(question.trial, question.attempt, values[0]) if values else None
        if self._last is None:
            return None
        asked, verdict = self._last
        # A rank 0 that dies before it has passed a verdict on leaves its heir to ask again.
        if asked.member == question.member or asked.report.step != question.report.step:
            return None
        if question.checkpoint:
            self._keep(question.checkpoint)
        return verdict

    def answered(self, answer: Verdict | Answer) -> ToAttempt:
        """The core's answer, addressed to whoever asked."""
        question, self._is_out = self._questions.popleft(), False
        if isinstance(question, Stepped) and isinstance(answer, Verdict):
            answer.holds_until = 0
            self._last = question, answer
        return replace(answer, member=question.member)
