"""Starting the search for state only in those calls of a function that need it."""

from __future__ import annotations

import types
from typing import TYPE_CHECKING, ClassVar

from budwood.trial.job import Job
from budwood.trial.state import functions

if TYPE_CHECKING:
    from budwood.trial.found.graph import Graph

_MOST_CALLS_WITHOUT_STATE = 8
_HARMLESS = (int, float, str, bytes, types.NoneType, types.BuiltinFunctionType)


class SharedObjects:
    """Notes what is there before a call of the function, as that is not the trial's own state.

    Looking takes time, which a function with no state should not pay. If such a function turns
    out to have state after all, then whatever its globals lead to by then counts as shared.
    """

    _calls_without_state: ClassVar[int] = 0
    """The calls in this process since the last one that named its state."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._graph: Graph | None = None

    def look_before_the_call(self) -> None:
        SharedObjects._calls_without_state += 1
        is_worthwhile = SharedObjects._calls_without_state <= _MOST_CALLS_WITHOUT_STATE
        if self._job.finds_state and is_worthwhile and _may_call_steps(self._job):
            self._graph = self._look()

    def take_graph(self) -> Graph:
        SharedObjects._calls_without_state = 0
        graph = self._graph or self._look()
        self._graph = None
        return graph

    def _look(self) -> Graph:
        from budwood.trial.found.shared import graph_before_the_call

        return graph_before_the_call(self._job)


def _may_call_steps(job: Job) -> bool:
    function = job.fn
    if job.args or not isinstance(function, types.FunctionType):
        return True
    if "steps" in functions.names_in(function.__code__):
        return True
    used = functions.global_variables(function) + functions.closure_variables(function)
    return not all(isinstance(value, _HARMLESS) or _is_budwood(value) for _, value in used)


def _is_budwood(value: object) -> bool:
    return isinstance(value, types.ModuleType) and value.__name__ == "budwood"
