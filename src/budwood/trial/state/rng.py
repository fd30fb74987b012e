"""The global random streams of Python, numpy and torch: seeding, saving and restoring them.

A trial may import numpy or torch only halfway through. What should happen to its stream is then
done right after that import, so that a worker's first trial draws the same as its later ones.
"""

from __future__ import annotations

import base64
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from budwood.trial.state.import_hooks import stop_waiting, waiting, with_module

_NUMPY, _TORCH = "numpy.random", "torch"
_NOTHING_BUFFERED = {"has_uint32": 0, "uinteger": 0}
_spare_bits: list[Any] = []
"""Bit generators of numpy. Setting the state of one is ten times quicker than making one."""


def seed(value: int, *, gpus: bool) -> None:
    def seed_torch(torch: Any) -> None:
        # torch.manual_seed records a traceback for each kind of device, which takes a millisecond.
        torch.default_generator.manual_seed(value)
        if gpus or torch.cuda.is_initialized():
            torch.cuda.manual_seed_all(value)

    random.seed(value)
    with_module(_NUMPY, lambda module: module.seed(value))
    with_module(_TORCH, seed_torch)


def _text(tensor: Any) -> str:
    return base64.b64encode(tensor.numpy().tobytes()).decode()


def _tensor(torch: Any, text: str) -> Any:
    return torch.frombuffer(bytearray(base64.b64decode(text)), dtype=torch.uint8)


def capture() -> dict[str, Any]:
    """As JSON data."""
    saved: dict[str, Any] = {"python": random.getstate()}
    if numpy_random := sys.modules.get(_NUMPY):
        state = numpy_random.get_state(legacy=False)
        inner = {k: v.tolist() if hasattr(v, "tolist") else v for k, v in state["state"].items()}
        saved["numpy"] = {**state, "state": inner}
    if torch := sys.modules.get(_TORCH):
        saved["torch"] = _text(torch.get_rng_state())
        if torch.cuda.is_initialized():
            saved["cuda"] = [_text(state) for state in torch.cuda.get_rng_state_all()]
    return saved


def restore(saved: dict[str, Any]) -> None:
    def restore_torch(torch: Any) -> None:
        torch.set_rng_state(_tensor(torch, saved["torch"]))
        for device, text in enumerate(saved.get("cuda", ())):
            if device < torch.cuda.device_count():
                torch.cuda.set_rng_state(_tensor(torch, text), device)

    version, words, gauss = saved["python"]
    random.setstate((version, tuple(words), gauss))
    if "numpy" in saved:
        with_module(_NUMPY, lambda module: module.set_state(saved["numpy"]))
    if "torch" in saved:
        with_module(_TORCH, restore_torch)


@contextmanager
def preserved() -> Iterator[None]:
    """Leave the streams, and the import system, as they were found."""
    saved = capture()
    try:
        yield
    finally:
        stop_waiting()
        restore(saved)


@contextmanager
def as_from(value: int) -> Iterator[None]:
    """Draw from freshly seeded streams, and then go on with the old ones."""
    due = waiting()
    try:
        with preserved():
            seed(value, gpus=False)
            yield
    finally:
        for name, action in due.items():
            with_module(name, action)


def own_seed() -> int:
    """The seed that torch's stream began with. It is the trial's, or in plain Python the user's."""
    torch = sys.modules.get(_TORCH)
    return int(torch.default_generator.initial_seed()) if torch else 0


@contextmanager
def apart(base: int) -> Iterator[Callable[..., None]]:
    """Keep draws that differ from rank to rank out of the streams that all ranks share.

    It gives a function that seeds the streams for a purpose. This runs for every batch, so it takes
    each stream's state in its cheapest form.
    """
    numpy, torch = sys.modules.get(_NUMPY), sys.modules.get(_TORCH)
    generators = [torch.default_generator] if torch else []
    if torch and torch.cuda.is_initialized():
        generators += torch.cuda.default_generators
    states = [generator.get_state() for generator in generators]
    python, bits = random.getstate(), numpy and numpy.get_bit_generator()
    own_bits = numpy and (_spare_bits.pop() if _spare_bits else numpy.PCG64(0))

    def seed_for(*purpose: int) -> None:
        value = hash((base, *purpose)) % 2**32
        random.seed(value)
        if numpy and own_bits:
            inner = {"state": random.getrandbits(128), "inc": random.getrandbits(128) | 1}
            own_bits.state = {"bit_generator": "PCG64", "state": inner, **_NOTHING_BUFFERED}
            numpy.set_bit_generator(own_bits)
        for generator in generators:
            generator.manual_seed(value)

    try:
        yield seed_for
    finally:
        random.setstate(python)
        if numpy:
            numpy.set_bit_generator(bits)
            _spare_bits.append(own_bits)
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
