"""`prepare`, and the loader that it returns."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

from budwood.torch.model_parts import parts_of
from budwood.torch.prepared.fetching import Share
from budwood.torch.prepared.loop import LoopForm, PreparedLoop, ProcessState
from budwood.torch.prepared.passes import require_supported
from budwood.trial import calls
from budwood.trial.frames import is_a_plain_loop, is_an_enumerated_loop
from budwood.trial.later_pythons import can_read_bytecode
from budwood.trial.session import Session
from budwood.trial.step_loop import Phase

_process_states: WeakKeyDictionary[Session, ProcessState] = WeakKeyDictionary()


def prepare(model: Any, loader: Any) -> PreparedLoader:
    """Return a loader that makes an ordinary training loop data-parallel, elastic and resumable.

    Use the result in place of the given loader. The given loader's batch is the global batch, and
    each worker gets a slice of that batch. After `loss.backward()`, `.grad` holds the gradient of
    the whole batch. The loss must be a mean over the samples.

    Args:
        model: A module, or a list of all the modules or parameters that the loop trains.
        loader: A `DataLoader` over a map-style or an iterable data set.

    >>> import torch
    >>> loader = torch.utils.data.DataLoader(range(4), batch_size=2)
    >>> [batch.tolist() for batch in prepare(torch.nn.Linear(1, 1), loader)]
    [[0, 1], [2, 3]]
    """
    if isinstance(loader, PreparedLoader):
        raise TypeError("this loader is prepared already: give all the models at once, in a list")
    if isinstance(model, Iterator | tuple):
        model = list(model)
    parts_of(model)  # This refuses what is no model.
    require_supported(loader)
    session = calls.running_session("prepare")
    if session is not None and session.parts.loop.phase is Phase.BEFORE_LOOP:
        session.prepared_models.append(model)
        # The variable may soon hold only the prepared loader, which found state leaves alone.
        session.parts.finder.own_state["loaders"].append(loader)
    return PreparedLoader(model, loader)


class PreparedLoader:
    """What `prepare` returns. Any other attribute, such as `dataset`, is the given loader's."""

    def __init__(self, model: Any, loader: Any) -> None:
        self._model = model
        self._loader = loader
        self._loops: list[PreparedLoop] = []
        self._plain_number = 0

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __iter__(self) -> Iterator[Any]:
        session = calls.running_session("prepare")
        if session is None:
            self._loops = []
            return self._iterate_alone()
        form = _form_of_the_loop(sys._getframe(1))
        process = _process_state(session)
        loop = PreparedLoop(session, process, self._model, self._loader, form)
        self._loops = [*(each for each in self._loops if each.is_running), loop]
        return loop.run()

    @property
    def _loop(self) -> PreparedLoop | None:
        """A loop's body may take a look at a batch of another pass, and then go on."""
        running = [each for each in self._loops if each.is_running]
        loops = running or self._loops
        return loops[-1] if loops else None

    def _iterate_alone(self) -> Iterator[Any]:
        for self._plain_number, batch in enumerate(self._loader):  # noqa: B020
            yield batch

    @property
    def batch_index(self) -> int:
        """The count that `enumerate` would give, for a loop of a form that has no exact count."""
        return self._plain_number if self._loop is None else self._loop.number

    def weigh(self, weight: Any) -> None:
        """Call this before `backward()` if the loss is a mean over tokens, with their number."""
        if self._loop is not None:
            self._loop.weigh(weight)

    def mean(self, value: Any) -> float:
        """Returns the whole batch's value of a mean over this worker's slice, such as the loss.

        Every worker must make the call. Make it after `backward()`.
        """
        if getattr(value, "ndim", 0) > 0 and math.prod(value.shape) != 1:
            raise ValueError(
                f"loader.mean() takes one number, and not an array of the shape "
                f"{tuple(value.shape)}: give it the mean over this worker's samples"
            )
        number = float(value.item() if hasattr(value, "item") else value)
        return number if self._loop is None else self._loop.mean(number)


def _process_state(session: Session) -> ProcessState:
    if session not in _process_states:
        place = session.launch.place
        is_new_worker = place is not None and place.joining
        share = Share(place.rank, place.size) if place else Share(0, 1)
        _process_states[session] = ProcessState(None if is_new_worker else share)
    return _process_states[session]


def _form_of_the_loop(caller: FrameType) -> LoopForm:
    if not can_read_bytecode():
        return LoopForm.OTHER
    if is_a_plain_loop(caller):
        return LoopForm.PLAIN
    return LoopForm.ENUMERATED if is_an_enumerated_loop(caller) else LoopForm.OTHER
