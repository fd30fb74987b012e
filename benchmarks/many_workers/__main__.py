"""The command `python -m benchmarks.many_workers`, which runs one simulation."""

import argparse
import cProfile
import time
from pathlib import Path

from benchmarks import many_workers
from benchmarks.many_workers.costs import Costs
from benchmarks.many_workers.rows import describe, figures_of
from benchmarks.many_workers.simulation import ALGORITHMS, CORES_OF_A_HOST, Search, simulate
from benchmarks.many_workers.tally import Tally


def parse_arguments():
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.many_workers", description=many_workers.__doc__
    )
    add = parser.add_argument
    add("--workers", type=int, default=200, help=f"a multiple of {CORES_OF_A_HOST}")
    add("--algorithms", choices=ALGORITHMS, default="defaults", help="asha comes with TPE")
    add("--groups", type=int, metavar="LEAST", help="elastic groups of from LEAST to 4 workers")
    add("--through-driver", action="store_true", help="with no checkpoint_url")
    add("--backend", choices=("ray", "mpi"), default="ray", help="only ray reserves its room")
    add("--step", type=float, nargs="+", default=[10, 10], help="its seconds, in each period")
    add("--seconds", type=float, default=30, help="the virtual time of each period")
    add("--costs", type=Path, help="a file of costs that the case cluster has left in its results")
    add("--cpu-time", action="store_true", help="go by CPU time, on a busy machine")
    add("--profile", metavar="FILE", help="write the driver's profile, for pstats")
    options = parser.parse_args()
    if options.workers <= 0 or options.workers % CORES_OF_A_HOST:
        parser.error(f"--workers must be a multiple of {CORES_OF_A_HOST}, the cores of a host")
    return options


def main():
    options = parse_arguments()
    search = Search(
        options.workers,
        options.algorithms,
        options.groups,
        not options.through_driver,
        options.backend,
    )
    if options.costs is None:
        print("With no --costs, the engine and the start of a trial cost nothing.")
        costs = Costs()
    else:
        costs = Costs.read_from(options.costs)
    tally = Tally([(options.seconds, step_seconds) for step_seconds in options.step])
    timer = time.thread_time if options.cpu_time else time.perf_counter
    profiler = cProfile.Profile() if options.profile else None
    simulate(search, costs, tally, timer, profiler)
    if profiler is not None:
        profiler.dump_stats(options.profile)
    for period in tally.periods:
        print(f"{period.start:4g} to {period.end:4g} s: {describe(figures_of(period, search))}")


main()
