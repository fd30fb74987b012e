"""The global random number generators (RNGs) of Python, numpy and torch.

A trial may import numpy or torch only halfway through. That library's RNG is then seeded or
restored right after the import, so that a worker's first trial draws the same as its later trials.
"""

from __future__ import annotations

import base64
import random
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

from budwood.system import torch_devices
from budwood.trial.state.import_hooks import cancel_pending_actions, pending_actions, with_module

_NUMPY = "numpy.random"
_TORCH = "torch"
TORCH_STREAMS = ("torch", *torch_devices.RNG_KINDS)
"""The keys in `capture` of the RNGs that `torch.manual_seed` seeds."""
_spare_bit_generators: list[Any] = []
"""Setting the state of one of numpy's bit generators is ten times quicker than making a new one."""


def seed(value: int, *, gpus: bool) -> None:
    """Seed all the RNGs. With `gpus`, this includes CUDA's even if CUDA has not started yet."""

    def seed_torch(torch: Any) -> None:
        # torch.manual_seed records a traceback for each kind of device, which takes a millisecond.
        torch.default_generator.manual_seed(value)
        torch_devices.seed(torch, value, will_start_cuda=gpus)

    random.seed(value)
    with_module(_NUMPY, lambda numpy_random: numpy_random.seed(value))
    with_module(_TORCH, seed_torch)


def capture() -> dict[str, Any]:
    """Returns the state of the RNGs as JSON data. The keys are the format on disk."""
    saved: dict[str, Any] = {"python": random.getstate()}
    if (numpy_random := sys.modules.get(_NUMPY)) is not None:
        state = numpy_random.get_state(legacy=False)
        bit_generator_state = {name: _as_json(item) for name, item in state["state"].items()}
        saved["numpy"] = {**state, "state": bit_generator_state}
    if (torch := sys.modules.get(_TORCH)) is not None:
        saved["torch"] = _tensor_to_text(torch.get_rng_state())
        for kind, generators in torch_devices.generators(torch).items():
            saved[kind] = [_tensor_to_text(generator.get_state()) for generator in generators]
    return saved


def restore(saved: dict[str, Any]) -> None:
    """Set the RNGs to a state that `capture` returned."""

    def restore_torch(torch: Any) -> None:
        torch.set_rng_state(_text_to_tensor(torch, saved["torch"]))
        for kind in saved.keys() & torch_devices.RNG_KINDS:
            states = [_text_to_tensor(torch, text) for text in saved[kind]]
            torch_devices.set_rng_states(torch, kind, states)

    version, words, next_gaussian = saved["python"]
    random.setstate((version, tuple(words), next_gaussian))
    if "numpy" in saved:
        with_module(_NUMPY, lambda numpy_random: numpy_random.set_state(saved["numpy"]))
    if "torch" in saved:
        with_module(_TORCH, restore_torch)


def seed_apart(names: Collection[str], *numbers: int, gpus: bool = False) -> int:
    """Seed the RNGs that have these keys in `capture` from the numbers. The others go on.

    Returns the seed. With `gpus`, "cuda" is seeded even if CUDA has not started yet.
    """
    value = hash(numbers) % 2**32
    before = capture()
    seed(value, gpus=gpus and "cuda" in names)
    seeded = capture()
    restore(before | {name: seeded[name] for name in names if name in seeded})
    return value


def _as_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _tensor_to_text(tensor: Any) -> str:
    return base64.b64encode(tensor.numpy().tobytes()).decode()


def _text_to_tensor(torch: Any, text: str) -> Any:
    return torch.frombuffer(bytearray(base64.b64decode(text)), dtype=torch.uint8)


@contextmanager
def preserved() -> Iterator[None]:
    """Put the RNGs back after the block, and drop whatever still waits for an import."""
    saved = capture()
    try:
        yield
    finally:
        cancel_pending_actions()
        restore(saved)


@contextmanager
def temporarily_seeded(value: int) -> Iterator[None]:
    """Draw from freshly seeded RNGs inside the block, and go on as before after the block."""
    actions = pending_actions()
    try:
        with preserved():
            seed(value, gpus=False)
            yield
    finally:
        for module_name, action in actions.items():
            with_module(module_name, action)


def own_seed() -> int:
    """Returns the seed of torch's RNG: the trial's seed, or in plain Python the user's seed."""
    torch = sys.modules.get(_TORCH)
    if torch is None:
        return 0
    return int(torch.default_generator.initial_seed())


@contextmanager
def apart(base_seed: int) -> Iterator[Callable[..., None]]:
    """Keep the draws of the block, which differ between ranks, out of the RNGs that ranks share.

    The block gets a function that seeds the RNGs from `base_seed` and any integers that it is
    given. This runs for every batch, so it takes the state of each RNG in its cheapest form.
    """
    python_state = random.getstate()
    torch_generators = _torch_generators()
    torch_states = [generator.get_state() for generator in torch_generators]
    # Swapping numpy's bit generator for another is cheaper than copying its state.
    numpy_random = sys.modules.get(_NUMPY)
    if numpy_random is not None:
        shared_bit_generator = numpy_random.get_bit_generator()
        bit_generator = _spare_bit_generator(numpy_random)

    def reseed(*numbers: int) -> None:
        value = hash((base_seed, *numbers)) % 2**32
        random.seed(value)
        if numpy_random is not None:
            bit_generator.state = _draw_pcg64_state()
            numpy_random.set_bit_generator(bit_generator)
        for generator in torch_generators:
            generator.manual_seed(value)

    try:
        yield reseed
    finally:
        random.setstate(python_state)
        if numpy_random is not None:
            numpy_random.set_bit_generator(shared_bit_generator)
            _spare_bit_generators.append(bit_generator)
        for generator, state in zip(torch_generators, torch_states, strict=True):
            generator.set_state(state)


def _torch_generators() -> list[Any]:
    torch = sys.modules.get(_TORCH)
    if torch is None:
        return []
    generators = [torch.default_generator]
    for of_one_kind in torch_devices.generators(torch).values():
        generators += of_one_kind
    return generators


def _spare_bit_generator(numpy_random: Any) -> Any:
    if _spare_bit_generators:
        return _spare_bit_generators.pop()
    return numpy_random.PCG64(0)


def _draw_pcg64_state() -> dict[str, Any]:
    """Draw a state for numpy's PCG64 from Python's RNG. The increment must be odd."""
    return {
        "bit_generator": "PCG64",
        "state": {"state": random.getrandbits(128), "inc": random.getrandbits(128) | 1},
        "has_uint32": 0,
        "uinteger": 0,
    }
