"""The cores and GPUs of a run, and which trial holds which."""

from __future__ import annotations

import math

from budwood.core.model import Resources

_SLACK = 1e-6  # Ten shares of 0.1 must fit into one.


def refusal(need: Resources, cpus: float, gpus: int, workers: int = 1) -> str | None:
    """Why a request can never be met, if it cannot."""
    if need.cpus > cpus + _SLACK:
        return f"cpus={need.cpus:g} cannot fit: this process may use {cpus:g}"
    if need.gpus > gpus:
        return f"gpus={need.gpus:g} cannot fit: this process can see {gpus}"
    if workers > 1 and (room := Pool(cpus, gpus).room_for(need)) < workers:
        return (
            f"workers={workers} cannot fit: with cpus={need.cpus:g} and gpus={need.gpus:g} for "
            f"each, there is room for {room}"
        )
    return None


class Pool:
    def __init__(self, cpus: float, gpus: int) -> None:
        self._cpus = cpus
        self._gpus = [1.0] * gpus
        self._held: dict[int, tuple[Resources, list[tuple[int, ...]]]] = {}

    def room_for(self, need: Resources) -> int:
        """How many such requests would fit now."""
        count = int((self._cpus + _SLACK) / need.cpus)
        if need.gpus >= 1:
            return min(count, sum(free > 1 - _SLACK for free in self._gpus) // int(need.gpus))
        if need.gpus:
            return min(count, sum(int((free + _SLACK) / need.gpus) for free in self._gpus))
        return count

    def take(self, trial: int, need: Resources, count: int = 1) -> bool:
        """Take the shares of `count` more processes, or none."""
        if self.room_for(need) < count:
            return False
        share, (_, held) = min(need.gpus, 1), self._held.setdefault(trial, (need, []))
        for _ in range(count):
            # The fullest GPU that fits goes first, which leaves whole ones for whole requests.
            fitting = sorted(
                (free, gpu) for gpu, free in enumerate(self._gpus) if free + _SLACK >= share
            )
            held.append(tuple(gpu for _, gpu in fitting[: math.ceil(need.gpus)]))
            self._adjust(need, held[-1], -1)
        return True

    def held(self, trial: int) -> tuple[Resources, list[tuple[int, ...]]]:
        """What each of its processes needs, and the GPUs of each."""
        return self._held[trial]

    def give_back(self, trial: int, gpus: tuple[int, ...]) -> None:
        need, held = self._held[trial]
        held.remove(gpus)
        self._adjust(need, gpus, +1)

    def release(self, trial: int) -> None:
        if trial in self._held:
            need, held = self._held.pop(trial)
            for gpus in held:
                self._adjust(need, gpus, +1)

    def _adjust(self, need: Resources, gpus: tuple[int, ...], sign: int) -> None:
        self._cpus += sign * need.cpus
        for gpu in gpus:
            self._gpus[gpu] += sign * min(need.gpus, 1)
