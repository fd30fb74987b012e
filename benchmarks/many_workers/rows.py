"""The simulations of the case `cluster`.

A worker is *busy* only while it trains. Its start, a restore, a save and any wait for the driver or
for a trial all count as idle. The first period begins with the call, and so also has the time in
which the run gets its room, its agents and its first trials. A run pays that once, however long it
is, so the second period is given beside the first.
"""

import csv
import gc
from dataclasses import asdict

from benchmarks.many_workers.costs import Costs
from benchmarks.many_workers.simulation import Search, simulate
from benchmarks.many_workers.tally import Tally

_STEADY = [(60, 10), (60, 10)]
"""The seconds of each period, and of a step in that period."""
_GROWING = [(90, 10), (50, 10)]
"""The first groups start with one worker each, and take a while to grow."""
_RISING = [*_STEADY, (20, 3), (10, 2)]
_ROWS = [
    (Search(10_000, "asha"), _RISING),
    (Search(10_000, "none"), _RISING),
    (Search(10_000), _STEADY),
    (Search(5000), _STEADY),
    (Search(4000, "asha", least_of_a_group=1), _GROWING),
    (Search(4000, least_of_a_group=1), _GROWING),
    (Search(400, has_url=False), _STEADY),
]
_WITH_CALLS = Search(800)
_SATURATED = 0.95
"""The load counts as more than the driver can take once the workers are less busy than this."""


def figures_of(period, search):
    """Returns two shares of the time, and three counts for each second."""
    return {
        "workers_busy": period.training_seconds / search.workers / period.seconds,
        "driver_busy": 1 - period.driver_idle_seconds / period.seconds,
        "steps": period.steps / period.seconds,
        "launches": period.launches / period.seconds,
        "checkpoints": period.checkpoints / period.seconds,
    }


def describe(figures):
    return (
        "the workers are {workers_busy:.1%} busy and the driver {driver_busy:.0%}, with "
        "{steps:.0f} steps, {launches:.0f} launches and {checkpoints:.0f} checkpoints a second"
    ).format(**figures)


def _keep(path, row):
    is_new = not path.exists()
    with open(path, "a", newline="") as file:
        writer = csv.DictWriter(file, list(row))
        if is_new:
            writer.writeheader()
        writer.writerow(row)


def _run_row(title, search, loads, costs, results, timer):
    print(f"\n{title}", flush=True)
    gc.collect()  # The last simulation's garbage is no cost of this driver's.
    tally = Tally(loads)
    simulate(search, costs, tally, timer)
    for period in tally.periods:
        figures = figures_of(period, search)
        when = {"from": period.start, "to": period.end, "step": period.step_seconds}
        _keep(results / "many-workers.csv", {"search": title} | when | figures)
        print("  {from:3} to {to:3} s, steps of {step:2} s:".format(**when), describe(figures))
    if loads is _RISING:
        most = max(figures_of(period, search)["steps"] for period in tally.periods)
        is_saturated = figures_of(tally.periods[-1], search)["workers_busy"] < _SATURATED
        verdict = "saturates at" if is_saturated else "is not yet saturated at"
        print(f"  The driver {verdict} {most:.0f} steps a second", flush=True)


def main(results, timer):
    """`results` is the folder that has the measured costs. It gets each row as that is done."""
    costs = Costs.read_from(results / "costs.json")
    print("\nThe costs of virtual workers, as measured on Ray (seconds)")
    for name, seconds in asdict(costs).items():
        print(f"  {name:12}{seconds:.3g}")
    for search, loads in _ROWS:
        _run_row(str(search), search, loads, costs, results, timer)
    costs_of_calls = Costs.read_from(results / "costs-of-calls.json")
    title = f"{_WITH_CALLS}, with no direct connections"
    _run_row(title, _WITH_CALLS, _STEADY, costs_of_calls, results, timer)
