"""The values of a trial that a population may change, and changing them at random."""

from __future__ import annotations

from random import Random
from typing import Any

from budwood.core.view import RunView, TrialView
from budwood.space.distributions import Choice, Distribution, Normal, Numeric
from budwood.space.tree import Parameter, Positions


class Genome:
    """The space's parameters, together with those that a trial has asked `bw.suggest` for."""

    def __init__(self, run: RunView, trial: TrialView) -> None:
        self._space, self._suggested = run.space, trial.suggested
        self._config = trial.config
        self.parameters = [*run.space.parameters, *self._suggested]
        self.positions = self.locate(trial)

    def locate(self, trial: TrialView) -> Positions:
        return self._space.locate(trial.config) | trial.positions(self._suggested)

    @property
    def mutable(self) -> list[Parameter]:
        """Those that are active, and have another value to take."""
        return [
            parameter
            for parameter in self.parameters
            if parameter.distribution.mutable
            and parameter.distribution.size > 1
            and parameter.name in self.positions
        ]

    def config(self, positions: Positions, rng: Random) -> dict[str, Any]:
        """A parameter that has no position, as in a new branch, is drawn."""
        config = self._config | self._space.sample(rng, positions)
        for parameter in self._suggested:
            if (position := positions.get(parameter.name)) is None:
                continue
            if isinstance(choice := parameter.distribution, Choice):
                position = self._space.codec.loads(choice.options[position])
            config[parameter.name] = position
        return config


def nudged(distribution: Distribution, position: Any, strength: float, rng: Random) -> Any:
    """Another position nearby, about `strength` of the range away, on the range's own scale."""
    direction = rng.choice((-1, 1))
    if isinstance(distribution, Choice):
        return _other_option(distribution, position, direction, rng)
    assert isinstance(distribution, Numeric)
    unit, distance = distribution.to_unit(position), strength * rng.uniform(0.5, 1.5)
    for way in (direction, -direction):
        target = unit + way * distance
        if isinstance(distribution, Normal) and not 0 < target < 1:
            continue  # It has no end to stop at.
        if (moved := distribution.from_unit(min(max(target, 0), 1))) != position:
            return moved
        if step := getattr(distribution, "step", None):  # Too coarse for that distance.
            neighbour = distribution.locate(round(position + way * step, 12))
            if neighbour is not None:
                return neighbour
    return distribution.sample(rng)


def _other_option(choice: Choice, index: int, direction: int, rng: Random) -> int:
    """Numbers have an order, so one moves to its neighbour. Other options are all equally near."""
    indexes = list(range(len(choice.options)))
    if not all(type(option) in (int, float) for option in choice.options):
        return rng.choice([other for other in indexes if other != index])
    indexes.sort(key=choice.options.__getitem__)
    place = indexes.index(index)
    return indexes[
        place + direction if 0 <= place + direction < len(indexes) else place - direction
    ]
