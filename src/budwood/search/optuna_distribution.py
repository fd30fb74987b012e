"""Budwood's distributions in Optuna's terms."""

from __future__ import annotations

from typing import Any

import optuna
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

from budwood.space.distributions import Choice, Distribution, Numeric, Range


class OptunaDistribution:
    """Pairs one of our distributions with Optuna's, and converts values in both directions.

    Where Optuna has no equivalent, it sees a choice as the indexes of the options, and a numeric
    distribution as the interval [0, 1].
    """

    def __init__(self, original: Distribution) -> None:
        self._original = original
        self._is_unit_interval = False
        self.translated: CategoricalDistribution | FloatDistribution | IntDistribution
        if isinstance(original, Choice):
            self.translated = _translate_choice(original)
        elif (equivalent := _translate_range(original)) is not None:
            self.translated = equivalent
        else:
            self.translated = FloatDistribution(0, 1)
            self._is_unit_interval = True

    def to_optuna_value(self, position: Any) -> Any:
        """Return the value that stands for one of our positions in Optuna's study."""
        if isinstance(self.translated, CategoricalDistribution):
            return self.translated.choices[position]
        assert isinstance(self._original, Numeric)
        return self._original.to_unit(position) if self._is_unit_interval else position

    def ask(self, trial: optuna.Trial, name: str) -> Any:
        """Ask the trial's sampler for a value, and return that value's position."""
        theirs = self.translated
        if isinstance(theirs, CategoricalDistribution):
            return theirs.choices.index(trial.suggest_categorical(name, theirs.choices))
        suggest: Any = trial.suggest_int if type(theirs) is IntDistribution else trial.suggest_float
        value = suggest(name, theirs.low, theirs.high, step=theirs.step, log=theirs.log)

        ours = self._original
        assert isinstance(ours, Numeric)
        if self._is_unit_interval:
            return ours.from_unit(value)
        position = ours.locate(value)
        if position is None:
            raise ValueError(f"the sampler gave {name}={value!r}, which is not in {ours!r}")
        return position


def _translate_choice(choice: Choice) -> CategoricalDistribution:
    options = choice.options
    are_plain = all(isinstance(option, bool | int | float | str | None) for option in options)
    if are_plain and len(set(options)) == len(options):
        return CategoricalDistribution(options)
    return CategoricalDistribution(list(choice.positions()))


def _translate_range(original: Distribution) -> FloatDistribution | IntDistribution | None:
    """Return Optuna's equivalent of a numeric distribution, or None if Optuna has none."""
    if not isinstance(original, Range):
        return None
    # On a log scale, Optuna allows no step for floats, and only a step of 1 for integers.
    if original.log and original.step != (1 if original.integer else None):
        return None
    # Optuna expects the upper end to lie on a step.
    high = original.nth(int(original.size) - 1) if original.step else original.high
    if original.integer:
        return IntDistribution(int(original.low), int(high), original.log, int(original.step or 1))
    return FloatDistribution(original.low, high, original.log, original.step)
