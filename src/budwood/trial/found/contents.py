"""The state that an object holds in itself, rather than in other objects: its *content*.

The elements of an array are content, and so is the state of a random number generator.
"""

from __future__ import annotations

import inspect
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from budwood.system.objects import reduced
from budwood.trial.found import memory, obstacles
from budwood.trial.found.obstacles import Obstacle, Unsaveable
from budwood.trial.state import kinds

Digest = Callable[[Any], Any]


@dataclass(frozen=True, eq=False)
class Content:
    """How one kind of content is compared, saved and restored in place."""

    name: str
    """Checkpoints store this name."""
    digest: Digest | None
    """Returns a value that changes whenever the content does. None means the hash of a pickle."""
    get: Callable[[Any], Any]
    """Returns what to save, or `REPLACE`. It may raise `Unsaveable`."""
    set: Callable[[Any, Any], object]


REPLACE = object()
"""The object cannot be restored in place, so a copy takes its place wherever it is held."""


def _from_kind(name: str, kind: kinds.Kind) -> Content:
    def digest(value: Any) -> bytes:
        state = kind.get_state(value)
        return pickle.dumps(memory.digest(state) if memory.is_dense(state) else state)

    return Content(name, digest, kind.get_state, kind.set_state)


def _refused(name: str, digest: Digest | None, obstacle: Obstacle) -> Content:
    def refuse(*_: Any) -> None:
        raise Unsaveable(obstacle)

    return Content(name, digest, refuse, refuse)


def _native_state(value: Any) -> Any:
    """An object can be restored in place if its pickle consists of an empty object and a state."""
    recipe = reduced(value, 5)
    if len(recipe) < 3 or recipe[2] is None or not hasattr(value, "__setstate__"):
        return REPLACE
    _, arguments, state, *items = recipe
    is_empty_at_first = all(isinstance(each, type | int | None) for each in arguments)
    return state if is_empty_at_first and not any(items) else REPLACE


def _generator_digest(generator: Any) -> Any:
    """Nothing shows how far a generator has run, so a suspended one always counts as changed."""
    state = inspect.getgeneratorstate(generator)
    return object() if state == inspect.GEN_SUSPENDED else state


def _generator_state(generator: Any, *_: Any) -> Any:
    if generator.gi_frame is not None:
        raise Unsaveable(obstacles.RUNNING_GENERATOR)
    return REPLACE


def _position_in(file: Any) -> int | None:
    try:
        return None if file.closed else int(file.tell())
    except OSError:
        raise Unsaveable(obstacles.FILE_BEING_READ) from None


def _seek(file: Any, position: int | None) -> None:
    if position is None:
        file.close()
    else:
        file.seek(position)


def _set_bit_generator(bit_generator: Any, state: Any) -> None:
    bit_generator.state = state


def _set_data(tensor: Any, data: Any) -> None:
    tensor.data = data


def _digest_of_shard(tensor: Any) -> int:
    return memory.digest(tensor.detach().to_local())


def _fill_shard(tensor: Any, saved: Any) -> None:
    if tensor.shape != saved.shape:
        raise ValueError(f"its shape is {tuple(tensor.shape)}, but was {tuple(saved.shape)}")
    tensor.detach().copy_(saved.detach())


ELEMENTS = Content("elements", memory.digest, lambda array: array, kinds.ARRAY.set_state)
DATA = Content("data", None, lambda tensor: tensor.detach(), _set_data)
"""The tensor has been given other memory, as by `tensor.data = ...` or a lazy module."""
SPECIAL_TENSOR = Content("special tensor", None, DATA.get, kinds.ARRAY.set_state)
SHARDED = Content("sharded", _digest_of_shard, DATA.get, _fill_shard)
"""A `DTensor` is saved whether or not it has changed, since every rank must save the same ones."""
MEMORY_MAP = Content(
    "memory map", memory.digest, lambda array: array.__array__().copy(), kinds.ARRAY.set_state
)
PYTHON_RNG = _from_kind("python rng", kinds.PYTHON_RNG)
RNG_WITH_GET_STATE = _from_kind("rng", kinds.RNG_WITH_GET_STATE)
BIT_GENERATOR = _from_kind("bit generator", kinds.Kind(lambda each: each.state, _set_bit_generator))
RNGS = (PYTHON_RNG, RNG_WITH_GET_STATE, BIT_GENERATOR)
NATIVE = Content("native", None, _native_state, lambda value, state: value.__setstate__(state))
"""Any object whose state is outside Python's sight, so that only its own pickle can tell."""
FILE_POSITION = Content("file position", _position_in, _position_in, _seek)
GENERATOR = Content("generator", _generator_digest, _generator_state, _generator_state)
PROCESS = _refused("process", lambda process: object(), obstacles.ANOTHER_PROCESS)
LOSSY = _refused("lossy", None, obstacles.LOSSY_PICKLE)
MUST_BE_NAMED = _refused("must be named", lambda value: object(), obstacles.NOT_NAMED)

ROW_GRADIENTS = _refused(
    "row gradients",
    lambda embedding: 0 if embedding._gradient is None else object(),
    obstacles.UNUSED_ROW_GRADIENTS,
)
"""All else of a named `Embedding` is in its state dict."""

BY_NAME = {each.name: each for each in list(globals().values()) if isinstance(each, Content)}
