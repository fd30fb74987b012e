"""The cores and GPUs of a run, and which trial holds which."""

from __future__ import annotations

import math

from budwood.core.model import Resources

_SLACK = 1e-6  # Ten shares of 0.1 must fit into one.


def refusal(
    need: Resources, cpus: float, gpus: int, workers: int = 1, servers: int = 0
) -> str | None:
    """Why a request can never be met, if it cannot."""
    if need.cpus > cpus + _SLACK:
        return f"cpus={need.cpus:g} cannot fit: this process may use {cpus:g}"
    if need.gpus > gpus:
        return f"gpus={need.gpus:g} cannot fit: this process can see {gpus}"
    if workers + servers == 1:
        return None
    if (room := Pool(cpus - servers * need.cpus, gpus).room_for(need)) < workers:
        return (
            f"workers={workers} cannot fit{f' beside servers={servers}' if servers else ''}: with "
            f"cpus={need.cpus:g} and gpus={need.gpus:g} for each, there is room for {max(room, 0)}"
        )
    return None


class Pool:
    def __init__(self, cpus: float, gpus: int, servers: int = 0) -> None:
        """Each trial holds the cores of `servers` more processes than it takes."""
        self._cpus, self._servers = cpus, servers
        self._gpus = [1.0] * gpus
        self._held: dict[int, tuple[Resources, list[tuple[int, ...]]]] = {}

    def seats_for(self, need: Resources, workers: int, on_loan: int = 0) -> int:
        """How many more trials would fit, if `on_loan` shares came back."""
        by_cores = (int((self._cpus + _SLACK) / need.cpus) + on_loan) // (workers + self._servers)
        return min(by_cores, (self.room_for(need) + on_loan) // workers)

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
        is_new = trial not in self._held
        if not (self.seats_for(need, count) if is_new else self.room_for(need) >= count):
            return False
        self._cpus -= is_new * self._servers * need.cpus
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
            self._cpus += self._servers * need.cpus
            for gpus in held:
                self._adjust(need, gpus, +1)

    def _adjust(self, need: Resources, gpus: tuple[int, ...], sign: int) -> None:
        self._cpus += sign * need.cpus
        for gpu in gpus:
            self._gpus[gpu] += sign * min(need.gpus, 1)
