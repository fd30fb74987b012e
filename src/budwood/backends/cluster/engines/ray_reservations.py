"""Deciding what to hold of a Ray cluster. A reservation is the room for one process.

One that is not in use is soon given back. So is, at the end of its next trial, one that has been
held for long, so that others who wait for the cluster get their turn.
"""

from __future__ import annotations

import math
import random
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

from budwood.protocol.hosts import SLACK, Demand, Host

Shape = tuple[float, float]
"""Cores and GPUs."""
TURN = 60.0
_LINGER = 1.0
_FOR_THE_REST = 5.0, 15.0
"""A group that has only a part of its room lets go after a random time between these seconds.
Two runs might otherwise wait for each other's parts for ever."""


@dataclass(eq=False)
class Reservation:
    shape: Shape
    ticket: Any
    """What the engine knows it by."""
    host: str | None = None
    gpus: tuple[int, ...] = ()
    granted_at: float = math.inf
    idle_since: float | None = None
    is_withdrawn: bool = False
    """The core has been told that it is gone, but a trial may still be using it."""
    patience: float = field(default_factory=lambda: random.SystemRandom().uniform(*_FOR_THE_REST))


def capacity_of(name: str, reservations: list[Reservation], gpus: int) -> Host:
    shares = [0.0] * gpus
    for reservation in reservations:
        for gpu in reservation.gpus:
            shares[gpu] += min(reservation.shape[1], 1)
    return Host(name, sum(reservation.shape[0] for reservation in reservations), tuple(shares))


def _unused(spare: Host | None, held: list[Reservation]) -> list[Reservation]:
    """Of those on one host. `spare` is None while the core does not know of that host."""
    if spare is None:
        return held
    cpus, gpus = spare.cpus, defaultdict(float, enumerate(spare.gpus))
    for own in filter(lambda own: own.is_withdrawn, held):
        cpus += own.shape[0]
        gpus |= {gpu: gpus[gpu] + min(own.shape[1], 1) for gpu in own.gpus}
    unused = []
    for own in sorted(held, key=lambda own: (not own.is_withdrawn, -own.shape[1])):
        left = {gpu: gpus[gpu] - min(own.shape[1], 1) for gpu in own.gpus}
        if min([cpus - own.shape[0], *left.values()]) >= -SLACK:
            cpus, gpus = cpus - own.shape[0], gpus | left
            unused.append(own)
    return unused


def plan_changes(
    held: dict[str, list[Reservation]],
    pending: list[Reservation],
    demand: Demand,
    now: float,
    turn: float,
) -> tuple[list[Shape], list[Reservation]]:
    """What to ask for, and what to give back. `held` is by host, as the core has been told."""
    wanted, back = Counter((need.cpus, need.gpus) for need in demand.wanted), []
    for name, own in held.items():
        spare = demand.spare.get(name)
        unused = set(_unused(spare, own))
        for reservation in own:
            if reservation not in unused:
                reservation.idle_since = None
                reservation.is_withdrawn |= now > reservation.granted_at + turn
                continue
            is_wanted = wanted[reservation.shape] > 0 and not reservation.is_withdrawn
            if reservation.idle_since is None or (is_wanted and spare is None):
                reservation.idle_since = now
            keep_for = reservation.patience if is_wanted else _LINGER
            if reservation.is_withdrawn or now > reservation.idle_since + keep_for:
                back.append(reservation)
            else:
                wanted[reservation.shape] -= is_wanted
    for reservation in pending:
        if wanted[reservation.shape] > 0:
            wanted[reservation.shape] -= 1
            reservation.idle_since = None
        elif reservation.idle_since is None:
            reservation.idle_since = now
        elif now > reservation.idle_since + _LINGER:
            back.append(reservation)
    return list(wanted.elements()), back
