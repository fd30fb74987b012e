"""The search for an attempt's found state: when it begins, and what happens if it fails."""

from __future__ import annotations

import types
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from importlib import import_module
from typing import TYPE_CHECKING, Any, ClassVar
from weakref import WeakKeyDictionary

from budwood.identity.places import is_users_file, is_users_module
from budwood.protocol.commands import Launch
from budwood.trial.driver_client import DriverClient
from budwood.trial.found import lasting
from budwood.trial.found.ignored import IgnoredNames
from budwood.trial.job import Job
from budwood.trial.state import functions
from budwood.trial.state.objects import Objects

if TYPE_CHECKING:
    from budwood.trial.found.graph import Graph
    from budwood.trial.found.named_shared import NamedSharedObjects
    from budwood.trial.found.notices import Notices
    from budwood.trial.found.state import FoundState
    from budwood.trial.frames import Frame

_MOST_CALLS_WITHOUT_STATE = 3
_CACHED_FUNCTION: Any = type(lru_cache(print))
_HARMLESS = (int, float, str, bytes, types.NoneType, types.BuiltinFunctionType)
_FAILED = (
    "Budwood could not look through the loop's variables ({error!r}), so only the objects of "
    "bw.steps are saved, and trials are not paused. If those are all that the loop changes, "
    "give find_state=False"
)


class StateFinder:
    """Starts the search in those calls of a function that need it.

    Attributes:
        found: The found state, once a loop has named some objects.
        own_state: What `prepare` keeps, which is saved like a variable of the function.
        ignored: The names that were given to `bw.ignore`.
        unsaved: The variables that every checkpoint lacks, beside those that `found` names.
    """

    _calls_without_state: ClassVar[WeakKeyDictionary[Job, int]] = WeakKeyDictionary()
    """For each run, the calls in this process since the last one that named its state."""

    def __init__(self, job: Job, launch: Launch, driver: DriverClient) -> None:
        self._job = job
        self._launch = launch
        self._driver = driver
        self._graph: Graph | None = None
        self._objects: Objects | None = None
        self._named_shared: NamedSharedObjects | None = None
        self.found: FoundState | None = None
        self.own_state: dict[str, Any] = {"loaders": [], "passes": {}}
        self.ignored = IgnoredNames()
        self.unsaved: tuple[str, ...] = ()

    def look_before_the_call(self) -> None:
        """Note what is there already, as that is not the trial's own state.

        Looking takes time, which a function with no state should not pay. If such a function turns
        out to have state after all, then whatever its globals lead to by then counts as shared.
        """
        calls = self._calls_without_state.get(self._job, 0) + 1
        self._calls_without_state[self._job] = calls
        is_worthwhile = calls <= _MOST_CALLS_WITHOUT_STATE
        if self._job.finds_state and is_worthwhile and _may_call_steps(self._job):
            with suppress(Exception):  # If the function has state, `begin` meets the error again.
                self._graph = self._shared_graph()

    def begin(self, objects: Objects) -> None:
        """The function has called `bw.steps`."""
        if not objects:
            return
        self._objects = objects
        # There are no callers if the loop is one of Budwood's own, as for a `bw.Model`.
        callers = _frames_of_the_trial() if self._job.finds_state else []
        if callers:
            self._begin_the_search(objects, callers)
        elif lasting.lasting_ids(objects):
            from budwood.trial.found.shared import graph_of_the_process

            with suppress(Exception):  # A failed check must not fail the trial.
                self._watch_named_shared(graph_of_the_process(), objects)

    def _begin_the_search(self, objects: Objects, callers: list[Frame]) -> None:
        from budwood.trial.found.state import FoundState

        self._calls_without_state[self._job] = 0
        with self.giving_up_on_error():
            graph = self._graph or self._shared_graph()
            self._watch_named_shared(graph, objects)
            self.found = FoundState(graph, objects, self.ignored, self._notices())
            self.found.baseline.own_state = self.own_state
            if callers[-1].bytecode.is_loop_head(callers[-1].first_position):
                self.found.add_frames(callers)

    def _watch_named_shared(self, graph: Graph, objects: Objects) -> None:
        from budwood.trial.found.named_shared import NamedSharedObjects

        lasting_ids = lasting.lasting_ids(objects)
        self._named_shared = NamedSharedObjects(graph, objects, lasting_ids, self._notices())

    def add_late_frames(self) -> bool:
        """At each step: returns True if the loop has begun only now, some time after `bw.steps`."""
        if self.found is None or self.found.has_frames:
            return False
        with self.giving_up_on_error():
            self.found.add_frames(_frames_of_the_trial())
        return True

    def look_after_the_call(self) -> None:
        """Warn of the shared objects that the function has named and changed."""
        if self._objects is not None:
            lasting.remember(self._objects)
        if self._named_shared is not None:
            with suppress(Exception):
                self._named_shared.warn_of_changes()

    @contextmanager
    def giving_up_on_error(self) -> Iterator[None]:
        """An object that defeats the search must not fail a trial which would train well."""
        try:
            yield
        except Exception as error:
            self.close()
            self.unsaved = ("its variables",)
            self._driver.warn(_FAILED.format(error=error))

    def close(self) -> None:
        """Let go of the frames, which would keep all the function's variables alive."""
        self.found = None
        self._graph = None
        self._objects = None
        self._named_shared = None

    def _notices(self) -> Notices:
        from budwood.trial.found.notices import Notices

        return Notices(self._driver, self._log)

    def _shared_graph(self) -> Graph:
        from budwood.trial.found.shared import graph_before_the_call

        return graph_before_the_call(self._job)

    def _log(self, line: str) -> None:
        path = self._job.layout.log(self._launch.trial, self._launch.process_number)
        with suppress(OSError), open(path, "a", encoding="utf-8") as log:
            print(line, file=log)


def _frames_of_the_trial() -> list[Frame]:
    from budwood.trial.frames import frames_of_the_trial  # Most runs never need this module.

    return frames_of_the_trial()


def import_if_needed(job: Job) -> None:
    """The fork server calls this, so that no worker spends its own time on these imports."""
    if job.finds_state and _may_call_steps(job):
        import_module("budwood.trial.found.named_shared")
        import_module("budwood.trial.found.state")


def _may_call_steps(job: Job) -> bool:
    return bool(job.args) or not isinstance(job.fn, types.FunctionType) or _leads_to_steps(job.fn)


@lru_cache(maxsize=1)
def _leads_to_steps(first: types.FunctionType) -> bool:
    """Follows the user's functions and modules. Any other object of the user's might call it."""
    functions_seen = [first]
    for function in functions_seen:
        names = functions.names_in(function.__code__)
        if "steps" in names:
            return True
        variables = functions.global_variables(function) + functions.closure_variables(function)
        for value in _with_attributes_of_modules([value for _, value in variables], names):
            if not isinstance(value, types.FunctionType):
                return True
            if value not in functions_seen and is_users_file(value.__code__.co_filename):
                functions_seen.append(value)
    return False


def _with_attributes_of_modules(values: list[Any], names: list[str]) -> Iterator[Any]:
    """Yield the values that may hold code. A module stands for those of its names that are used."""
    for value in values:
        if not isinstance(value, (*_HARMLESS, types.ModuleType)):
            yield value.__wrapped__ if isinstance(value, _CACHED_FUNCTION) else value
        elif isinstance(value, types.ModuleType) and is_users_module(value):
            used = [vars(value)[name] for name in names if name in vars(value)]
            others = [each for each in used if not isinstance(each, types.ModuleType)]
            yield from _with_attributes_of_modules(others, names)
