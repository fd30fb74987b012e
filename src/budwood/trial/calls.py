"""The calls that a training function makes. Outside a run, they act as plain Python would."""

from __future__ import annotations

import random
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from budwood.space.distributions import Choice, Distribution
from budwood.space.suggested import describe, position_of, rebuild, require_distribution
from budwood.space.values import ConfigCodec
from budwood.trial import program_client, standalone
from budwood.trial.metrics import clean, to_metrics
from budwood.trial.notes import to_notes
from budwood.trial.session import Session
from budwood.trial.state.objects import Objects, Private
from budwood.trial.steps import Steps
from budwood.trial.strategy import GivenState
from budwood.validate import checked_by, require_int

_current_session: ContextVar[Session | None] = ContextVar("budwood_session", default=None)
_open_sessions: list[Session] = []
"""A thread that a trial starts inherits no context variables, so it uses the newest session."""
TakeNotes = Callable[[dict[str, str]], None]
_callback_notes: ContextVar[TakeNotes | None] = ContextVar("budwood_callback", default=None)
"""Where `bw.note` goes while one of the user's callbacks runs."""


@contextmanager
def entered(session: Session) -> Iterator[None]:
    """Inside this block, the function's calls go to the session."""
    token = _current_session.set(session)
    callback_token = _callback_notes.set(None)  # A callback may have started this very run.
    _open_sessions.append(session)
    try:
        yield
    finally:
        session.close()
        _open_sessions.remove(session)
        _callback_notes.reset(callback_token)
        _current_session.reset(token)


@contextmanager
def in_callback(take_notes: TakeNotes = lambda notes: None) -> Iterator[None]:
    """Inside this block, notes go to `take_notes`, and not to an inline trial that is running."""
    token = _callback_notes.set(take_notes)
    try:
        yield
    finally:
        _callback_notes.reset(token)


def current() -> Session | None:
    session = _current_session.get()
    if session is None and _open_sessions:
        return _open_sessions[-1]
    return session


def _session_for(call: str) -> Session | None:
    session = current()
    if session is not None and session.parts.is_in_forked_child:
        raise RuntimeError(
            f"{call} was called in a child process; call it in the trial's own process"
        )
    return session


def running_session(call: str) -> Session | None:
    """Returns the session, or None outside a run. Raises if the session cannot take this call."""
    session = _session_for(call)
    if session is not None:
        session.require_call(call)
    return session


def report(
    metrics: Mapping[str, Any] | None = None,
    /,
    *,
    step: int | None = None,
    checkpoint: GivenState | None = None,
    **more: Any,
) -> None:
    """Record the trial's metrics.

    Inside a loop over `bw.steps`, the metrics belong to the current step. Anywhere else, each
    report is one step, and Budwood may end the trial during this call.

    Args:
        metrics, more: The metrics, as a dict or as keywords. A value is a number, text, None, or a
            tensor or array with one element. Nested dicts give names such as `valid/loss`.
        step: The number of the step, if you count the steps yourself. Reports of the same step are
            merged.
        checkpoint: A dict of state to store with the report. It may also be a function that returns
            the dict, which is called only when a checkpoint is wanted.

    >>> import budwood as bw
    >>> bw.report(loss=0.25, accuracy=0.9)
    """
    if metrics is not None:
        if not isinstance(metrics, Mapping):
            raise TypeError(
                f"bw.report takes a dict or keywords, not {type(metrics).__name__}; "
                "for example bw.report(loss=0.1)"
            )
        more = {**metrics, **more}
        step_in_dict = more.pop("step", None)
        if step is None:
            step = step_in_dict
    if step is not None:
        step = require_int("step", step, least=0)
    session = _session_for("bw.report")
    scalars = to_metrics(more, session.job.goal if session else None)
    if session is not None:
        session.report(scalars, step, checkpoint)
        # If the call gives `step` or no metrics, the next call may add to the same step.
        if session.is_plain_loop_at_max_steps and step is None and scalars:
            session.spare_step_after_max_steps(caller=sys._getframe(1))
    elif program_client.is_open():
        program_client.ask("report", scalars, step, checkpoint is not None)


def note(values: Mapping[str, Any] | None = None, /, **more: Any) -> None:
    """Keep facts about the trial, which `trial.notes` and the table of trials then show.

    A note is not a step, and has no effect on the search. A later note replaces an earlier note of
    the same name.

    Args:
        values, more: The notes, as a dict or as keywords. A note may hold numbers, text, None,
            paths, lists, dicts and small arrays.

    >>> import budwood as bw
    >>> bw.note(data_version="v7", features=["age", "city"])
    """
    if values is not None:
        if not isinstance(values, Mapping):
            raise TypeError(
                f"bw.note takes a dict or keywords, not {type(values).__name__}; "
                'for example bw.note(data_version="v7")'
            )
        more = {**values, **more}
    notes = to_notes(more)
    if (take_notes := _callback_notes.get()) is not None:
        take_notes(notes)
    elif (session := _session_for("bw.note")) is not None:
        session.note(notes)
    elif program_client.is_open():
        program_client.ask("note", notes)


