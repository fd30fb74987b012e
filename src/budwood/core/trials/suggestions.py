"""Asking the searcher for configurations, which it may work out away from the driver's loop."""

from __future__ import annotations

from collections.abc import Sequence

from budwood.core.algorithms import DeferredSuggestions, Suggestion
from budwood.core.outbox import Outbox
from budwood.core.plan import Plan
from budwood.core.view import RunView
from budwood.protocol.commands import Compute
from budwood.protocol.events import Computed


class SuggestionSource:
    """Puts questions to the searcher. At most one deferred answer is under way at a time."""

    def __init__(self, plan: Plan, outbox: Outbox) -> None:
        self._searcher = plan.searcher
        self._outbox = outbox
        # An ordered run could decide nothing else meanwhile, so it gains nothing by deferring. A
        # population's scheduler may fit models too, and two threads cannot share the limit on BLAS.
        self._may_defer = plan.computes_in_background and not (plan.ordered or plan.population)
        self._deferred: DeferredSuggestions | None = None
        self._computed: Computed | None = None
        self._is_asked_ahead = False
        """The deferred answer is for a slot that has yet to come free."""
        self.can_ask_ahead = False
        """The last answer was deferred and has been used, so the next one is probably slow too."""

    @property
    def is_waiting(self) -> bool:
        """True from the command `Compute` until the event `Computed`."""
        return self._deferred is not None and self._computed is None

    def ask(self, run: RunView, count: int) -> Sequence[Suggestion]:
        """Returns the searcher's suggestions. There are none for as long as `is_waiting`."""
        if self._deferred is not None:
            return self._take_deferred(self._deferred, run)
        self.can_ask_ahead = False
        answer = self._searcher.suggest(run, count)
        if not isinstance(answer, DeferredSuggestions):
            return self._checked(answer)
        if not self._may_defer:
            return answer.finish(run, answer.compute())
        self._compute(answer, is_asked_ahead=False)
        return []

    def ask_ahead(self, run: RunView) -> None:
        """Have an answer ready for the next `ask`. Call this only while `can_ask_ahead` holds."""
        self.can_ask_ahead = False
        answer = self._searcher.suggest(run, 1)
        # A searcher that defers keeps no state, so a quick answer can be dropped and asked again.
        if isinstance(answer, DeferredSuggestions):
            self._compute(answer, is_asked_ahead=True)

    def _compute(self, answer: DeferredSuggestions, *, is_asked_ahead: bool) -> None:
        self._deferred = answer
        self._is_asked_ahead = is_asked_ahead
        self._outbox.emit(Compute(answer.compute))

    def receive(self, event: Computed) -> None:
        self._computed = event

    def drop_unused_answer(self) -> None:
        """Forget an answer whose slot has gone to other work, as the answer would grow stale."""
        if self._computed is not None and not self._is_asked_ahead:
            self._deferred = None
            self._computed = None

    def _take_deferred(self, deferred: DeferredSuggestions, run: RunView) -> Sequence[Suggestion]:
        computed = self._computed
        if computed is None:
            return []
        self._deferred = None
        self._computed = None
        self.can_ask_ahead = True
        return deferred.finish(run, computed.result())

    def _checked(self, answer: object) -> Sequence[Suggestion]:
        if not isinstance(answer, list | tuple) or not all(map(_is_suggestion, answer)):
            raise TypeError(
                f"{type(self._searcher).__name__}.suggest must return a list of "
                f"bw.Suggestion(config, reason), not {answer!r}"
            )
        return answer


def _is_suggestion(value: object) -> bool:
    return isinstance(value, Suggestion) and isinstance(value.config, dict)
