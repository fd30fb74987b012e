"""What differs between torch's devices: CUDA, under whose name AMD's GPUs go too, and Apple's MPS.

Each function is given the module `torch`, so that this module need not import it.
"""

from __future__ import annotations

from typing import Any

RNG_KINDS = ("cuda", "mps")
"""The kinds of device that have random number generators of their own."""

_own_gpus = range(0)
"""The indexes of this process's own GPUs, if it also sees those of other ranks."""


def take_own_gpus(cuda: Any, indexes: range) -> None:
    """Make the first of these GPUs the current device, as soon as the process starts CUDA."""
    global _own_gpus
    _own_gpus = indexes
    cuda._lazy_call(lambda: cuda.set_device(indexes[0]))


def chosen_gpu(torch: Any) -> int:
    """Returns the index that the user's code has made the current device, which by default is 0."""
    if _own_gpus or not torch.cuda.is_initialized():
        return 0
    return int(torch.cuda.current_device())


def device_for(torch: Any, saved_on: str) -> str:
    """Returns where a tensor belongs in this process, given the device that it was saved on.

    That is the CPU if there is no such kind of device here, and never another rank's GPU.
    """
    kind, _, index = saved_on.partition(":")
    if kind == "mps":
        return saved_on if torch.backends.mps.is_available() else "cpu"
    if kind != "cuda":
        has_kind = hasattr(getattr(torch, kind, None), "is_available")
        return saved_on if has_kind and getattr(torch, kind).is_available() else "cpu"
    if not torch.cuda.is_available():
        return "cpu"
    own_gpus = _own_gpus or range(torch.cuda.device_count())
    if not index or int(index) in own_gpus:
        return saved_on
    return f"cuda:{own_gpus[int(index) % len(own_gpus)]}"


def widest_float(torch: Any, device: Any) -> Any:
    """Returns the most precise type of float that the device has."""
    return torch.float32 if device.type == "mps" else torch.float64


class _MpsGenerator:
    """Stands for the default generator of MPS, which torch offers only through functions."""

    def __init__(self, mps: Any) -> None:
        self.manual_seed = mps.manual_seed
        self.get_state = mps.get_rng_state
        self.set_state = mps.set_rng_state


def generators(torch: Any) -> dict[str, list[Any]]:
    """Returns the default generators that the devices have by now, by the kind of device."""
    by_kind = {}
    if torch.cuda.is_initialized():
        by_kind["cuda"] = list(torch.cuda.default_generators)
    if torch.backends.mps.is_built():  # This generator is in the host's memory, and starts nothing.
        by_kind["mps"] = [_MpsGenerator(torch.mps)]
    return by_kind


def seed(torch: Any, value: int, *, will_start_cuda: bool) -> None:
    """Seed the devices' generators. Those of CUDA are seeded when it starts, if it is to."""
    if will_start_cuda or torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(value)
    if torch.backends.mps.is_built():
        torch.mps.manual_seed(value)


def set_rng_states(torch: Any, kind: str, states: list[Any]) -> None:
    """Give each device of this kind its state. The states of absent devices are left out."""
    if kind == "cuda" and torch.cuda.is_available():
        # At its start, CUDA applies the seed that waits for it last, over any state that waits.
        torch.cuda.init()
    for generator, state in zip(generators(torch).get(kind, ()), states, strict=False):
        generator.set_state(state)
