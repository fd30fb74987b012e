"""Running cases for several tools."""

import csv
import traceback
from collections.abc import Callable
from datetime import datetime
from statistics import median
from typing import NamedTuple

from benchmarks.launch import ROOT, Launch


class Comparison(NamedTuple):
    """A case that gives one figure for each tool. The first tool is the baseline of the ratios."""

    measure: Callable[[Launch, str], float | tuple[float, ...]]
    """Runs the named tool once, and returns its figure, followed by any further figures."""
    title: str
    tools: list[str]
    further_titles: tuple[str, ...] = ()
    """The titles of the further figures, which get no ratios."""
    most_rounds: int | None = None
    """A long case is left out of the rounds after this many."""

    @property
    def name(self):
        """The case's name on the command line."""
        return self.measure.__name__

    @property
    def titles(self):
        return (self.title, *self.further_titles)


def compare(comparisons, rounds, log_path=None):
    """Print each tool's median figure, its range, and its ratio to the baseline.

    The cases and the tools take turns within each round, so that a drift of the machine hits them
    alike. Each figure is added at once to the CSV file `log_path`. A tool that fails gets no
    figure, and the command ends with an error once the others have theirs.
    """
    measured = {case.name: {tool: [] for tool in case.tools} for case in comparisons}
    failures = []
    for round_number in range(1, rounds + 1):
        for case in comparisons:
            if round_number > (case.most_rounds or rounds):
                continue
            for tool in list(measured[case.name]):
                try:
                    figures = _measure(case, tool)
                except Exception:
                    traceback.print_exc()
                    failures.append(f"{case.name} for {tool}")
                    del measured[case.name][tool]
                    continue
                measured[case.name][tool].append(figures)
                shown = ", ".join(f"{figure:.5g}" for figure in figures)
                print(f"Round {round_number}, {case.name}, {tool}: {shown}", flush=True)
                if log_path is not None:
                    _log(log_path, case, tool, round_number, figures)
    for case in comparisons:
        _print_tables(case, measured[case.name])
    if failures:
        raise SystemExit(f"These failed, with the errors above: {'; '.join(failures)}")


def compare_checkouts(comparison, rounds, other_checkout):
    """Measure only Budwood: that of this checkout, with that of the other as the baseline."""
    checkouts = {"the other checkout": other_checkout, "this checkout": ROOT}
    measured = {name: [] for name in checkouts}
    order = list(checkouts)
    for _ in range(rounds):
        for name in order:
            measured[name].append(_measure(comparison, comparison.tools[0], checkouts[name]))
        order.reverse()  # Neither checkout should always run on the heels of the other.
    _print_tables(comparison, measured)


def _measure(comparison, tool, checkout=ROOT):
    """Run a tool once, and return a figure for each of the comparison's titles."""
    with Launch(checkout) as launch:
        figures = comparison.measure(launch, tool)
    return figures if comparison.further_titles else (figures,)


def _log(path, comparison, tool, round_number, figures):
    path.parent.mkdir(parents=True, exist_ok=True)
    now = datetime.now().isoformat(timespec="seconds")
    with path.open("a", newline="") as file:
        writer = csv.writer(file)
        if file.tell() == 0:
            writer.writerow(["time", "case", "round", "tool", "title", "figure"])
        for title, figure in zip(comparison.titles, figures, strict=True):
            writer.writerow([now, comparison.name, round_number, tool, title, figure])


def _print_tables(comparison, measured):
    """`measured` has, for each tool, the figures of each round."""
    baseline = next(iter(measured), None)
    for column, title in enumerate(comparison.titles):
        print(f"\n{title}")
        for tool, rounds in measured.items():
            values = [figures[column] for figures in rounds]
            spread = f"({min(values):.5g} to {max(values):.5g})"
            line = f"  {tool:22}{median(values):10.5g}  {spread:26}"
            if column == 0:
                pairs = zip(values, measured[baseline], strict=True)
                line += f"{median(value / base[0] for value, base in pairs):8.3f} x {baseline}"
            print(line.rstrip(), flush=True)
