"""Throws faults at real runs, starts each run again until it ends, and counts what is lost."""

import importlib
import multiprocessing
import os
from collections import Counter
from concurrent.futures import FIRST_COMPLETED, ProcessPoolExecutor, wait
from itertools import count

from benchmarks.chaos.audit import HARMS
from benchmarks.chaos.ordeal import FAULTS, Ordeal
from benchmarks.chaos.workloads import WORKLOADS
from benchmarks.search.results import Results

_RUNS_AT_ONCE = 3


def _one_run(results, workload, seed):
    """The number of each fault, and then of each harm. The figures are kept in a file."""

    def compute():
        faults, harms = Ordeal(workload, seed).run()
        return [*(faults[name] for name in FAULTS), *(harms[name] for name in HARMS)]

    figures = results.get("Budwood chaos", (workload, seed), compute).astype(int).tolist()
    return workload, dict(zip((*FAULTS, *HARMS), figures, strict=True))


def _runs(results, budget, workloads):
    """Gives the figures of each run, until the runs have had `budget` faults together."""
    seeds = count()
    faults = 0
    with ProcessPoolExecutor(_RUNS_AT_ONCE, multiprocessing.get_context("fork")) as pool:
        running = set()
        while running or faults < budget:
            while len(running) < _RUNS_AT_ONCE and faults < budget:
                seed = next(seeds)
                running.add(pool.submit(_one_run, results, workloads[seed % len(workloads)], seed))
            done, running = wait(running, return_when=FIRST_COMPLETED)
            for future in done:
                workload, figures = future.result()
                faults += sum(figures[name] for name in FAULTS)
                yield workload, figures


def main(folder, budget, workloads=tuple(WORKLOADS)):
    # Each driver is forked from here, which spares it the seconds that these imports take.
    os.environ["OMP_NUM_THREADS"] = "1"
    for module in ("benchmarks.chaos.groups", "torch._dynamo"):
        importlib.import_module(module)
    totals = Counter()
    by_workload = Counter()
    runs = 0
    for workload, figures in _runs(Results(folder, sources=["**/*.py"]), budget, workloads):
        totals.update(figures)
        by_workload[workload] += sum(figures[name] for name in FAULTS)
        runs += 1
    print(f"\nChaos: {by_workload.total()} faults in {runs} runs")
    for title, names, counts in (
        ("Faults", FAULTS, totals),
        ("Faults by workload", workloads, by_workload),
        ("Harms", HARMS, totals),
    ):
        print(f"  {title}")
        for name in names:
            print(f"    {counts[name]:5} {name}")
    if any(totals[name] for name in HARMS):
        raise SystemExit(1)
