"""The hyperparameters that a population may change, and PBT's random perturbation of them."""

from __future__ import annotations

from random import Random
from typing import Any

from budwood.core.view import RunView, TrialView
from budwood.space.distributions import Choice, Distribution, Numeric
from budwood.space.nodes import Parameter, Positions


class Hyperparameters:
    """The parameters of one trial: those of the space, and those that it asked `bw.suggest` for."""

    def __init__(self, run: RunView, trial: TrialView) -> None:
        self._space = run.space
        self._suggested = trial.suggested
        self._config = trial.config
        self.parameters = [*run.space.parameters, *self._suggested]
        self.positions = self.positions_of(trial)

    def positions_of(self, trial: TrialView) -> Positions:
        """Return the positions that any trial has for these parameters."""
        return self._space.locate(trial.config) | trial.positions(self._suggested)

    @property
    def mutable(self) -> list[Parameter]:
        """The parameters that may be changed, are active, and have another value to take."""
        return [
            parameter
            for parameter in self.parameters
            if parameter.distribution.mutable
            and parameter.distribution.size > 1
            and parameter.name in self.positions
        ]

    def config_with(self, positions: Positions, rng: Random) -> dict[str, Any]:
        """Return the trial's configuration, changed to have the given positions.

        A parameter of the space that has no position, as in a new branch, is drawn at random.
        """
        config = self._config | self._space.draw(rng, positions)
        for parameter in self._suggested:
            position = positions.get(parameter.name)
            if position is None:
                continue
            if isinstance(parameter.distribution, Choice):
                # The options of a suggested choice are held as JSON text.
                option_text = parameter.distribution.options[position]
                config[parameter.name] = self._space.codec.loads(option_text)
            else:
                config[parameter.name] = position
        return config


def perturb(distribution: Distribution, position: Any, strength: float, rng: Random) -> Any:
    """Return another position nearby.

    A number moves by about `strength` of its range, on the distribution's own scale. It moves in
    the other direction if it cannot move in the direction that was drawn.
    """
    direction = rng.choice((-1, 1))
    if isinstance(distribution, Choice):
        return _perturb_choice(distribution, position, direction, rng)
    assert isinstance(distribution, Numeric)
    distance = strength * rng.uniform(0.5, 1.5)
    for sign in (direction, -direction):
        moved = _move_number(distribution, position, sign, distance)
        if moved is not None:
            return moved
    return distribution.sample(rng)


def _move_number(distribution: Numeric, value: float, sign: int, distance: float) -> float | None:
    """Move a value by a distance in [0, 1]. Returns None if it cannot move that way."""
    target = distribution.to_unit(value) + sign * distance
    if not distribution.has_ends and not 0 < target < 1:
        return None  # There is no end at which to stop.
    moved = distribution.from_unit(min(max(target, 0), 1))
    if moved != value:
        return moved
    # The steps may be too coarse for the distance. The value then moves by one whole step.
    step = getattr(distribution, "step", None)
    if step:
        return distribution.locate(round(value + sign * step, 12))
    return None


def _perturb_choice(choice: Choice, index: int, direction: int, rng: Random) -> int:
    """Return the index of another option: a neighbour if the options are numbers, or else any."""
    indexes = list(range(len(choice.options)))
    if not all(type(option) in (int, float) for option in choice.options):
        return rng.choice([other for other in indexes if other != index])
    indexes.sort(key=choice.options.__getitem__)
    rank = indexes.index(index)
    if not 0 <= rank + direction < len(indexes):
        direction = -direction
    return indexes[rank + direction]
