"""Making up a run with parameter servers from a seed."""

import math
from dataclasses import dataclass, replace
from random import Random

import budwood as bw
from budwood.api.strategy import fit_to_workers, kept_versions
from budwood.protocol.goal import Goal, Objective
from budwood.protocol.hosts import Host
from budwood.protocol.records import Resources
from budwood.tables.row_limits import RowLimits
from simulator.scenario import Faults, Function, Scenario

_HANG_TIMEOUT = 5


@dataclass(frozen=True, kw_only=True)
class Recommender(Function):
    """A function that trains an `Embedding`, with one epoch in each step."""

    strategy: bw.ParameterServer
    records: int
    batch_size: int
    shuffle: bool
    limits: RowLimits
    monitor_every: int | None
    """A monitor scores every so many versions."""
    breaks: bool = False
    """The loop has more steps, and is left by `break` at the end of step `steps`."""

    @property
    def updates_in_a_step(self):
        return math.ceil(self.records / self.batch_size)


@dataclass(frozen=True)
class ServerFaults(Faults):
    """Adds the faults that only runs with parameter servers have."""

    sigterm: float = 0
    """A server is told to end, as by a batch system, and the trial saves first."""
    stall: float = 0
    """The worker is so slow that another takes its job, or it hangs for good."""
    bad_batch: float = 0
    """A batch raises, or gives a gradient of NaN. It would not do so a second time."""


def invent(seed):
    """Returns the scenario of this seed. A value that is listed twice is twice as likely."""
    rng = Random(f"servers {seed}")
    least, most = rng.choice([(1, 1), (1, 1), (1, 3), (1, 4), (2, 3), (3, 3)])
    # With one worker, timing decides nothing, so the run is compared with an unbroken one.
    ordered = most == 1
    function = _function(rng, _strategy(rng, least, most))
    strategy = function.strategy
    trials = rng.choice([1, 1, 1, 3])
    options = {
        "goal": Goal((Objective("loss", "minimize"),), rng.choice(["best", "last"])),
        "schedulers": (bw.ASHA(reduction=2),) if trials > 1 else (),
        "ordered": ordered,
        "trials": trials,
        "parallel": 1 if ordered else rng.randint(1, 2),
        "workers": (least, most),
        "servers": strategy.servers,
        "keep_versions": kept_versions(strategy),
        "hosts": rng.choice([(Host("a", 7),), (Host("a", 4), Host("b", 4))]),
        "resources": Resources(),
        "patience": _HANG_TIMEOUT,
        "step_timeout": 1000,
        "grace": rng.choice([0, 1, 10]),
        "restarts": 10_000,
        "first_failures": math.inf,
    }
    faults = _faults(rng, ordered)
    if len(options["hosts"]) > 1:
        faults = replace(faults, host_loss=rng.choice([0, 0.1]))
    if rng.random() < 0.3:
        faults = replace(faults, sigterm=0.002)
    if rng.random() < 0.3:
        function = replace(function, breaks=True)
    if function.monitor_every and least > 1 and rng.random() < 0.5:
        function = replace(function, strategy=replace(strategy, evaluators=1))
    if strategy.mode == "async" and most > 1 and rng.random() < 0.5:
        # The last batches of a pass never overlap, so several workers need a longer pass.
        function = replace(function, records=50, steps=min(function.steps, 2))
    return Scenario(seed, function, faults, "random", options)


def _strategy(rng, least, most):
    settings = {
        "servers": rng.choice([1, 2, 2, 3]),
        "task_size": rng.choice([None, 5, 8]),
        "save_every": rng.choice([None, None, 2, 3]),
        "batch_retries": 10_000,
        "hang_timeout": _HANG_TIMEOUT,
    }
    if rng.random() < 0.6:
        settings["gradients_per_update"] = rng.choice([None, None, 1, 2])
    else:
        settings["mode"] = "async"
        settings["max_staleness"] = rng.choice([None, None, 0, 1, 3])
    strategy = bw.ParameterServer(**settings)
    return fit_to_workers(strategy, least=least, most=most, most_that_fit=most, is_ordered=False)


def _function(rng, strategy):
    return Recommender(
        style="loop",
        steps=rng.randint(1, 3),
        score_every=1,
        suggests=False,
        mishaps=(),
        checkpoint_every=rng.choice([1, 4]),
        strategy=strategy,
        records=rng.choice([11, 16, 23]),
        batch_size=4,
        shuffle=rng.random() < 0.5,
        limits=RowLimits(
            min_count=rng.choice([1, 1, 2]),
            max_age=rng.choice([None, 1, 3]),
            max_memory=rng.choice([None, None, 560]),
        ),
        monitor_every=rng.choice([None, None, None, 1, 4]),
    )


def _faults(rng, ordered):
    return ServerFaults(
        resize=0 if ordered else rng.choice([0, 0.05]),
        worker_kill=rng.choice([0, 0.01, 0.04]),
        driver_kill=rng.choice([0, 0.005, 0.01]),
        interrupt=rng.choice([0, 0.1, 0.3]),
        duplicate=rng.choice([0, 0.2]),
        damage=rng.choice([0, 0, 0, 0.2]),
        stall=rng.choice([0, 0.05]),
        bad_batch=rng.choice([0, 0.05]),
    )
