"""The live display on a terminal. Users' text goes in as `Text`, so it is never read as markup."""

from __future__ import annotations

from rich.console import Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from budwood import terminal
from budwood.driver.progress import SAVING, Lines
from budwood.driver.status import STATUS_COLOURS, Status
from budwood.protocol.commands import Announce
from budwood.protocol.records import TrialRecord

_REDRAW_EVERY = 0.2
_LEADERS, _RUNNING = 5, 8


class Display(Lines):
    def __init__(self, status: Status) -> None:
        super().__init__(status)
        self._live = Live(auto_refresh=False)
        self._drawn = 0.0
        self._notice: Text | None = None

    def _show(self, news: Announce, line: str) -> None:
        if news.what == "fail" or self._status.single:
            self.say(line)

    def say(self, text: str) -> None:
        self._live.console.print(Text(terminal.lines(text)), soft_wrap=True)

    def warn(self, text: str) -> None:
        self.say(f"budwood: {text}")

    def interrupted(self) -> None:
        self._notice, self._drawn = Text(SAVING, "bold yellow"), 0

    def _show_status(self, now: float) -> None:
        if now >= self._drawn + _REDRAW_EVERY:
            self._drawn = now
            self._live.start()
            self._live.update(self._render(now), refresh=True)

    def close(self) -> None:
        if self._live.is_started:
            self._live.update(self._table(self._status.leaders(_LEADERS)))
            self._live.stop()

    def _render(self, now: float) -> RenderableType:
        status = self._status
        header = Table.grid(padding=(0, 1))
        header.add_row(
            ProgressBar(1, status.state.share_spent(True), width=20), Text(status.line(now))
        )
        leaders = status.leaders(_LEADERS)
        running = [t for _, t in sorted(status.state.seated.items()) if t not in leaders]
        return Group(self._table(leaders, running[:_RUNNING]), self._notice or header)

    def _table(self, *groups: list[TrialRecord]) -> RenderableType:
        status = self._status
        if status.single:
            return Group()
        table = Table(box=None, header_style="dim", pad_edge=False, expand=True)
        for title in ("trial", "status", "steps", "score"):
            table.add_column(title, justify="right" if title in ("trial", "steps") else "left")
        table.add_column("configuration", no_wrap=True, overflow="ellipsis", ratio=1)
        for style, group in zip(("", "dim"), groups, strict=False):
            for trial in group:
                state = Text(trial.status, STATUS_COLOURS.get(trial.status, ""))
                score = Text(terminal.one_line(status.score(trial)))
                config = Text(terminal.one_line(status.config(trial)[1:-1]))
                table.add_row(str(trial.id), state, str(trial.step), score, config, style=style)
        return table
