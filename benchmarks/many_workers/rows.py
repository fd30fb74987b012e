"""The simulations of the case `cluster`."""

from benchmarks.many_workers.simulation import Search, simulate
from benchmarks.many_workers.tally import Tally


def describe(period, search):
    workers_busy = period.training_seconds / search.workers / period.seconds
    driver_busy = 1 - period.driver_idle_seconds / period.seconds
    return (
        f"the workers are {workers_busy:.1%} busy and the driver {driver_busy:.0%}, with "
        f"{period.steps / period.seconds:.0f} steps, {period.launches / period.seconds:.0f} "
        f"launches and {period.checkpoints / period.seconds:.0f} checkpoints a second"
    )


def main(costs):
    for search in (Search(10_000), Search(10_000, "asha"), Search(4000, least_of_a_group=4)):
        tally = Tally([(100, 10), (100, 10)])
        simulate(search, costs, tally)
        print(f"  {search}: {describe(tally.periods[-1], search)}", flush=True)
