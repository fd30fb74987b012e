"""Running one case for several tools."""

from collections.abc import Callable
from statistics import median
from typing import NamedTuple

from benchmarks.launch import Launch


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

    baseline = comparison.tools[0]
    for tool, values in figures.items():
        ratios = [value / base for value, base in zip(values, figures[baseline], strict=True)]
        spread = f"({min(values):.5g} to {max(values):.5g})"
        ratio = f"{median(ratios):8.3f} x {baseline}"
        print(f"  {tool:22}{median(values):10.5g}  {spread:26}{ratio}", flush=True)
