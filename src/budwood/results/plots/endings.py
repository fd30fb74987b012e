"""The figure of why trials ended."""

from __future__ import annotations

import re
import textwrap
from collections import Counter

from budwood.protocol.causes import Cause, pause_reason_in
from budwood.results.plots import style
from budwood.results.plots.context import PlotContext
from budwood.results.plots.style import Figure, Trace
from budwood.results.trial import Trial

_MAX_REASONS = 14
_LINE_LENGTH = 32
_RANK_REASON = re.compile(r"ranked \d+ of \d+ at step (?P<step>\d+)")
_TRIAL_IDS_AND_SCORES = re.compile(r"(?<=trial )\d+|\d*\.\d+(e-?\d+)?")


def endings(context: PlotContext) -> Figure:
    """Draw a bar for each common reason, divided by the statuses of the trials that it ended."""
    ended = [trial for trial in context.trials if trial.status not in ("running", "pending")]
    reason_of = {trial: _general_reason(trial) for trial in ended}
    totals = Counter(reason_of.values())
    reasons = [reason for reason, _ in totals.most_common(_MAX_REASONS)]

    traces: list[Trace] = []
    for status, colour in style.STATUS_COLOURS.items():
        counts = Counter(reason_of[trial] for trial in ended if trial.status == status)
        rows = [row for row, reason in enumerate(reasons) if counts[reason]]
        bars = {
            "type": "bar",
            "orientation": "h",
            "name": status,
            "marker": {"color": colour},
            "x": [counts[reasons[row]] for row in rows],
            "y": rows,
            "hoverinfo": "x+name",
        }
        traces.append(bars)

    wrapped = [_lines_of(reason) for reason in reasons]
    labels = [
        f"{'<br>'.join(lines)}  <b>{totals[reason]:,}</b>"
        for reason, lines in zip(reasons, wrapped, strict=True)
    ]
    reason_axis = style.axis(
        autorange="reversed",
        showgrid=False,
        tickvals=list(range(len(reasons))),
        ticktext=labels,
    )
    count_axis = style.counting_axis("trials", max(totals.values(), default=0))
    note = (
        f"the commonest {_MAX_REASONS} of {len(totals)} reasons"
        if len(totals) > _MAX_REASONS
        else ""
    )
    row_pixels = 14 + 16 * max(map(len, wrapped), default=1)
    height = 110 + row_pixels * len(reasons)
    return style.figure(traces, height, note, xaxis=count_axis, yaxis=reason_axis, barmode="stack")


def _lines_of(reason: str) -> list[str]:
    """Wrap a reason, so that its label leaves room for the bar in a narrow window."""
    lines = textwrap.wrap(reason, _LINE_LENGTH, max_lines=3, placeholder="…")
    return [style.label_text(line) for line in lines]


def _general_reason(trial: Trial) -> str:
    """Return the trial's reason without the details that set it apart from similar reasons."""
    reason = trial.reason
    if reason is None:
        return "ran to its end" if trial.status == "completed" else trial.status
    if trial._record.cause is Cause.REPLACED:
        return "replaced by a copy of a better member"
    if trial._record.cause is Cause.TOO_MANY_PAUSED:
        reason = pause_reason_in(reason)
    if (match := _RANK_REASON.search(reason)) is not None:
        return f"held back by its rank at step {match['step']}"
    return _TRIAL_IDS_AND_SCORES.sub("…", reason)
