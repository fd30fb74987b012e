"""What the workers did, and why trials ended."""

from __future__ import annotations

import re
from collections import Counter

from budwood.protocol.causes import Cause, pause_reason_in
from budwood.results.plots import style
from budwood.results.plots.intervals import Stint, stints_of
from budwood.results.plots.scene import Scene
from budwood.results.plots.style import Figure, Point, axis, text
from budwood.results.trial import Trial

_MOST_STINTS, _MOST_REASONS = 1500, 14
_UNITS = ("hours", 3600), ("minutes", 60), ("seconds", 1)
_COLOURS = style.STATUS_COLOURS | {"killed": style.RED, "left": style.VIOLET}
_MARKS = {"killed": "x", "failed": "x", "left": "triangle-down", "joined": "triangle-up"}
_BY_RANK = re.compile(r"ranked \d+ of \d+ at step (\d+)")
_PARTICULARS = re.compile(r"(?<=trial )\d+|\d*\.\d+(e-?\d+)?")


def _label(scene: Scene, stint: Stint) -> str:
    seconds, attempt = stint.end - stint.start, stint.attempt
    line = f"attempt {attempt.number}, from step {attempt.from_step}: {stint.how}, {seconds:.3g} s"
    return f"{scene.label(stint.trial)}<br><i>{line}</i>"


def timeline(scene: Scene) -> Figure:
    chosen, everything = set(scene.trials), stints_of(scene.selection.run)
    rows = {row: n for n, row in enumerate(sorted({stint.row for stint in everything}))}
    matching = [stint for stint in everything if stint.trial in chosen]
    stints = matching[-_MOST_STINTS:]
    note = f"the last {len(stints):,} of {len(matching):,} attempts" * (stints != matching)
    first, last = (stints[0].start, max(stint.end for stint in stints)) if stints else (0, 1)
    unit, seconds = next(pair for pair in _UNITS if last > 4 * pair[1] or pair[1] == 1)
    height = min(130 + 44 * len(rows), 760)
    width = max(min((height - 100) / max(len(rows), 1) * 0.6, 24), 1)

    def at(stint: Stint, share: float) -> Point:
        time = stint.start + share * (stint.end - stint.start)
        return time / seconds, rows[stint.row], stint.trial.id

    def marks(own: list[Stint], share: float, name: str, colour: str, **marker: object) -> Figure:
        points, labels = [at(s, share) for s in own], [_label(scene, s) for s in own]
        return style.dots(points, labels, name, colour, marker=marker)

    traces, sliver, margin = [], (last - first) / 1200, (last - first) / seconds / 100
    for how, colour in _COLOURS.items():
        own = [stint for stint in stints if stint.how == how]
        shares = (max(1 - sliver / (s.end - s.start or 1), 0.6) for s in own)  # Gaps part them.
        bars = ([at(stint, 0), at(stint, share)] for stint, share in zip(own, shares, strict=True))
        opacity = 0.55 if how in _MARKS else 0.9
        traces.append(style.lines(bars, how, colour, width, opacity=opacity))
        traces.append(marks(own, 0.5, how, colour, opacity=0, size=width))
    for name, symbol in _MARKS.items():
        is_start = name == "joined"
        own = [s for s in stints if (s.member.joined if is_start else s.how == name)]
        looks = {"symbol": symbol, "size": 13, "line": {"width": 1, "color": "white"}}
        traces.append(marks(own, not is_start, name, _COLOURS.get(name, style.VIOLET), **looks))
    has_hosts = len({stint.member.host for stint in everything}) > 1
    names = [f"{kind if has_hosts else kind.split()[-1]} {place}" for kind, place in rows]
    shown = style.evenly(range(len(rows)), 32)
    ticks = {"tickvals": list(shown), "ticktext": [text(names[n]) for n in shown]}
    y = axis(range=[len(rows) - 0.5, -0.5], showgrid=False, ticklabelstandoff=6, **ticks)
    x = axis(f"{unit} of running", range=[first / seconds - margin, last / seconds + margin])
    return style.figure(traces, height, note, xaxis=x, yaxis=y, showlegend=True)


def _kind_of_reason(trial: Trial) -> str:
    """What it has in common with like ones."""
    if trial.reason is None:
        return "ran to its end" if trial.status == "completed" else trial.status
    reason = trial.reason
    if trial._record.cause is Cause.TOO_MANY_PAUSED:
        reason = pause_reason_in(reason)
    if trial._record.cause is Cause.REPLACED:
        return "replaced by a copy of a better member"
    if rung := _BY_RANK.match(reason):
        return f"held back by its rank at step {rung[1]}"
    return _PARTICULARS.sub("…", reason)


def endings(scene: Scene) -> Figure:
    ended = [trial for trial in scene.trials if trial.status not in ("running", "pending")]
    counts: Counter[tuple[str, str]] = Counter(
        (_kind_of_reason(trial), trial.status) for trial in ended
    )
    totals = Counter(_kind_of_reason(trial) for trial in ended)
    reasons = [reason for reason, _ in totals.most_common(_MOST_REASONS)]
    traces = []
    for status, colour in style.STATUS_COLOURS.items():
        places = [n for n, reason in enumerate(reasons) if counts[reason, status]]
        bars = {"type": "bar", "orientation": "h", "name": status, "marker": {"color": colour}}
        traces.append(bars | {"x": [counts[reasons[n], status] for n in places], "y": places})
        traces[-1] |= {"hoverinfo": "x+name"}
    labels = [f"{text(reason, 70)}  <b>{totals[reason]:,}</b>" for reason in reasons]
    ticks = {"tickvals": list(range(len(reasons))), "ticktext": labels, "ticklabelstandoff": 6}
    note = f"the commonest {_MOST_REASONS} of {len(totals)}" * (len(totals) > _MOST_REASONS)
    y = axis(autorange="reversed", showgrid=False, **ticks)
    height = 130 + 30 * len(reasons)
    return style.figure(
        traces,
        height,
        note,
        xaxis=style.counting_axis("trials", max(totals.values(), default=0)),
        yaxis=y,
        barmode="stack",
    )
