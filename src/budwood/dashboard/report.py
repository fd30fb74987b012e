"""The report: the dashboard's page as one file, with its scripts and all its data inside."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain, combinations
from typing import Any

from budwood.dashboard import content, wire
from budwood.dashboard.job_page import job_page
from budwood.dashboard.runs_page import runs_figure, runs_page
from budwood.dashboard.trial_page import curve_pages, trial_curves, trial_page
from budwood.results.comparison import name_runs
from budwood.results.contents import RunContents
from budwood.results.plots import parameter_names
from budwood.results.plots.runs import metrics_for
from budwood.results.run import Run
from budwood.results.selection import Selection
from budwood.results.trial import Trial

_BEST_TRIAL_PAGES = 200
_PARAMETERS_IN_PAIRS = 8
_LOG_CHARACTERS = 10_000
_MAX_BYTES_OF_FURTHER_FIGURES = 50_000_000
"""A run may have thousands of metrics. The page says so where a figure is left out."""
_SECURITY_POLICY = (
    '<meta http-equiv="Content-Security-Policy" content="default-src \'none\'; '
    "script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data: blob:\">"
)

_Request = tuple[str, Callable[[], Any]]
"""The path by which the page asks for an answer, and the function that makes the answer."""


def to_html(run: Run, where: str | None, others: Sequence[Run] = ()) -> str:
    """Return the report on the trials that pass the filter `where`, and compare any other runs."""
    plotly = content.plotly_script().read_text("utf-8")
    answers = _record_answers(Selection(run, where), name_runs([run, *others]))
    data = json.dumps({"where": (where or "").strip(), "answers": answers})
    escaped_data = data.replace("<", "\\u003c")  # A "</script>" in a value must not end the script.
    prerequisites = {"figures.js": plotly, "data.js": f"const RECORDED = {escaped_data};"}

    def inline_asset(tag: re.Match[str]) -> str:
        name = tag["name"]
        text = (content.STATIC / name).read_text("utf-8")
        if name.endswith(".css"):
            # The style sheet is in the page's head, which is where the policy must be too.
            return f"{_SECURITY_POLICY}<style>{text}</style>"
        if name in prerequisites:
            return f"<script>{prerequisites[name]}</script><script>{text}</script>"
        return f"<script>{text}</script>"

    return content.ASSET_TAG.sub(inline_asset, content.page_html())


def _record_answers(selection: Selection, runs: dict[str, RunContents]) -> dict[str, str]:
    """Return the JSON that answers each request that the page can make, by the request's path."""
    trials = _trials_with_a_page(selection)
    overview = content.overview(selection)
    overview["runCount"] = len(runs)
    if len(trials) < len(selection.run.trials):
        overview["noteOnPages"] = _note_on_pages(selection, trials)
    answers: dict[str, Any] = {"run": overview}
    for columns in ("main", "all"):
        table = partial(content.table, selection, all_columns=columns == "all")
        answers[f"trials/{columns}"] = table()
        answers[f"leaders/{columns}"] = table(only_leaders=True)
    for name, view in _views_of_one_metric(overview["views"]).items():
        metric = next(iter(view["metrics"]), None)
        answers[f"view/{name}/{metric or ''}"] = content.figure(selection, name, metric)
    if overview["isJob"]:
        answers["job"] = job_page(selection)
    if len(runs) > 1:
        answers["runs"] = runs_page(runs)
    for trial in trials:
        answers[f"trial/{trial.id}"] = trial_page(selection, trial.id, _LOG_CHARACTERS)
    encoded = {path: wire.encode(answer) for path, answer in answers.items()}

    room = _MAX_BYTES_OF_FURTHER_FIGURES
    for path, draw in chain(
        _figures_of_runs(runs), _further_figures(selection, overview["views"], trials)
    ):
        if room <= 0:
            break
        encoded[path] = wire.encode(draw())
        room -= len(encoded[path])
    return encoded


def _views_of_one_metric(views: dict[str, Any]) -> dict[str, Any]:
    """Return the views that the page asks for by their metric alone."""
    return {name: view for name, view in views.items() if name != "pair"}


def _further_figures(
    selection: Selection, views: dict[str, Any], trials: list[Trial]
) -> Iterator[_Request]:
    """Yield the figures that a report holds as far as it has room, the most wanted first."""
    yield from _curves_of(selection, trials[:1])
    for name, view in _views_of_one_metric(views).items():
        for metric in view["metrics"][1:]:
            yield f"view/{name}/{metric}", partial(content.figure, selection, name, metric)
    yield from _curves_of(selection, trials[1:])
    if "pair" in views:
        yield from _figures_of_pairs(selection, views["pair"]["metrics"])


def _figures_of_runs(runs: dict[str, RunContents]) -> Iterator[_Request]:
    if len(runs) > 1:
        for metric in metrics_for(runs) or [""]:
            yield f"runs/figure/{metric}", partial(runs_figure, runs, metric or None)


def _figures_of_pairs(selection: Selection, metrics: list[str]) -> Iterator[_Request]:
    """Yield each pair in one order only, as the page swaps the axes by itself."""
    for x, y in combinations(parameter_names(selection)[:_PARAMETERS_IN_PAIRS], 2):
        for metric in metrics:
            path = f"view/pair/{metric}/{x}/{y}"
            yield path, partial(content.figure, selection, "pair", metric, (x, y))


def _curves_of(selection: Selection, trials: list[Trial]) -> Iterator[_Request]:
    for trial in trials:
        for page in curve_pages(trial):
            path = f"trial/{trial.id}/curves/{page}"
            yield path, partial(trial_curves, selection, trial.id, page)


def _trials_with_a_page(selection: Selection) -> list[Trial]:
    """Choose the run's winner, every failed trial, and the best of the other trials.

    The overview links to the winner even if the winner does not pass the filter.
    """
    winner = [] if selection.run._best is None else [selection.run._best]
    failed = [trial for trial in selection.trials if trial.status == "failed"]
    others = [trial for trial in selection.sorted(None) if trial.status != "failed"]
    return list(dict.fromkeys(winner + failed + others[:_BEST_TRIAL_PAGES]))


def _note_on_pages(selection: Selection, trials: list[Trial]) -> str:
    among = " that pass its filter" if selection.is_filtered else ""
    return (
        f"This report has pages for {len(trials):,} of the run's {len(selection.run.trials):,} "
        f"trials: all the failed trials{among}, and up to {_BEST_TRIAL_PAGES} of the best. "
        "To see any other trial, run budwood dashboard."
    )
