"""A search on 64 virtual workers and the real core: what freed workers save by joining."""

from statistics import mean

import budwood as bw
from budwood.protocol.goal import Goal, Objective
from budwood.protocol.hosts import Host
from simulator.scenario import Faults, Function, Scenario
from simulator.world import World

SEEDS = range(3)


class _SlowFunction(Function):
    """A training function whose batches take a hundred times as long as the simulator's usual."""

    def batch_seconds(self, workers):
        return 100 * super().batch_seconds(workers)


def seconds(workers, serial, seed):
    """Return the virtual seconds of one search. `serial` is the share of a batch that is serial."""
    function = _SlowFunction("loop", 27, 1, False, (), batches=5, serial=serial, start_seconds=10)
    options = {
        "goal": Goal((Objective("loss", "minimize"),), "best"),
        "schedulers": (bw.ASHA(),),
        "trials": 128,
        "hosts": (Host("a", 64),),
        "max_paused": 128,
        "workers": workers,
        "measures_growth": True,
    }
    world = World(Scenario(seed, function, Faults(), "tpe", options), checks=False)
    world.run()
    return world.now


def main():
    print("\nASHA over 128 trials of 27 steps, on 64 virtual workers (minutes)")
    alone = mean(seconds((1, 1), 0, seed) for seed in SEEDS)
    print(f"  one worker a trial{alone / 60:34.1f}")
    for serial in (0.1, 0.5, 1):
        joined = mean(seconds((1, 4), serial, seed) for seed in SEEDS)
        saved = f"{joined / 60:14.1f}  {1 - joined / alone:.0%} saved"
        print(f"  up to 4, with {serial:4.0%} of a batch serial{saved}", flush=True)