def _require_named_objects(_: object, positional: tuple[Any, ...], __: object) -> None:
    if len(positional) <= 1:
        return
    if isinstance(positional[1], int):
        raise TypeError("bw.steps takes one number or a range, as in bw.steps(range(1, 11))")
    raise TypeError(
        "bw.steps needs a name for each object: write model=model, as in bw.steps(10, model=model)"
    )


@checked_by(_require_named_objects)
def steps(n: int | range, /, **objects: Any) -> Steps:
    """Loop like `range(n)`, in a way that lets the trial be saved and resumed.

    Each pass of the loop is one step. When a trial resumes, the function runs again from its top,
    and this call restores the saved state in place and skips the steps that are done. Name at least
    the model. Budwood then finds whatever else the loop changes.

    Args:
        n: The number of steps, or a `range`.
        objects: The state to save, by name. An object may be anything with `state_dict` and
            `load_state_dict`, a dict, a list, an array, a random number generator, an estimator
            that can be pickled, or the `Path` of a file or folder.

    >>> import budwood as bw
    >>> state = {"total": 0}
    >>> for step in bw.steps(3, state=state):
    ...     state["total"] += step
    >>> state
    {'total': 3}
    >>> list(bw.steps(range(1, 4)))
    [1, 2, 3]
    """
    values, count = _values_of_loop(n)
    session = _session_for("bw.steps")
    if session is not None and session.prepared_models and not objects:
        objects = {"model": session.prepared_models[0]}
    tracked = Objects(objects)
    if session is None:
        return Steps(standalone.steps(count, has_state=bool(objects)), values, count)
    indexes, steps_left = session.steps(count, tracked)
    return Steps(indexes, values, steps_left, session.break_watch)


def _values_of_loop(n: Any) -> tuple[range, int]:
    """Returns the values that the loop's variable takes, and their number."""
    if isinstance(n, range):
        return n, len(n)
    if isinstance(n, Iterable) and not isinstance(n, str) and getattr(n, "ndim", 1) > 0:
        raise TypeError(
            f"bw.steps takes a whole number or a range, not a {type(n).__name__}. To go through "
            "items, write: for i in bw.steps(len(items)), and take items[i]. A progress bar goes "
            "outside, as in tqdm(bw.steps(10))"
        )
    count = require_int("bw.steps: n", n, least=0)
    return range(count), count


def last_checkpoint() -> dict[str, Any] | None:
    """Return the trial's newest checkpoint as a dict, or None if the trial has none yet.

    This is for a function that saves its state by hand, with `bw.report(checkpoint=...)`. By
    calling this, the function promises that it can resume. The first call also restores the random
    number generators, so make that call just above the loop.

    >>> import budwood as bw
    >>> saved = bw.last_checkpoint() or {"epoch": 0}
    """
    session = _session_for("bw.last_checkpoint")
    if session is None:
        return None
    return session.last_checkpoint()


def private(value: Any) -> Any:
    """Mark `value` as private state, when you pass it to `bw.steps` or put it in a checkpoint.

    Private state is saved and restored for the trial itself, but a trial that copies this trial
    does not get that state. A typical use is the replay buffer of a population member.

    >>> import budwood as bw
    >>> buffer = []
    >>> for step in bw.steps(2, buffer=bw.private(buffer)):
    ...     buffer.append(step)
    """
    return Private(value)


def inherited_weights() -> dict[str, Any] | None:
    """After a warm start, return the checkpoint that the trial starts from, as a dict.

    The result is None if the trial had no warm start, or has resumed from a checkpoint of its own.
    This is for a function that keeps its state by hand, because `bw.steps` loads the inherited
    weights by itself.

    >>> import budwood as bw
    >>> if (donor := bw.inherited_weights()) is not None:
    ...     weights = donor["weights"]
    """
    session = _session_for("bw.inherited_weights")
    if session is None:
        return None
    return session.inherited_weights()


def suggest(name: str, distribution: Any) -> Any:
    """Choose a value from `distribution` now, and add it to the configuration under `name`.

    This lets a function define its search space in code. If the configuration already has that
    name, its value is returned. Outside a run, the value is drawn at random.

    >>> import budwood as bw
    >>> 1 <= bw.suggest("layers", bw.integer(1, 4)) <= 4
    True
    """
    if not isinstance(name, str) or name == "$":
        raise TypeError(f"bw.suggest needs a name first, not {name!r}")
    distribution = require_distribution(name, distribution)
    description = describe(distribution, _codec_for(distribution))
    rebuilt = rebuild(description)
    session = _session_for("bw.suggest")
    if session is None:
        if program_client.is_open():
            raise RuntimeError(
                f"bw.suggest does not work under budwood run: put {name!r} in the space"
            )
        position = rebuilt.sample(random.Random(random.getrandbits(64)))
        return _value_at(distribution, position)
    config = session.parts.config
    with session.lock:
        if name in config and name not in session.parts.suggested:
            session.asked_names.add(name)
            return _fixed_value(config[name], distribution)
        value_text = session.suggested_value(name, description)
        position = position_of(rebuilt, value_text)
        if position is None:
            position = _position_by_place(session, name, distribution, value_text)
        if position is None:
            raise ValueError(
                f"bw.suggest already gave this trial {name}={value_text}, which "
                f"is not in {distribution!r}; use another name for another distribution"
            )
        config[name] = _value_at(distribution, position)
        return config[name]


