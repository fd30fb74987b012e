"""The calls that a training function makes. Outside a run, they act as plain Python would."""

from __future__ import annotations

import os
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import count, takewhile
from pathlib import Path
from typing import Any, NoReturn

from budwood.errors import TrialEnded
from budwood.protocol.records import Suggested
from budwood.space.distributions import Choice, Distribution
from budwood.space.suggested import describe, position_of, rebuild
from budwood.space.values import ConfigCodec
from budwood.transport.communicator import Communicator
from budwood.trial import program_client
from budwood.trial.checkpointing.storage import Offer
from budwood.trial.metrics import clean, to_metrics
from budwood.trial.session import Session
from budwood.trial.state.objects import Objects, Private
from budwood.trial.step_replay import StepReplay
from budwood.validate import require_int

_own: ContextVar[Session | None] = ContextVar("budwood_session", default=None)
_open: list[Session] = []
"""For threads that a trial starts, which inherit no context."""
_plain_step = 0
_plain_course = StepReplay(0)


@contextmanager
def entered(session: Session) -> Iterator[None]:
    token = _own.set(session)
    _open.append(session)
    try:
        yield
    finally:
        _open.remove(session)
        _own.reset(token)


def current() -> Session | None:
    return _own.get() or (_open[-1] if _open else None)


def _session(call: str) -> Session | None:
    session = current()
    if session is not None and session.pid != os.getpid():
        raise RuntimeError(f"{call} was called in a child process; call it in the trial's own")
    return session


def stage(call: str) -> tuple[Session | None, StepReplay, Communicator]:
    """What the calls for data and groups work with, in a run or outside one."""
    if (session := _session(call)) is None:
        return None, _plain_course, Communicator()
    session.require_running()
    return session, session.course, session.team


def report(
    metrics: Mapping[str, Any] | None = None,
    /,
    *,
    step: int | None = None,
    checkpoint: Offer | None = None,
    **more: Any,
) -> None:
    """Record metrics.

    Inside `bw.steps` they belong to the current step. Otherwise each report is one step, unless
    `step` says which it is, and the trial may be ended here. `checkpoint` is a dict to store with
    the report, or a function that returns one and is called only when a checkpoint is wanted.

    >>> report(loss=0.25, accuracy=0.9)
    """
    if metrics is not None:
        if not isinstance(metrics, Mapping):
            raise TypeError(
                f"bw.report takes a dict or keywords, not {type(metrics).__name__}; "
                "for example bw.report(loss=0.1)"
            )
        more = {**metrics, **more}
        if (inner := more.pop("step", None)) is not None and step is None:
            step = inner
    if step is not None:
        step = require_int("step", step, least=0)
    session = _session("bw.report")
    scalars = to_metrics(more, session.job.goal if session else None)
    if session is not None:
        with session.lock:
            session.report(scalars, step, checkpoint)
    elif program_client.is_open():
        program_client.ask("report", scalars, step, checkpoint is not None)


class Steps(Iterator[int]):
    """A loop with a length, for progress bars."""

    def __init__(self, loop: Iterator[int], length: int) -> None:
        self._loop, self._length = loop, length

    def __iter__(self) -> Iterator[int]:
        return self._loop

    def __next__(self) -> int:
        return next(self._loop)

    def __len__(self) -> int:
        return self._length


def steps(n: int, /, **objects: Any) -> Steps:
    """Like `range(n)`, but it first restores `objects` in place and starts where they left off.

    They may be anything with `state_dict` and `load_state_dict`, dicts, lists, arrays, random
    generators, picklable estimators, and the `Path` of a file or folder. Change them in place:
    after `model = ...` it is still the old object that is saved.

    >>> state = {"total": 0}
    >>> for step in steps(3, state=state):
    ...     state["total"] += step
    >>> state
    {'total': 3}
    """
    n, tracked = require_int("bw.steps: n", n, least=0), Objects(objects)
    if (session := _session("bw.steps")) is None:
        return Steps(_plain_steps(n, bool(objects)), n)
    with session.lock:
        return Steps(*session.steps(n, tracked))


def _plain_steps(n: int, has_state: bool) -> Iterator[int]:
    global _plain_step, _plain_course
    _plain_course = StepReplay(0)
    turns: Iterable[int] = range(n)
    if program_client.is_open():
        program_client.ask("steps", n, has_state)
        turns = takewhile(lambda _: program_client.ask("next_step"), count())
    try:
        for step in turns:
            _plain_course.begin_step(has_state=False)
            _plain_step = step
            yield step
    finally:
        _plain_step = 0


def last_checkpoint() -> dict[str, Any] | None:
    """The trial's newest checkpoint, or None. Calling this promises that the trial can continue.

    The first call also restores the global random streams, so make it just above the loop.

    >>> saved = last_checkpoint() or {"epoch": 0}
    """
    if (session := _session("bw.last_checkpoint")) is None:
        return None
    with session.lock:
        return session.last_checkpoint()


