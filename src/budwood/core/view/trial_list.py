"""Lists of views that are kept from one question to the next, such as that of `run.running`."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Container

from budwood.core.state import RunState
from budwood.core.view.trial import TrialView


class TrialList:
    """Views of the trials whose ids are in any of some collections, by id."""

    def __init__(self, state: RunState, *collections: Container[int]) -> None:
        self._state = state
        self._collections = collections
        self._feed = state.new_feed()
        self._ids: list[int] = []
        self._views: list[TrialView] = []

    def read(self) -> list[TrialView]:
        """Returns a list that the caller may change."""
        for trial in self._feed.take():
            index = bisect_left(self._ids, trial.id)
            is_listed = self._ids[index : index + 1] == [trial.id]
            if self._belongs(trial.id):
                if not is_listed:
                    self._ids.insert(index, trial.id)
                    self._views.insert(index, TrialView(self._state, trial))
            elif is_listed:
                del self._ids[index]
                del self._views[index]
        return self._views.copy()

    def _belongs(self, trial_id: int) -> bool:
        for collection in self._collections:  # noqa: SIM110  # `any` takes thrice as long here.
            if trial_id in collection:
                return True
        return False
