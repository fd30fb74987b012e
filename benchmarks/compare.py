"""Running one case for several tools."""

from statistics import median

from benchmarks.launch import Launch


def compare(case, title, tools, rounds):
    """The tools take turns within each round, so that a drift of the machine hits them alike."""
    print(f"\n{title}", flush=True)
    figures = {tool: [] for tool in tools}
    for _ in range(rounds):
        for tool in tools:
            with Launch() as launch:
                figures[tool].append(case(launch, tool))
    for tool, values in figures.items():
        ratios = [value / first for value, first in zip(values, figures[tools[0]], strict=True)]
        spread = f"({min(values):.5g} to {max(values):.5g})"
        ratio = f"{median(ratios):8.3f} x {tools[0]}"
        print(f"  {tool:22}{median(values):10.5g}  {spread:26}{ratio}", flush=True)