def private(value: Any) -> Any:
    """Mark state as the trial's own: it is saved and restored, but no other trial gets a copy.

    >>> buffer = []
    >>> for step in steps(2, buffer=private(buffer)):
    ...     buffer.append(step)
    """
    return Private(value)


def inherited_weights() -> dict[str, Any] | None:
    """After a warm start, the donor's checkpoint. None in a cold or a continued trial.

    It is for functions that keep their state by hand: `bw.steps` takes the weights by itself.

    >>> if (donor := inherited_weights()) is not None:
    ...     weights = donor["weights"]
    """
    if (session := _session("bw.inherited_weights")) is None:
        return None
    with session.lock:
        return session.inherited_weights()


def suggest(name: str, distribution: Distribution) -> Any:
    """A value chosen now, which joins the trial's configuration under `name`.

    If the configuration has that name already, its value is returned. Outside a run it is random.

    >>> from budwood import integer
    >>> 1 <= suggest("layers", integer(1, 4)) <= 4
    True
    """
    if not isinstance(name, str) or name == "$":
        raise TypeError(f"bw.suggest needs a name first, not {name!r}")
    if not isinstance(distribution, Distribution):
        raise TypeError(
            f"bw.suggest({name!r}, ...) needs a distribution such as bw.uniform(0, 1), "
            f"not {distribution!r}"
        )
    description = describe(distribution)
    rebuilt = rebuild(description)
    if (session := _session("bw.suggest")) is None:
        if program_client.is_open():
            raise RuntimeError(f"budwood run has no bw.suggest: put {name!r} in the space")
        position = rebuilt.sample(random.Random(random.getrandbits(64)))
        return distribution.options[position] if isinstance(distribution, Choice) else position
    with session.lock:
        if name not in session.suggested:
            if name in session.config:
                return _given(session.config[name], distribution)
            value = session.ask_value(name, description)
            session.suggested[name] = Suggested(name, description, value)
        position = position_of(rebuilt, session.suggested[name].value)
        if position is None:
            raise ValueError(
                f"bw.suggest already gave this trial {name}={session.suggested[name].value}, which "
                f"is not in {distribution!r}; use another name for another distribution"
            )
        chosen = distribution.options[position] if isinstance(distribution, Choice) else position
        session.config[name] = chosen
        return chosen


def _given(value: Any, distribution: Distribution) -> Any:
    """A value that the configuration fixes. One that came from `bw.load` may be only a name."""
    if isinstance(distribution, Choice) and isinstance(value, str):
        names = ConfigCodec()
        names.encode(distribution.options, learn=True)
        return names.objects.get(value, value)
    return value


def stop(reason: str) -> NoReturn:
    """End a hopeless or infeasible trial. It is `stopped`, not `failed`.

    Outside a run, this ends the program with the reason.

    >>> def train(config):
    ...     if config["heads"] > config["width"]:
    ...         stop("more heads than channels")
    """
    if (session := _session("bw.stop")) is None:
        if program_client.is_open():
            program_client.ask("stop", str(reason))
        raise SystemExit(f"stopped: {reason}")
    session.gave_up = clean(str(reason))
    raise TrialEnded


@dataclass(frozen=True)
class Context:
    """Facts about the running trial."""

    trial_id: int = 0
    name: str = "trial-0"
    step: int = 0
    """The steps done so far."""
    seed: int = 0
    resources: dict[str, float] = field(default_factory=lambda: {"cpus": 1, "gpus": 0})
    inherited: bool = False
    """Whether it started from another trial's checkpoint."""
    _place: Callable[[], tuple[int, int, int]] = field(default=lambda: (0, 1, 0), repr=False)
    _dir: Path = field(default_factory=Path.cwd, repr=False)

    @property
    def world_rank(self) -> int:
        """As it is now: in an elastic group, it changes when others leave."""
        return self._place()[0]

    @property
    def local_rank(self) -> int:
        """Among the workers of its group that are on this host."""
        return self._place()[2]

    @property
    def world_size(self) -> int:
        return self._place()[1]

    @property
    def dir(self) -> Path:
        """A folder for this trial's own output. Outside a run it is the working directory."""
        self._dir.mkdir(parents=True, exist_ok=True)
        return self._dir


def context() -> Context:
    """Facts about the running trial.

    >>> context().world_size
    1
    """
    if (session := current()) is None:
        return Context(step=_plain_step, **program_client.facts())
    launch = session.launch
    return Context(
        trial_id=launch.trial,
        name=f"trial-{launch.trial}",
        step=session.steps_done,
        seed=launch.seed,
        resources={"cpus": launch.resources.cpus, "gpus": launch.resources.gpus},
        inherited=launch.inherited,
        _place=lambda: (*session.rank_and_size, session.local_rank),
        _dir=session.job.layout.attempt_dir(launch.trial, launch.is_retraining),
    )
