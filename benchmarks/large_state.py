"""A job with 1 GB of state, whose steps take a second and always improve its score."""

import json
from statistics import median

from benchmarks.launch import Launch

TOOLS = ("budwood", "torch.save", "async_save")
_COLUMNS = {
    "waited": "waits (%)",
    "waited with the last": "with the last save (%)",
    "written": "written (GB)",
    "unbroken": "peak, unbroken (MB)",
    "restored": "peak of a restore (MB)",
}


def _measure(tool, frozen):
    with Launch() as launch:
        for phase in ("unbroken", "restored"):
            launch.start("tools.large_state", tool, phase, frozen)
            launch.finish()
        return json.loads(launch.lines("unbroken")[0]) | json.loads(launch.lines("restored")[0])


def main(rounds):
    for frozen in (0, 0.9):
        print(f"\n1 GB of state, of which {frozen:.0%} is frozen", flush=True)
        figures = {tool: [] for tool in TOOLS}
        for _ in range(rounds):
            for tool in TOOLS:
                figures[tool].append(_measure(tool, frozen))
        print(" " * 14 + "".join(f"{title:>24}" for title in _COLUMNS.values()))
        for tool, results in figures.items():
            medians = (median(result[name] for result in results) for name in _COLUMNS)
            print(f"  {tool:12}" + "".join(f"{value:24.1f}" for value in medians), flush=True)
