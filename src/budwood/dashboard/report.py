"""The dashboard's page with its scripts and all its answers inside, as one file."""

from __future__ import annotations

import re
from typing import Any

from budwood.dashboard import content
from budwood.results.export import to_json
from budwood.results.run import Run
from budwood.results.selection import Selection

_PAGES, _LOG_CHARACTERS, _MOST_METRICS = 200, 10_000, 6
_ASSET = re.compile(r'<(?:link|script) [^>]*"(\w+\.(?:js|css))">(?:</script>)?')
_POLICY = (
    '<meta http-equiv="Content-Security-Policy" content="default-src \'none\'; '
    "script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data: blob:\">"
)


def _answers(selection: Selection) -> dict[str, Any]:
    answers = {"run": content.overview(selection), "trials": content.table(selection)}
    answers["leaders"] = content.table(selection, only_leaders=True)
    for view, facts in answers["run"]["views"].items():
        del facts["metrics"][_MOST_METRICS:]
        for metric in facts["metrics"] or [None]:
            answers[f"view/{view}/{metric or ''}"] = content.figure(selection, view, metric)
    failed = [trial for trial in selection.trials if trial.status == "failed"][: _PAGES // 4]
    for trial in list(dict.fromkeys([*failed, *selection.sorted(None)]))[:_PAGES]:
        answers[f"trial/{trial.id}"] = content.trial(selection, trial.id, _LOG_CHARACTERS)
    return answers


def to_html(run: Run, where: str | None) -> str:
    plotly = content.plotly_script().read_text("utf-8")
    data = to_json({"where": where or "", "answers": _answers(Selection(run, where))})
    needs = {
        "figures.js": plotly,
        "app.js": "const RECORDED = {};".format(data.replace("<", "\\u003c")),
    }

    def inline(match: re.Match[str]) -> str:
        name = match[1]
        text = (content.STATIC / name).read_text("utf-8")
        if name.endswith(".css"):
            return f"{_POLICY}<style>{text}</style>"
        return "".join(f"<script>{part}</script>" for part in (needs.get(name), text) if part)

    return _ASSET.sub(inline, (content.STATIC / "index.html").read_text("utf-8"))
