"""Choosing a run's first configurations from the results of related problems."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, zip_longest
from random import Random

from budwood.api.elsewhere.cells import parsed
from budwood.api.elsewhere.matching import SpaceMatcher
from budwood.api.elsewhere.past_result import PastResult
from budwood.core.elsewhere import Guide
from budwood.core.plan import Plan
from budwood.errors import did_you_mean
from budwood.space.distributions import Numeric
from budwood.space.suggested import position_of, rebuild
from budwood.space.tree import Space
from budwood.space.values import ConfigCodec

_MOST_GUIDES = 5
_SHARE_OF_THE_TRIALS = 1 / 3
"""Guides take at most this share of the trials, or of a population, as they may be misleading."""
_GOOD_SHARE = 1 / 3
"""Only this share of a source's results, the best, may become guides."""
_LEAST_DISTANCE = 0.15
"""Two guides differ by at least this share of a parameter's range, as a root mean square. The best
results of one search often lie close together, and would all tell the same."""

Place = dict[str, float | str]
"""For each parameter: a number's place in its range from 0 to 1, or a name for an option."""


def check_parameters(source: list[PastResult], plan: Plan) -> list[str]:
    """Returns a warning if the best result lacks some parameters, and raises if it lacks all."""
    space = plan.space
    best = _best_results(source, plan)[0]
    _, used, lacking = SpaceMatcher(space).nearest(best, Random(0))
    their_names = list(best.parameters or best.other_values)
    if space.parameters and not used:
        names = ", ".join(parameter.name for parameter in space.parameters)
        raise ValueError(
            f"{best.label} has none of the space's parameters ({names}); "
            f"it has: {', '.join(their_names)}"
        )
    if not lacking:
        return []
    unused = [name for name in their_names if name not in used]
    return [
        f"related_results: {best.label} has no value for {', '.join(lacking)}, so that is drawn "
        f"at random.{did_you_mean(lacking[0], unused)}"
    ]


def choose_guides(sources: list[list[PastResult]], plan: Plan) -> tuple[Guide, ...]:
    """Returns the best results that differ from each other. The sources take turns."""
    room = _SHARE_OF_THE_TRIALS * min(plan.trials / plan.repeats, plan.population or math.inf)
    most_guides = math.ceil(min(_MOST_GUIDES, room))
    candidates = zip_longest(*(_candidates(results, plan) for results in sources))
    guides: list[Guide] = []
    places: list[Place] = []
    for guide, place in filter(None, chain.from_iterable(candidates)):
        if all(_distance(place, other) >= _LEAST_DISTANCE for other in places):
            guides.append(guide)
            places.append(place)
        if len(guides) == most_guides:
            break
    if not guides:
        raise ValueError(
            "each result in its best third breaks one of the conditions, so none can be tried. "
            "Leave related_results out"
        )
    return tuple(guides)


def _candidates(results: list[PastResult], plan: Plan) -> Iterator[tuple[Guide, Place]]:
    space = plan.space
    matcher = SpaceMatcher(space)
    for rank, past in enumerate(_best_results(results, plan)):
        # A continued run must make the same guides, whatever its seed.
        config, used, _ = matcher.nearest(past, Random(rank))
        if space.allows(config):
            values = _suggested_values(past, used)
            key = f"related {space.codec.key(config)} {space.codec.key(values)}"
            yield Guide(key, past.label, config, values), _place_of(config, past, space)


def _best_results(results: list[PastResult], plan: Plan) -> list[PastResult]:
    goal = plan.goal

    def loss(past: PastResult) -> float:
        if past.scores.keys() >= set(goal.metrics):
            return goal.loss(tuple(past.scores[metric] for metric in goal.metrics))
        first = goal.objectives[0]
        return first.loss(past.scores[first.metric])

    scored = [past for past in results if past.status and past.scores and loss(past) < math.inf]
    if not scored:
        raise ValueError(f"none of its {len(results)} trials or rows has a finished result")
    return sorted(scored, key=loss)[: math.ceil(_GOOD_SHARE * len(scored))]


def _suggested_values(past: PastResult, used: set[str]) -> dict[str, str]:
    """Returns the values that the space has no use for, as `bw.suggest` may be asked for them."""
    values = {}
    for name, value in (past.parameters or past.other_values).items():
        if name not in used:
            with suppress(ValueError):  # The value is an object, which has no such text.
                values[name] = ConfigCodec().dumps(value if past.suggested else parsed(value))
    return values | {each.name: each.value for each in past.suggested if each.name not in used}


def _place_of(config: dict[str, object], past: PastResult, space: Space) -> Place:
    positions = space.locate(config)
    distributions = {parameter.name: parameter.distribution for parameter in space.parameters}
    if not space.parameters:
        distributions = {each.name: rebuild(each.distribution) for each in past.suggested}
        positions = {
            each.name: position_of(distributions[each.name], each.value) for each in past.suggested
        }
    place: Place = {}
    for name, position in positions.items():
        distribution = distributions[name]
        if isinstance(distribution, Numeric) and position is not None:
            place[name] = distribution.to_unit(position)
        else:
            place[name] = str(position)
    return place or {"result": past.label}


def _distance(one: Place, other: Place) -> float:
    squares = []
    for name in one | other:
        here = one.get(name)
        there = other.get(name)
        if isinstance(here, float) and isinstance(there, float):
            squares.append((here - there) ** 2)
        else:
            squares.append(here != there)
    return math.sqrt(sum(squares) / len(squares))