def _codec_for(distribution: Distribution) -> ConfigCodec:
    """Returns a codec that knows the objects among a choice's options by their contents."""
    codec = ConfigCodec()
    if isinstance(distribution, Choice):
        for option in distribution.options:
            codec.encode(option, learn=True)
    if not codec.objects:
        return codec
    from budwood.identity.suggested import name_options  # Most trials never need this.

    return codec.renamed(name_options(codec.objects))


def _position_by_place(session: Session, name: str, distribution: Distribution, text: str) -> Any:
    """Look up a chosen option by its index, which is all that earlier releases recorded."""
    description = describe(distribution)
    if description != session.parts.suggested[name].distribution:
        return None
    session.warn(
        f"the options of bw.suggest({name!r}, ...) are taken to be in the same order as when an "
        "earlier version of Budwood began the trial"
    )
    return position_of(rebuild(description), text)


def _value_at(distribution: Distribution, position: Any) -> Any:
    """The position of a choice is the index of an option. Any other position is the value."""
    if isinstance(distribution, Choice):
        return distribution.options[position]
    return position


def _fixed_value(value: Any, distribution: Distribution) -> Any:
    """Returns the value that the configuration already holds for a suggested parameter.

    A configuration from `bw.load` holds only the name of an object, so the name is looked up.
    """
    if isinstance(distribution, Choice) and isinstance(value, str):
        by_place = ConfigCodec()
        by_place.encode(distribution.options, learn=True)
        return (by_place.objects | _codec_for(distribution).objects).get(value, value)
    return value


def stop(reason: str) -> NoReturn:
    """End a hopeless or infeasible trial, and record `reason`.

    The trial's status becomes "stopped", and not "failed". Outside a run, this ends the program
    with the reason.

    >>> import budwood as bw
    >>> def train(config):
    ...     if config["heads"] > config["width"]:
    ...         bw.stop("more heads than channels")
    """
    session = _session_for("bw.stop")
    if session is None:
        if program_client.is_open():
            program_client.ask("stop", str(reason))
        raise SystemExit(f"stopped: {reason}")
    session.parts.exit_state.give_up(clean(str(reason)))


class _Ranks(NamedTuple):
    """A worker's place in its group."""

    world_rank: int = 0
    world_size: int = 1
    local_rank: int = 0


@dataclass(frozen=True)
class Context:
    """Facts about the running trial, as `bw.context()` returns them."""

    trial_id: int = 0
    """The trial's number, counted from 0."""
    name: str = "trial-0"
    """The trial's name, such as "trial-3"."""
    step: int = 0
    """The number of steps that are done so far."""
    seed: int = 0
    """The trial's seed."""
    resources: dict[str, float] = field(default_factory=lambda: {"cpus": 1, "gpus": 0})
    """The cores and GPUs of this process, such as `{"cpus": 1, "gpus": 0}`."""
    inherited: bool = False
    """True if the trial started from another trial's checkpoint."""
    _ranks: Callable[[], _Ranks] = field(default=_Ranks, repr=False)
    _dir: Path = field(default_factory=Path.cwd, repr=False)

    @property
    def world_rank(self) -> int:
        """This worker's number in its group. In an elastic group, it may change as others leave."""
        return self._ranks().world_rank

    @property
    def local_rank(self) -> int:
        """This worker's number among the workers of its group that are on the same host."""
        return self._ranks().local_rank

    @property
    def world_size(self) -> int:
        """The number of workers that the group has now."""
        return self._ranks().world_size

    @property
    def dir(self) -> Path:
        """A folder for this trial's own output. Outside a run, it is the working directory."""
        self._dir.mkdir(parents=True, exist_ok=True)
        return self._dir


def context() -> Context:
    """Return a `Context` with facts about the running trial, such as its id and its folder.

    >>> import budwood as bw
    >>> bw.context().world_size
    1
    """
    session = current()
    if session is None:
        return Context(step=standalone.current_step(), **program_client.context_fields())
    launch = session.launch
    strategy = session.strategy
    return Context(
        trial_id=launch.trial,
        name=f"trial-{launch.trial}",
        step=session.parts.loop.steps_done,
        seed=launch.seed,
        resources={"cpus": launch.resources.cpus, "gpus": launch.resources.gpus},
        inherited=launch.inherited,
        _ranks=lambda: _Ranks(strategy.rank, strategy.world_size, strategy.local_rank),
        _dir=session.job.layout.attempt_dir(launch.trial, launch.is_retraining),
    )
