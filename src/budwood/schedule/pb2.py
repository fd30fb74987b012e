"""Choosing a copy's numbers with a model: PB2 (Parker-Holder et al., arXiv:2002.02518).

A Gaussian process learns how much a round gains, from the values that it ran with and from how
its trial stood before. It trusts old rounds less, since the best values drift as training goes on.
The copy gets the values with the best optimistic gain, away from those being tried already.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from budwood.core.view import RunView, TrialView
from budwood.schedule.mutation import Genome
from budwood.schedule.rounds import loss_at, round_of
from budwood.space.distributions import Numeric
from budwood.space.tree import Positions
from budwood.surrogates.gaussian_process import GaussianProcess, single_blas_thread

_MOST_ROUNDS = 128
_LEAST_ROUNDS = 4
_ROUNDS_A_TIME = 2
"""The model's unit of time, which is about as long as it expects the best values to last."""
_CANDIDATES = 256
_OPTIMISM = 1.0


def _rounds(run: RunView, interval: int) -> Iterator[tuple[TrialView, int, float, float]]:
    """The newest rounds that trials have run: the trial, the round, the losses before and after."""
    for trial in run.trials[-_MOST_ROUNDS:]:
        first = trial.first_step // interval + 1
        last = round_of(trial, interval)
        for round_ in range(max(first, last - _MOST_ROUNDS), last + 1):
            has_start = round_ > first or trial.parent is not None
            before = loss_at(trial, (round_ - 1) * interval) if has_start else 0.0
            ended = bool(trial.steps) and trial.steps[-1] >= round_ * interval
            after = loss_at(trial, round_ * interval) if ended else math.inf
            if before is not None and after is not None and before < math.inf:
                yield trial, round_, before, after


def _ranks(values: list[float], rounds: list[int]) -> np.ndarray:
    """Each value's rank within its round, from 0 to 1: scales differ widely between rounds."""
    groups = defaultdict(list)
    for round_, value in zip(rounds, values, strict=True):
        groups[round_].append(value)
    return np.array(
        [
            np.mean([(other < value) + (other == value) / 2 for other in groups[round_]])
            for round_, value in zip(rounds, values, strict=True)
        ]
    )


def choose(
    run: RunView, genome: Genome, donor: TrialView, others: list[TrialView], interval: int
) -> Positions:
    """Positions for the mutable numbers; none while there is too little to learn from."""
    numeric = {
        p.name: p.distribution for p in genome.mutable if isinstance(p.distribution, Numeric)
    }
    past = sorted(_rounds(run, interval), key=lambda row: row[1])[-_MOST_ROUNDS:]
    if not numeric or len(past) < _LEAST_ROUNDS or donor.offer is None:
        return {}

    def units(trial: TrialView) -> list[float]:
        found = genome.locate(trial)
        return [d.to_unit(found[name]) if name in found else 0.5 for name, d in numeric.items()]

    rounds = [round_ for _, round_, _, _ in past]
    gains = _ranks([before - after for _, _, before, after in past], rounds)
    standing = _ranks([before for _, _, before, _ in past], rounds)
    now = donor.offer.step // interval + 1
    times = (np.array(rounds) - now) / _ROUNDS_A_TIME
    points = np.column_stack([[units(trial) for trial, *_ in past], standing, times])

    losses = [other.offer.loss for other in others if other.offer]
    stands = _ranks([donor.offer.loss, *losses], [0] * (len(losses) + 1))[0]
    rng = np.random.default_rng(run.rng.getrandbits(64))
    near = rng.normal(units(donor), 0.15, (_CANDIDATES, len(numeric))).clip(0.001, 0.999)
    candidates = np.vstack([near, rng.random((_CANDIDATES, len(numeric)))])
    situation = [stands, 0]
    with single_blas_thread():
        model = GaussianProcess(points, gains)
        model.expect(np.array([[*units(other), *situation] for other in others]))
        mean, deviation = model.predict(np.array([[*row, *situation] for row in candidates]))
    best = candidates[np.argmax(mean + _OPTIMISM * deviation)]
    return {name: d.from_unit(float(u)) for (name, d), u in zip(numeric.items(), best, strict=True)}
