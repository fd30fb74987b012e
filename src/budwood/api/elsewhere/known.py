"""Turning results of the same problem into trials that count as done."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from hashlib import blake2b
from typing import Any, NamedTuple

from budwood.api.elsewhere.cells import parsed
from budwood.api.elsewhere.matching import SpaceMatcher
from budwood.api.elsewhere.past_result import PastResult
from budwood.core.elsewhere import KnownResult
from budwood.core.plan import Plan
from budwood.protocol.records import Scalar, Suggested
from budwood.space.tree import Space
from budwood.space.values import label_of
from budwood.trial.metrics import OWN_FIELDS, to_metrics
from budwood.trial.notes import to_notes


class KnownResults(NamedTuple):
    """The results that a run takes, and what the user is told of the others."""

    results: list[KnownResult]
    warnings: list[str]
    without_result: int
    """The number of trials or rows that have failed, have not ended, or have no finite score."""


class _Located(NamedTuple):
    """A result that lies in the space."""

    past: PastResult
    source_index: int
    config: dict[str, Any]
    suggested: tuple[Suggested, ...]
    used: set[str]
    """The names of the values that make up the configuration."""


def known_results(sources: list[list[PastResult]], plan: Plan) -> KnownResults:
    """Returns the results of all the sources. A result that several sources have counts once."""
    for source in sources:
        _require_comparable_scores(source, plan)
    total = sum(map(len, sources))
    usable = [
        (source_index, past)
        for source_index, source in enumerate(sources)
        for past in source
        if _has_a_result(past)
    ]
    if not usable:
        raise ValueError(f"none of its {total} trials or rows has a finished result")
    space = plan.space
    matcher = SpaceMatcher(space)
    located = []
    misfits = []
    for source_index, past in usable:
        try:
            located.append(_locate(past, source_index, space, matcher))
        except ValueError as error:
            misfits.append(f"{past.label}: {error}".removesuffix("."))
    if not located:
        raise ValueError(
            f"no result lies in the space. The first is {misfits[0]}. Results of another space "
            "can still be given as related_results"
        )
    _refuse_parameters_beside_the_space(located, matcher)

    warnings = []
    if misfits:
        warnings.append(
            f"known_results: {len(misfits)} of {len(usable)} results are left out, as they do not "
            f"lie in the space. The first is {misfits[0]}"
        )
    times_seen: list[Counter[str]] = [Counter() for _ in sources]
    results: dict[str, KnownResult] = {}
    for each in located:
        result = _known_result(each, space, times_seen[each.source_index])
        results.setdefault(result.key, result)
    return KnownResults(list(results.values()), warnings, total - len(usable))


def _require_comparable_scores(source: list[PastResult], plan: Plan) -> None:
    """Refuse a source that shows signs of having been run on other terms than this call's."""
    for past in source:
        if past.began_from_a_checkpoint:
            raise ValueError(
                f"{past.label} began from a checkpoint, so its score is not that of its "
                "configuration alone. Give these results as related_results"
            )
        if past.scores and past.breaks_a_constraint and not plan.goal.constraints:
            raise ValueError(
                f"{past.label} breaks a constraint, but this call has no constraints=, so that "
                "result could win. Give the constraint, or give these results as related_results"
            )
    # If the source's limit was raised, the trials that it had stopped still have the earlier one.
    longest = max(source, key=lambda past: past.max_steps or 0, default=None)
    if longest and longest.max_steps and plan.max_steps not in (None, longest.max_steps):
        raise ValueError(
            f"{longest.label} had max_steps={longest.max_steps}, but this call has "
            f"max_steps={plan.max_steps}, so their scores cannot be compared. Give the same "
            "max_steps, or give these results as related_results"
        )


def _has_a_result(past: PastResult) -> bool:
    """That a trial was stopped early is a result too, even if the trial has no score."""
    if not past.scores:
        return past.status == "stopped"
    return past.status is not None and all(map(math.isfinite, past.scores.values()))


def _locate(past: PastResult, source_index: int, space: Space, matcher: SpaceMatcher) -> _Located:
    is_space_as_code = not space.parameters
    suggested = past.suggested if past.was_asked_for or is_space_as_code else ()
    if is_space_as_code and not suggested:
        raise ValueError("it does not come from bw.suggest or Optuna, so the call needs a space")
    config, used, _ = matcher.match(past)
    if (broken := space.broken_condition(config)) is not None:
        raise ValueError(f"it breaks the condition {broken}")
    suggested = tuple(each for each in suggested if each.name not in config)
    return _Located(past, source_index, config, suggested, used | {each.name for each in suggested})


def _refuse_parameters_beside_the_space(located: list[_Located], matcher: SpaceMatcher) -> None:
    """A score that also depends on another parameter is not that of its configuration."""
    first_values: dict[str, str] = {}
    for each in located:
        for name, value in _unused(each.past.parameters, each.used).items():
            if matcher.has_column(name):  # It belongs to a branch that this result has not taken.
                continue
            text = label_of(value)
            if first_values.setdefault(name, text) != text:
                raise ValueError(
                    f"its results differ in the parameter {name!r}, which the space does not have. "
                    "Add that to the space, or give them as related_results"
                )


def _unused(values: dict[str, Any], used: set[str]) -> dict[str, Any]:
    return {
        name: value
        for name, value in values.items()
        if parsed(value) is not None and name not in used and name.split(".")[0] not in used
    }


def _known_result(located: _Located, space: Space, times_seen: Counter[str]) -> KnownResult:
    past = located.past
    assert past.status is not None
    other_values = _unused(past.other_values, located.used)
    metrics: dict[str, Scalar] = {}
    if past.scores:
        for name, value in other_values.items():
            if isinstance(value, float) and name not in OWN_FIELDS:
                metrics[name] = value
        metrics = to_metrics(metrics | past.metrics | past.scores, goal=None)
    notes = _unused(past.parameters, located.used) | past.notes
    notes |= {name: value for name, value in other_values.items() if name not in metrics}

    values = sorted((each.name, each.value) for each in located.suggested)
    identity = repr((space.codec.key(located.config), values, sorted(past.scores.items())))
    # Two equal rows of one source are two repeats, and so must have different keys.
    times_seen[identity] += 1
    key = blake2b(f"{identity} {times_seen[identity]}".encode(), digest_size=12).hexdigest()
    try:
        note_texts = _as_notes(notes.items())
    except ValueError as error:
        raise ValueError(f"{past.label}: {error}") from None
    return KnownResult(
        key, past.label, past.status, located.config, located.suggested, metrics, note_texts
    )


def _as_notes(values: Iterable[tuple[str, Any]]) -> dict[str, str]:
    """A value that no note can hold, such as a date, is kept as its text."""
    notes: dict[str, str] = {}
    for name, value in values:
        try:
            notes |= to_notes({name: value}, notes)
        except TypeError:
            notes |= to_notes({name: str(value)}, notes)
    return notes
