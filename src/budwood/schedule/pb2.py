"""Choosing a copy's numbers with a model: PB2 (Parker-Holder et al., arXiv:2002.02518).

A Gaussian process learns how much a round of training gains, from the values that the round ran
with and from how its trial ranked before the round. The process trusts old rounds less, since the
best values drift as training goes on. The copy gets the values whose gain has the highest upper
confidence bound, which leads away from the values that other members are trying already.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from budwood.core.view import RunView, TrialView
from budwood.schedule.mutation import Hyperparameters
from budwood.schedule.population import last_round, loss_at
from budwood.space.distributions import Numeric
from budwood.space.nodes import Positions
from budwood.surrogates.gaussian_process import GaussianProcess, single_blas_thread
from budwood.surrogates.warp import fractional_ranks

_MIN_OBSERVATIONS = 4
_MAX_OBSERVATIONS = 128
_ROUNDS_PER_TIME_UNIT = 2
"""The model's unit of time, which is about as long as it expects the best values to last."""
_CANDIDATES = 256
"""So many candidates are drawn near the donor's values, and as many again from the whole range."""
_LOCAL_RADIUS = 0.15
_EXPLORATION = 1.0
"""How many standard deviations the confidence bound lies above the mean."""


class _Observation(NamedTuple):
    """One round of one trial."""

    trial: TrialView
    round: int
    loss_before: float
    loss_after: float


def choose_numbers(
    run: RunView,
    hyperparameters: Hyperparameters,
    donor: TrialView,
    others: list[TrialView],
    interval: int,
) -> Positions:
    """Return positions for a copy's mutable numbers; none while there is too little to learn from.

    `others` are the living members, apart from the member that the copy replaces.
    """
    numerics = {
        parameter.name: parameter.distribution
        for parameter in hyperparameters.mutable
        if isinstance(parameter.distribution, Numeric)
    }
    observations = sorted(_observations(run, interval), key=lambda each: each.round)
    observations = observations[-_MAX_OBSERVATIONS:]
    offer = donor.offer
    if not numerics or len(observations) < _MIN_OBSERVATIONS or offer is None:
        return {}

    def unit_values(trial: TrialView) -> list[float]:
        """Return the trial's numbers as places in [0, 1], with the middle for any that it lacks."""
        positions = hyperparameters.positions_of(trial)
        return [
            distribution.to_unit(positions[name]) if name in positions else 0.5
            for name, distribution in numerics.items()
        ]

    # The model's inputs are the numbers, the rank before the round, and the time. The round that
    # the copy is about to run has the time 0.
    rounds = [each.round for each in observations]
    gains = [each.loss_before - each.loss_after for each in observations]
    ranks_before = _ranks_within_rounds([each.loss_before for each in observations], rounds)
    next_round = offer.step // interval + 1
    times = (np.array(rounds) - next_round) / _ROUNDS_PER_TIME_UNIT
    numbers = [unit_values(each.trial) for each in observations]
    points = np.column_stack([numbers, ranks_before, times])

    other_losses = [other.offer.loss for other in others if other.offer]
    donors_rank = fractional_ranks(np.array([offer.loss, *other_losses]))[0]
    rank_and_time = [donors_rank, 0]
    candidates = _draw_candidates(unit_values(donor), run)
    with single_blas_thread():
        model = GaussianProcess(points, _ranks_within_rounds(gains, rounds))
        model.add_pending(np.array([[*unit_values(other), *rank_and_time] for other in others]))
        mean, std = model.predict(np.array([[*row, *rank_and_time] for row in candidates]))

    best = candidates[np.argmax(mean + _EXPLORATION * std)]
    return {
        name: distribution.from_unit(float(unit))
        for (name, distribution), unit in zip(numerics.items(), best, strict=True)
    }


def _observations(run: RunView, interval: int) -> Iterator[_Observation]:
    """Yield the newest rounds of the newest trials."""
    for trial in run.trials[-_MAX_OBSERVATIONS:]:
        first = trial.first_step // interval + 1
        last = last_round(trial, interval)
        for round_ in range(max(first, last - _MAX_OBSERVATIONS), last + 1):
            end_step = round_ * interval
            # Trials that start from scratch have no loss before their first round. They all get the
            # same stand-in, since only the ranks within a round matter.
            is_from_scratch = round_ == first and trial.parent is None
            loss_before = 0.0 if is_from_scratch else loss_at(trial, end_step - interval)
            has_reached_end = bool(trial.steps) and trial.steps[-1] >= end_step
            loss_after = loss_at(trial, end_step) if has_reached_end else math.inf
            if loss_before is not None and loss_after is not None and loss_before < math.inf:
                yield _Observation(trial, round_, loss_before, loss_after)


def _ranks_within_rounds(values: list[float], rounds: list[int]) -> np.ndarray:
    """Rank each value among the values of its round, as scales differ widely between rounds."""
    indexes_by_round = defaultdict(list)
    for index, round_ in enumerate(rounds):
        indexes_by_round[round_].append(index)
    ranks = np.array(values, dtype=float)
    for indexes in indexes_by_round.values():
        ranks[indexes] = fractional_ranks(ranks[indexes])
    return ranks


def _draw_candidates(donors_values: list[float], run: RunView) -> np.ndarray:
    rng = np.random.default_rng(run.rng.getrandbits(64))
    shape = _CANDIDATES, len(donors_values)
    nearby = rng.normal(donors_values, _LOCAL_RADIUS, shape).clip(0.001, 0.999)
    return np.vstack([nearby, rng.random(shape)])
