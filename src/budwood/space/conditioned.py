"""A space of which only the configurations that meet some conditions may be tried."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from random import Random
from typing import Any

from budwood.errors import about_argument
from budwood.space.conditions import read_conditions
from budwood.space.nodes import Parameter
from budwood.space.tree import ObjectNames, Space

_MOST_DRAWS = 100_000
"""So many configurations are listed or drawn, at most, in search of those that are allowed."""
_FEWEST_DRAWS = 200
"""So many draws test the conditions before the run begins, however many of them are allowed."""
_EXPECTED_HITS = 20
"""A search for an allowed configuration is given up when so many were to be expected."""


class ConditionedSpace(Space):
    """Draws again until the conditions hold. A small finite space is listed once, and filtered.

    In a larger finite space, `size` and `nth` also count the configurations that are not allowed.
    """

    def __init__(
        self,
        tree: Any,
        conditions: list[Any],
        names: ObjectNames | None = None,
        other_values: Iterable[Any] = (),
    ) -> None:
        super().__init__(tree, names, other_values)
        self._indexes: list[int] | None = None
        """If the space is listed: the index that each allowed configuration has in the whole."""
        self._examples: list[dict[str, Any]] = []
        """If it is not: some allowed configurations, for the rare search that finds none."""
        try:
            self._require_parameters()
            self._conditions = read_conditions(conditions, self.tree)
            share = self._list_allowed() if self.size <= _MOST_DRAWS else self._draw_examples()
        except ValueError as error:
            about_argument("conditions", error)
            raise
        self.allowed_share = share
        self.draws_to_find_one = min(math.ceil(_EXPECTED_HITS / share), _MOST_DRAWS)

    def _require_parameters(self) -> None:
        if not self.parameters:
            raise ValueError(
                "conditions are about the parameters of the space, but it has none. For the values "
                "of bw.suggest, make one range depend on another value, or call bw.stop"
            )

    def _list_allowed(self) -> float:
        """Return the share of the space that is allowed."""
        count = int(self.size)
        nth_of_all = super().nth
        self._indexes = [index for index in range(count) if self.allows(nth_of_all(index))]
        if not self._indexes:
            raise ValueError(f"none of the space's {count:,} configurations meets {self._labels}")
        self.size = len(self._indexes)
        return self.size / count

    def _draw_examples(self) -> float:
        """Return an estimate of the share of the draws that is allowed."""
        rng = Random(0)
        for count in range(1, _MOST_DRAWS + 1):
            config = self.draw(rng)
            if self.allows(config):
                self._examples.append(config)
            if len(self._examples) >= _EXPECTED_HITS and count >= _FEWEST_DRAWS:
                break
        if not self._examples:
            raise ValueError(
                f"none of {count:,} configurations drawn from the space meets {self._labels}: "
                "narrow the ranges, or compute one value from the others in the function"
            )
        return len(self._examples) / count

    @property
    def _labels(self) -> str:
        labels = " and ".join(condition.label for condition in self._conditions)
        return f"the condition {labels}" if len(self._conditions) == 1 else f"all of {labels}"

    def broken_condition(self, config: dict[str, Any]) -> str | None:
        config = self.conform(config)
        for condition in self._conditions:
            if not condition.holds(config):
                return condition.label
        return None

    def nth(self, index: int) -> dict[str, Any]:
        return super().nth(index if self._indexes is None else self._indexes[index])

    def sample(self, rng: Random, fixed: Mapping[str, Any] | None = None) -> dict[str, Any]:
        if fixed:
            config, is_determined = self._search(rng, fixed, self.draws_to_find_one)
            if is_determined or self.allows(config):
                return config
        config, _ = self._search(rng, {}, self.draws_to_find_one)
        if self.allows(config):
            return config
        if self._indexes is not None:
            return self.nth(rng.randrange(len(self._indexes)))
        return self.draw(rng, self.locate(rng.choice(self._examples)))

    def complete(self, part: Mapping[str, Any], rng: Random | None = None) -> dict[str, Any]:
        config, is_determined = self._search(rng or Random(0), self.require(part), _MOST_DRAWS)
        broken = self.broken_condition(config)
        if broken is None:
            return config
        if is_determined:
            raise ValueError(f"it breaks the condition {broken}")
        if rng is not None:  # These draws have found a configuration before the run began.
            return self.complete(part)
        raise ValueError(f"no configuration with these values meets {self._labels}")

    def _search(
        self, rng: Random, fixed: Mapping[str, Any], draws: int
    ) -> tuple[dict[str, Any], bool]:
        """Return the first allowed draw or else the last, and whether `fixed` left no choice."""
        is_determined = True

        def pick(parameter: Parameter) -> Any:
            nonlocal is_determined
            if parameter.name in fixed:
                return fixed[parameter.name]
            is_determined = False
            return parameter.distribution.sample(rng)

        for _ in range(draws):
            config = self.build(pick)
            if is_determined or self.allows(config):
                break
        return config, is_determined

    def describe(self) -> dict[str, str]:
        labels = ", ".join(condition.label for condition in self._conditions)
        return super().describe() | {"the list of conditions": labels}
