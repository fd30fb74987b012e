"""Running one case for several tools."""

from collections.abc import Callable
from statistics import median
from typing import NamedTuple

from benchmarks.launch import ROOT, Launch


class Comparison(NamedTuple):
    """A case that gives one figure for each tool. The first tool is the baseline of the ratios."""

    measure: Callable[[Launch, str], float]
    """Runs the named tool once, and returns its figure."""
    title: str
    tools: list[str]

    @property
    def name(self):
        """The case's name on the command line."""
        return self.measure.__name__


def compare(comparison, rounds):
    """Print each tool's median figure, its range, and its ratio to the baseline.

    The tools take turns within each round, so that a drift of the machine hits them alike.
    """
    print(f"\n{comparison.title}", flush=True)
    figures = {tool: [] for tool in comparison.tools}
    for _ in range(rounds):
        for tool in comparison.tools:
            with Launch() as launch:
                figures[tool].append(comparison.measure(launch, tool))
    _print_figures(figures)


def compare_checkouts(comparison, rounds, other_checkout):
    """Measure only Budwood: that of this checkout, with that of the other as the baseline."""
    print(f"\n{comparison.title}", flush=True)
    checkouts = {"the other checkout": other_checkout, "this checkout": ROOT}
    figures = {name: [] for name in checkouts}
    order = list(checkouts)
    for _ in range(rounds):
        for name in order:
            with Launch(checkouts[name]) as launch:
                figures[name].append(comparison.measure(launch, comparison.tools[0]))
        order.reverse()  # Neither checkout should always run on the heels of the other.
    _print_figures(figures)


def _print_figures(figures):
    baseline = next(iter(figures))
    for tool, values in figures.items():
        ratios = [value / base for value, base in zip(values, figures[baseline], strict=True)]
        spread = f"({min(values):.5g} to {max(values):.5g})"
        ratio = f"{median(ratios):8.3f} x {baseline}"
        print(f"  {tool:22}{median(values):10.5g}  {spread:26}{ratio}", flush=True)
