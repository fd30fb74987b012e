"""Which configurations have been tried, so that none is repeated and a finite space ends.

The trials form a forest. Each root is a configuration that was drawn from the space, and each call
of `bw.suggest` leads one level down, to the child for the value that was given. A node counts as a
leaf, and so as tried, until a trial that stands at the node asks for another value.
"""

from __future__ import annotations

import math
from random import Random
from typing import Any

from budwood.protocol.records import Suggested
from budwood.space.distributions import Choice
from budwood.space.suggested import position_of, rebuild
from budwood.space.tree import Space

_MAX_DRAWS = 200
"""How many configurations are drawn from an endless space in search of one that is new."""
_MAX_PASSED_OVER = 10_000
"""After so many configurations that break a condition, a draw takes the place of the next one."""
_MAX_SIZE_TO_GO_THROUGH = 10_000_000
"""A larger finite space with conditions counts as used up once the draws find nothing new."""


class _Node:
    """A configuration as far as it is known: one from the space, and the values suggested since."""

    __slots__ = ("children", "claims", "distribution", "name", "value_count", "visits")

    def __init__(self) -> None:
        self.children: dict[str, _Node] | None = None
        """The child for each value that has been given, by its JSON text. A leaf has None."""
        self.name: str | None = None
        """The name that trials at this node give `bw.suggest` next."""
        self.distribution: str | None = None
        """The distribution that they give with that name, as JSON text."""
        self.value_count: float = 0
        """The number of different values of that distribution."""
        self.claims = 0
        """The number of unfinished trials at this node. Each will use up one free leaf below."""
        self.visits = 0
        """The number of trials that have ever reached this node."""

    def has_free_leaf(self) -> bool:
        """Return whether a trial that arrives here could go on to an untried configuration."""
        return self._count_free_leaves(enough=1) > 0

    def _count_free_leaves(self, enough: float) -> float:
        """Count the untried and unclaimed leaves below, but stop once there are `enough`."""
        if self.children is None:
            return 0
        count = self.value_count - len(self.children) - self.claims
        for child in self.children.values():
            if count >= enough:
                break
            count += child._count_free_leaves(enough - count)
        return max(count, 0)

    def expand(self, name: str, distribution: str) -> dict[str, _Node]:
        """Note what a trial at this node asks `bw.suggest` for, and return the node's children."""
        if self.children is not None and name == self.name and distribution == self.distribution:
            return self.children
        # This is the first call here, or the user's code has changed. Earlier values stay tried if
        # they are for the same name and lie in the new distribution.
        rebuilt = rebuild(distribution)
        old_children = self.children if self.children and name == self.name else {}
        self.children = {
            value: child
            for value, child in old_children.items()
            if position_of(rebuilt, value) is not None
        }
        self.name = name
        self.distribution = distribution
        if isinstance(rebuilt, Choice):
            self.value_count = len(set(rebuilt.options))  # Equal options count once.
        else:
            self.value_count = rebuilt.size
        return self.children


class SeenConfigs:
    """Follows each trial down the forest, and tells which configurations and values are new.

    A configuration from the space is identified by its `key`, from `ConfigCodec.key`.

    Args:
        open_ended: Take a configuration to be new again and again, until a call of `bw.suggest`
            shows how many values there are. This is for a run with a budget but no space.
    """

    def __init__(self, space: Space, open_ended: bool) -> None:
        self._space = space
        self._open_ended = open_ended
        self._roots: dict[str, _Node] = {}
        self._node_by_trial: dict[int, _Node] = {}
        """The node at which each unfinished trial stands."""
        self._tried_prefix: dict[int, _Node] = {}
        """The roots of a finite space's first configurations, by index. All have been tried."""
        self._next_index = 0
        """The search for an untried configuration begins here, after those."""
        self._uses_suggest = False
        self._is_forest_stale = False

    def note_code_change(self) -> None:
        """Count everything as new, until a trial shows what the code asks `bw.suggest` for."""
        self._is_forest_stale = self._uses_suggest

    def is_new(self, key: str) -> bool:
        """Return whether a trial with this configuration could differ from every earlier trial."""
        root = self._roots.get(key)
        if root is None or self._is_forest_stale:
            return True
        if root.children is None:
            return self._open_ended
        return root.has_free_leaf()

    def untried(self, rng: Random) -> dict[str, Any] | None:
        """Return the first new configuration, or for an endless space a random new configuration.

        Returns None if the space is used up.
        """
        space = self._space
        if space.size == math.inf:
            return self._new_draw(rng)

        passed_over = 0
        while self._next_index < space.size:
            config = space.nth(self._next_index)
            if not space.allows(config):
                passed_over += 1
            elif (root := self._roots.get(space.codec.key(config))) is not None:
                self._tried_prefix[self._next_index] = root
            else:
                return config
            self._next_index += 1
            if passed_over == _MAX_PASSED_OVER:
                passed_over += 1  # The draws are made only once.
                drawn = self._new_draw(rng)
                if drawn is not None or space.size > _MAX_SIZE_TO_GO_THROUGH:
                    return drawn
        return self._config_to_revisit()

    def _new_draw(self, rng: Random) -> dict[str, Any] | None:
        for _ in range(_MAX_DRAWS):
            config = self._space.sample(rng)
            if self.is_new(self._space.codec.key(config)):
                return config
        return None

    def _config_to_revisit(self) -> dict[str, Any] | None:
        """Return a tried configuration of a finite space that `bw.suggest` can still make new."""
        roots = self._tried_prefix
        if self._is_forest_stale or (self._open_ended and not self._uses_suggest):
            return self._space.nth(next(iter(roots)))
        if not self._uses_suggest:
            return None
        for index in sorted(roots, key=lambda index: roots[index].visits):
            if roots[index].has_free_leaf():
                return self._space.nth(index)
        return None

    def add(self, trial_id: int, key: str, suggested_values: tuple[Suggested, ...]) -> None:
        """Enter a trial at its configuration, and follow the values that it has been given."""
        self._is_forest_stale = False
        self._arrive(trial_id, self._roots.setdefault(key, _Node()))
        for suggested in suggested_values:
            self.descend(trial_id, suggested)

    def is_open(self, trial_id: int, suggested: Suggested) -> bool:
        """Return whether this value could lead the trial to an untried configuration."""
        node = self._node_by_trial.get(trial_id)
        if node is None:
            return True
        child = node.expand(suggested.name, suggested.distribution).get(suggested.value)
        return child is None or child.has_free_leaf()

    def descend(self, trial_id: int, suggested: Suggested) -> None:
        """Move a trial down to the child for the value that `bw.suggest` has given it."""
        self._uses_suggest = True
        node = self._node_by_trial.get(trial_id)
        if node is None:
            return
        children = node.expand(suggested.name, suggested.distribution)
        self.finish(trial_id)
        # Below a distribution with endlessly many values, every trial is new, and none is followed.
        if node.value_count < math.inf:
            self._arrive(trial_id, children.setdefault(suggested.value, _Node()))

    def finish(self, trial_id: int) -> None:
        """Give up a trial's claim at the node where it stands."""
        if (node := self._node_by_trial.pop(trial_id, None)) is not None:
            node.claims -= 1

    def _arrive(self, trial_id: int, node: _Node) -> None:
        node.claims += 1
        node.visits += 1
        self._node_by_trial[trial_id] = node
