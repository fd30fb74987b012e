"""Checking `known_results` and `related_results`, and adding them to a run's plan."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from budwood.api.elsewhere.known import known_results
from budwood.api.elsewhere.related import check_parameters, choose_guides
from budwood.api.elsewhere.sources import list_sources, read_source
from budwood.api.options import Options
from budwood.core.plan import Plan
from budwood.errors import about_argument
from budwood.results.run import Run


class PlanWithResults(NamedTuple):
    """A plan that has the results from elsewhere, and what to tell the user about them."""

    plan: Plan
    notes: list[str]
    warnings: list[str]


def with_results_from_elsewhere(plan: Plan, options: Options, run_folder: Path) -> PlanWithResults:
    notes: list[str] = []
    warnings: list[str] = []
    if sources := list_sources(options.known_results):
        with _about("known_results", sources, run_folder):
            _require_comparable_trials(plan, options)
            read = [read_source(source, plan.goal, is_same_problem=True) for source in sources]
            known = known_results(read, plan)
            _require_room_beside(len(known.results), plan)
        plan = replace(plan, known_results=tuple(known.results))
        warnings += known.warnings
        notes.append(f"Known results that count as trials: {len(known.results)}.")
        if known.without_result:
            notes[-1] += f" Another {known.without_result} have no finished result."

    if sources := list_sources(options.related_results):
        with _about("related_results", sources, run_folder):
            read = [read_source(source, plan.goal, is_same_problem=False) for source in sources]
            for results in read:
                warnings += check_parameters(results, plan)
            plan = replace(plan, guides=choose_guides(read, plan))
        notes.append(f"Configurations to try from related results: {len(plan.guides)}.")
    return PlanWithResults(plan, notes, warnings)


@contextmanager
def _about(argument: str, sources: list[Any], run_folder: Path) -> Iterator[None]:
    """Refuse the run itself as a source, and put the argument's name before any error."""
    try:
        for source in sources:
            path = source.path if isinstance(source, Run) else source
            is_path = isinstance(path, str | os.PathLike)
            if is_path and Path(path).expanduser().resolve() == run_folder.resolve():
                raise ValueError("it is this very run. The same path alone continues a run")
        yield
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise about_argument(argument, kind(f"{argument}: {error}")) from None


def _require_comparable_trials(plan: Plan, options: Options) -> None:
    if plan.population or options.warm_start is not None:
        raise ValueError(
            "known results have no checkpoints, which a population and a warm start build on. "
            "Give them as related_results"
        )


def _require_room_beside(count: int, plan: Plan) -> None:
    if plan.search_trials <= count + len(plan.first) - bool(plan.first):
        enough = math.ceil((count + plan.trials) / (1 - plan.confirm))
        raise ValueError(
            f"its {count} results count towards trials={plan.trials}, which leaves too few for "
            f"the search. For {plan.trials} new trials, give trials={enough}"
        )
