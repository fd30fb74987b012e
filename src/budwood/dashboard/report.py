"""The report: the dashboard's page as one file, with its scripts and all its data inside."""

from __future__ import annotations

import re
from typing import Any

from budwood.dashboard import content
from budwood.results.export import to_json
from budwood.results.run import Run
from budwood.results.selection import Selection
from budwood.results.trial import Trial

_MAX_TRIAL_PAGES = 200
_MAX_FAILED_TRIAL_PAGES = 50
_MAX_METRICS_PER_VIEW = 6
_LOG_CHARACTERS = 10_000
_ASSET_TAG = re.compile(r'<(?:link|script) [^>]*"(?P<name>\w+\.(?:js|css))">(?:</script>)?')
_SECURITY_POLICY = (
    '<meta http-equiv="Content-Security-Policy" content="default-src \'none\'; '
    "script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data: blob:\">"
)


def to_html(run: Run, where: str | None) -> str:
    """Return the report on the trials that pass the filter `where`."""
    plotly = content.plotly_script().read_text("utf-8")
    data = to_json({"where": where or "", "answers": _record_answers(Selection(run, where))})
    escaped_data = data.replace("<", "\\u003c")  # A "</script>" in a value must not end the script.
    prerequisites = {"figures.js": plotly, "app.js": f"const RECORDED = {escaped_data};"}

    def inline_asset(tag: re.Match[str]) -> str:
        name = tag["name"]
        text = (content.STATIC / name).read_text("utf-8")
        if name.endswith(".css"):
            # The style sheet is in the page's head, which is where the policy must be too.
            return f"{_SECURITY_POLICY}<style>{text}</style>"
        if name in prerequisites:
            return f"<script>{prerequisites[name]}</script><script>{text}</script>"
        return f"<script>{text}</script>"

    page = (content.STATIC / "index.html").read_text("utf-8")
    return _ASSET_TAG.sub(inline_asset, page)


def _record_answers(selection: Selection) -> dict[str, Any]:
    """Return the answer to each request that the page can make, by the request's path."""
    overview = content.overview(selection)
    answers = {
        "run": overview,
        "trials": content.table(selection),
        "leaders": content.table(selection, only_leaders=True),
    }
    for name, view in overview["views"].items():
        view["metrics"] = view["metrics"][:_MAX_METRICS_PER_VIEW]
        for metric in view["metrics"] or [None]:
            answers[f"view/{name}/{metric or ''}"] = content.figure(selection, name, metric)
    for trial in _trials_with_a_page(selection):
        answers[f"trial/{trial.id}"] = content.trial_page(selection, trial.id, _LOG_CHARACTERS)
    return answers


def _trials_with_a_page(selection: Selection) -> list[Trial]:
    """Choose the first failed trials, and as many of the best as there is room for."""
    failed = [trial for trial in selection.trials if trial.status == "failed"]
    candidates = failed[:_MAX_FAILED_TRIAL_PAGES] + selection.sorted(None)
    return list(dict.fromkeys(candidates))[:_MAX_TRIAL_PAGES]
