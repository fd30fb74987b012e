"""Which configurations have been tried, so that none is repeated and a finite space ends.

The trials form a tree. Its first level is the configuration drawn from the space, and each call
of `bw.suggest` goes one level down. A node counts as a used-up leaf until a trial that stands on
it asks for another value.
"""

from __future__ import annotations

import math
from random import Random
from typing import Any

from budwood.protocol.records import Suggested
from budwood.space.distributions import Choice
from budwood.space.suggested import position_of, rebuild
from budwood.space.tree import Space

_DRAWS = 200


class _Node:
    __slots__ = ("children", "question", "size", "standing", "visits")

    def __init__(self) -> None:
        self.question: tuple[str, str] | None = None
        self.size: float = 0
        self.children: dict[str, _Node] | None = None
        self.standing = 0
        """Unfinished trials that are here. Each has a claim on one free leaf below."""
        self.visits = 0

    def free(self, enough: float = 1) -> float:
        """The number of unclaimed leaves below, counted only until it is `enough`."""
        if self.children is None:
            return 0
        count = self.size - len(self.children) - self.standing
        for child in self.children.values():
            if count >= enough:
                break
            count += child.free(enough - count)
        return max(count, 0)

    def expand(self, name: str, distribution: str) -> dict[str, _Node]:
        if self.children is None or self.question != (name, distribution):
            rebuilt = rebuild(distribution)
            same_name = self.question is not None and self.question[0] == name
            old = (self.children or {}) if same_name else {}
            self.children = {v: n for v, n in old.items() if position_of(rebuilt, v) is not None}
            self.question = name, distribution
            self.size = len(set(rebuilt.options)) if isinstance(rebuilt, Choice) else rebuilt.size
        return self.children


class SeenConfigs:
    def __init__(self, space: Space, open_ended: bool) -> None:
        """With `open_ended`, there is always more to try until `bw.suggest` shows how much."""
        self._space = space
        self._open_ended = open_ended
        self._roots: dict[str, _Node] = {}
        self._where: dict[int, _Node] = {}
        self._passed: list[_Node] = []
        """The roots of a finite space's first configurations, all of which have been tried."""
        self._any_asked = self._may_have_changed = False

    def note_code_change(self) -> None:
        """The code has changed, and only another trial can show what it now asks `bw.suggest`."""
        self._may_have_changed = self._any_asked

    def is_new(self, key: str) -> bool:
        node = None if self._may_have_changed else self._roots.get(key)
        return node is None or node.free() > 0 or (self._open_ended and node.children is None)

    def untried(self, rng: Random) -> dict[str, Any] | None:
        """The first configuration that is new, or for an endless space a random one."""
        space = self._space
        if space.size == math.inf:
            draws = (space.sample(rng) for _ in range(_DRAWS))
            return next((c for c in draws if self.is_new(space.codec.key(c))), None)
        while len(self._passed) < space.size:
            config = space.nth(len(self._passed))
            if (key := space.codec.key(config)) not in self._roots:
                return config
            self._passed.append(self._roots[key])
        if self._may_have_changed or not self._any_asked:
            return space.nth(0) if self._open_ended or self._may_have_changed else None
        by_visits = sorted(range(len(self._passed)), key=lambda index: self._passed[index].visits)
        return next((space.nth(index) for index in by_visits if self._passed[index].free()), None)

    def add(self, trial: int, key: str, answers: tuple[Suggested, ...]) -> None:
        self._may_have_changed = False
        self._arrive(trial, self._roots.setdefault(key, _Node()))
        for suggested in answers:
            self.descend(trial, suggested)

    def is_open(self, trial: int, suggested: Suggested) -> bool:
        """Would this answer lead the trial somewhere that no other has been?"""
        if (node := self._where.get(trial)) is None:
            return True
        child = node.expand(suggested.name, suggested.distribution).get(suggested.value)
        return child is None or child.free() > 0

    def descend(self, trial: int, suggested: Suggested) -> None:
        self._any_asked = True
        if (node := self._where.get(trial)) is None:
            return
        children = node.expand(suggested.name, suggested.distribution)
        self.finish(trial)
        if node.size < math.inf:
            self._arrive(trial, children.setdefault(suggested.value, _Node()))

    def finish(self, trial: int) -> None:
        if (node := self._where.pop(trial, None)) is not None:
            node.standing -= 1

    def _arrive(self, trial: int, node: _Node) -> None:
        node.standing += 1
        node.visits += 1
        self._where[trial] = node
