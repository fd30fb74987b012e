"""The live display on a terminal. Users' text goes in as `Text`, so it is never read as markup."""

from __future__ import annotations

from collections.abc import Sequence

from rich.console import Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from budwood import terminal
from budwood.core.budgets import share_spent
from budwood.driver.progress import SAVING, Lines
from budwood.driver.status import STATUS_COLOURS, RunStatus
from budwood.protocol.commands import Announce
from budwood.protocol.records import TrialRecord

_SECONDS_BETWEEN_REDRAWS = 0.2
_BEST_TRIALS_SHOWN = 5
_RUNNING_TRIALS_SHOWN = 8


class Display(Lines):
    """Redraws a table of the best and the running trials, above a progress bar."""

    def __init__(self, status: RunStatus) -> None:
        super().__init__(status)
        self._live = Live(auto_refresh=False)
        self._redraw_at = 0.0
        self._notice: Text | None = None
        """A message that takes the place of the progress bar."""

    def _show(self, news: Announce, line: str) -> None:
        """The table shows how trials do, so only a failure needs a line. A job has no table."""
        if news.what == "fail" or self._status.is_job:
            self.say(line)

    def say(self, text: str) -> None:
        self._live.console.print(Text(terminal.lines(text)), soft_wrap=True)

    def warn(self, text: str) -> None:
        self.say(f"budwood: {text}")

    def interrupted(self) -> None:
        self._notice = Text(SAVING, "bold yellow")
        self._redraw_at = 0

    def _show_status(self, now: float) -> None:
        if now >= self._redraw_at:
            self._redraw_at = now + _SECONDS_BETWEEN_REDRAWS
            self._live.start()
            self._live.update(self._render(now), refresh=True)

    def close(self) -> None:
        if self._live.is_started:
            self._live.update(self._table(self._status.best_trials(_BEST_TRIALS_SHOWN)))
            self._live.stop()

    def _render(self, now: float) -> RenderableType:
        best = self._status.best_trials(_BEST_TRIALS_SHOWN)
        running = [trial for _, trial in sorted(self._state.allocated.items()) if trial not in best]
        table = self._table(best, running[:_RUNNING_TRIALS_SHOWN])
        return Group(table, self._notice or self._progress_bar(now))

    def _progress_bar(self, now: float) -> RenderableType:
        bar = ProgressBar(total=1, completed=share_spent(self._state, counts_time=True), width=20)
        row = Table.grid(padding=(0, 1))
        row.add_row(bar, Text(self._status.line(now)))
        return row

    def _table(
        self, best: Sequence[TrialRecord], running: Sequence[TrialRecord] = ()
    ) -> RenderableType:
        if self._status.is_job:
            return Group()
        table = Table(box=None, header_style="dim", pad_edge=False, expand=True)
        table.add_column("trial", justify="right")
        table.add_column("status")
        table.add_column("steps", justify="right")
        table.add_column("score")
        table.add_column("configuration", no_wrap=True, overflow="ellipsis", ratio=1)
        for trial in best:
            table.add_row(*self._cells(trial))
        for trial in running:
            table.add_row(*self._cells(trial), style="dim")
        return table

    def _cells(self, trial: TrialRecord) -> list[RenderableType]:
        config_without_braces = self._status.config(trial)[1:-1]
        return [
            str(trial.id),
            Text(trial.status, STATUS_COLOURS.get(trial.status, "")),
            str(trial.step),
            Text(terminal.one_line(self._status.score(trial))),
            Text(terminal.one_line(config_without_braces)),
        ]
