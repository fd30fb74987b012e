"""Deciding what to hold of a Ray cluster. This module makes no call to Ray.

A *reservation* is the room for one process. A reservation that is not in use is soon given back.
A reservation that has been held for a whole turn is given back when its current trial ends, so
that others who wait for the cluster get their turn too.
"""

from __future__ import annotations

import math
import random
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from budwood.protocol.hosts import SLACK, Demand, Host

TURN_SECONDS = 60.0
_UNWANTED_SECONDS = 1.0
"""How long a reservation that nothing wants is kept, as the next trial may soon want it."""
_LEAST_PATIENCE = 5.0
_MOST_PATIENCE = 15.0


class Size(NamedTuple):
    """The cores and the GPUs of one reservation."""

    cpus: float
    gpus: float


def _random_patience() -> float:
    return random.SystemRandom().uniform(_LEAST_PATIENCE, _MOST_PATIENCE)


@dataclass(eq=False)
class Reservation:
    """The room for one process, from when the run asks for it until the run gives it back."""

    size: Size
    placement_group: Any
    host: str | None = None
    """The host that has the room. This is None until the reservation is granted."""
    gpus: tuple[int, ...] = ()
    """The indexes of the reserved GPUs on that host."""
    granted_at: float = math.inf
    extra_turn_seconds: float = 0
    """How much longer than usual this turn is, so that many turns do not end together."""
    idle_since: float | None = None
    is_withdrawn: bool = False
    """True once the core has been told that the room is gone. A trial may still be using it."""
    patience: float = field(default_factory=_random_patience)
    """The seconds for which a group holds this room while it waits for the rest of its room.

    The time is random, or two runs might wait for each other's parts for ever.
    """

    @property
    def share_per_gpu(self) -> float:
        """The part of each of `gpus` that is reserved."""
        return min(self.size.gpus, 1)


class Changes(NamedTuple):
    """The changes that bring the run's reservations in line with the core's demand."""

    to_request: list[Size]
    to_give_back: list[Reservation]


def capacity_of(name: str, reservations: list[Reservation], gpu_count: int) -> Host:
    """Returns the sum of the reservations on one host, as the core sees a host."""
    gpu_shares = [0.0] * gpu_count
    for reservation in reservations:
        for gpu in reservation.gpus:
            gpu_shares[gpu] += reservation.share_per_gpu
    cpus = sum(reservation.size.cpus for reservation in reservations)
    return Host(name, cpus, tuple(gpu_shares))


def plan_changes(
    held: dict[str, list[Reservation]],
    pending: list[Reservation],
    demand: Demand,
    now: float,
    turn_seconds: float,
) -> Changes:
    """Decide what to request and what to give back, and update each reservation's state.

    `held` has the granted reservations by host, and `pending` has those not yet granted.
    """
    # Each reservation that is kept for a wanted process takes one off this count.
    unmet = Counter(Size(need.cpus, need.gpus) for need in demand.wanted)
    to_give_back = []
    for name, reservations in held.items():
        spare = demand.spare.get(name)
        unused = _find_unused(reservations, spare)
        for reservation in reservations:
            if reservation not in unused:
                reservation.idle_since = None
                if now > reservation.granted_at + turn_seconds + reservation.extra_turn_seconds:
                    reservation.is_withdrawn = True
            elif not _keep_unused(reservation, unmet, now, is_host_starting=spare is None):
                to_give_back.append(reservation)
    for reservation in pending:
        if not _keep_pending(reservation, unmet, now):
            to_give_back.append(reservation)
    return Changes(list(unmet.elements()), to_give_back)


def _find_unused(reservations: list[Reservation], spare: Host | None) -> set[Reservation]:
    """Returns reservations on one host that together fit into the room that the core has spare.

    `spare` is None while the core does not know of that host.
    """
    if spare is None:
        return set(reservations)
    spare_cpus = spare.cpus
    spare_gpus = defaultdict(float, enumerate(spare.gpus))
    # The core does not count withdrawn room as the host's, though the run still holds it.
    for reservation in reservations:
        if reservation.is_withdrawn:
            spare_cpus += reservation.size.cpus
            for gpu in reservation.gpus:
                spare_gpus[gpu] += reservation.share_per_gpu
    if spare_cpus < SLACK:
        return set()
    unused = set()
    for reservation in sorted(reservations, key=_withdrawn_first_then_most_gpus):
        cpus_left = spare_cpus - reservation.size.cpus
        gpus_left = {gpu: spare_gpus[gpu] - reservation.share_per_gpu for gpu in reservation.gpus}
        if min([cpus_left, *gpus_left.values()]) >= -SLACK:
            spare_cpus = cpus_left
            spare_gpus.update(gpus_left)
            unused.add(reservation)
    return unused


def _withdrawn_first_then_most_gpus(reservation: Reservation) -> tuple[bool, float]:
    return not reservation.is_withdrawn, -reservation.size.gpus


def _keep_unused(
    reservation: Reservation, unmet: Counter[Size], now: float, is_host_starting: bool
) -> bool:
    """Returns whether to keep a granted reservation that no process is using."""
    if reservation.is_withdrawn:
        return False
    is_wanted = unmet[reservation.size] > 0
    # The time that a host takes to start does not count against the reservation.
    if reservation.idle_since is None or (is_wanted and is_host_starting):
        reservation.idle_since = now
    seconds_to_keep = reservation.patience if is_wanted else _UNWANTED_SECONDS
    if now > reservation.idle_since + seconds_to_keep:
        return False
    if is_wanted:
        unmet[reservation.size] -= 1
    return True


def _keep_pending(reservation: Reservation, unmet: Counter[Size], now: float) -> bool:
    """Returns whether to keep asking for a reservation that has not been granted yet."""
    if unmet[reservation.size] > 0:
        unmet[reservation.size] -= 1
        reservation.idle_since = None
        return True
    if reservation.idle_since is None:
        reservation.idle_since = now
    return now <= reservation.idle_since + _UNWANTED_SECONDS
