"""Making up a run from a seed."""

import math
from dataclasses import dataclass, field, replace
from random import Random

import budwood as bw
from budwood.core.plan import Plan
from budwood.protocol.goal import Constraint, Goal, Objective
from budwood.protocol.hosts import Host
from budwood.protocol.records import Resources
from budwood.schedule.auto import AutoScheduler
from budwood.search.auto import AutoSearcher
from budwood.search.grid import GridSearch
from budwood.search.random import RandomSearch
from budwood.space.tree import Space
from simulator.hosts import NODES


@dataclass(frozen=True)
class Function:
    """How the virtual training function behaves."""

    style: str
    """One of: returns (a score), reports (with no state), loop (bw.steps), by hand (saves)."""
    steps: int
    score_every: int
    suggests: bool
    mishaps: tuple[str, ...]
    """What befalls some of its trials."""
    batches: int = 3
    """In a step of a group."""
    serial: float = 0.2
    """The share of a batch's time that more workers do not shorten."""
    start_seconds: float = 0
    latency: float = 0.01
    checkpoint_every: float = 3

    def step_seconds(self, rng):
        return rng.expovariate(1)

    def batch_seconds(self, workers):
        return 0.3 * (self.serial + (1 - self.serial) / workers)


@dataclass(frozen=True)
class Faults:
    """The chance of each, for every time that it could happen."""

    worker_kill: float = 0
    driver_kill: float = 0
    interrupt: float = 0
    duplicate: float = 0
    damage: float = 0
    resize: float = 0
    host_loss: float = 0
    refusal: float = 0
    """An I/O error, or an exception of the function, keeps a trial from a whole checkpoint."""


@dataclass(frozen=True)
class Scenario:
    seed: int
    function: Function
    faults: Faults
    searcher: str
    options: dict = field(default_factory=dict)

    def plan(self):
        """A new one for each driver, as nothing but the record survives a kill."""
        searchers = {
            "random": RandomSearch,
            "grid": GridSearch,
            "tpe": lambda: bw.TPE(min_trials=4),
        }
        searchers["auto"] = AutoSearcher
        x = bw.uniform(0, 1) if self.searcher in ("tpe", "auto") else bw.uniform(0, 1, step=0.2)
        space = Space({"x": x, "size": bw.choice([1, 2])})
        return Plan(space, searcher=searchers[self.searcher](), seed=self.seed, **self.options)


def _population(rng):
    pbt = bw.PBT(
        population=rng.randint(2, 5),
        interval=rng.randint(1, 3),
        synchronous=rng.random() < 0.5,
        **rng.choice([{}, {}, {"copy_values": False}, {"exploit": False}, {"explore": False}]),
    )
    options = {"population": pbt.population, "interval": pbt.interval, "schedulers": (pbt,)}
    trials = rng.choice([math.inf, math.inf, 8])
    return options | {
        "trials": trials,
        "repeats": 1,
        "max_paused": 32,
        "failures_in_a_row": math.inf,
    }


def _groups(rng, options):
    workers = rng.choice([(1, 3), (1, 4), (2, 3), (2, 2)])
    sizes = {"workers": workers, "measures_growth": options["trials"] > 1 and rng.random() < 0.7}
    fewer = {} if "population" in options else {"trials": min(options["trials"], 5)}
    return sizes | fewer | {"resources": Resources(), "patience": 5, "step_timeout": 1000}


def _warm_start(rng):
    warm = bw.WarmStart(rng.choice(["best", "recent"]), among=rng.choice(["all", "own"]))
    return {"choose_donor": warm.choose}


def _cluster(rng, options):
    if not options["ordered"]:
        return {"hosts": rng.choice([NODES, ()])}
    seats = 4 // options.get("workers", (1, 1))[0]
    fixed = {"resources": Resources(), "parallel": min(options["parallel"], seats)}
    fixed["measures_growth"] = options["trials"] > 1
    return fixed | {"hosts": rng.choice([NODES, ()])}


def _wider_goal(rng, options):
    goal, limit = options["goal"], (Constraint("cost", "<=", 0.3),)
    can_rank = all(isinstance(s, AutoScheduler | bw.ASHA) for s in options["schedulers"])
    if not can_rank or "choose_donor" in options or rng.random() < 0.3:
        return Goal(goal.objectives, goal.score, limit)
    objectives = *goal.objectives, Objective("cost", "minimize")
    return Goal(objectives, goal.score, rng.choice([limit, ()]))


def invent(seed):
    rng = Random(seed)
    ordered = rng.random() < 0.5
    mishaps = ["raises", "diverges", "gives up", "hangs"]
    function = Function(
        style=rng.choice(["returns", "reports", "loop", "loop", "loop", "by hand"]),
        steps=rng.choice([1, 3, 6, 9]),
        score_every=rng.choice([1, 1, 1, 3]),
        suggests=rng.random() < 0.2,
        mishaps=tuple(mishap for mishap in mishaps if rng.random() < 0.3),
    )
    schedulers = [
        (),
        (AutoScheduler(),),
        (bw.ASHA(reduction=2),),
        (bw.ASHA(),),
        (bw.ASHA(), bw.Target(0.25)),
        (bw.Median(min_trials=2), bw.Plateau(2)),
    ]
    direction = rng.choice(["minimize", "minimize", "maximize"])
    options = {
        "goal": Goal((Objective("loss", direction),), rng.choice(["best", "best", "last"])),
        "schedulers": rng.choice(schedulers),
        "ordered": ordered,
        "trials": rng.randint(1, 14),
        "total_steps": rng.choice([math.inf, math.inf, rng.randint(1, 40)]),
        "seconds": math.inf if ordered or rng.random() < 0.8 else rng.uniform(1, 40),
        "max_steps": rng.choice([None, None, None, 4]),
        "repeats": rng.choice([1, 1, 1, 2]),
        "parallel": rng.randint(1, 4),
        "hosts": (Host("a", 4),),
        "resources": rng.choice([Resources(), Resources(), lambda c: Resources(c["size"])]),
        "keep_checkpoints": rng.randint(1, 3),
        "max_paused": rng.choice([0, 2, 32]),
        "step_timeout": 100,
        "grace": rng.choice([0, 1, 10]),
        # An ordered run is compared with an unbroken one, so kills alone must fail no trial.
        "restarts": 10_000 if ordered else rng.randint(0, 3),
        "retries": rng.choice([0, 0, 1]),
        "first_failures": math.inf,
    }
    if function.style in ("loop", "by hand") and rng.random() < 0.6:
        options |= _population(rng) if rng.random() < 0.7 else _warm_start(rng)
    if function.style == "loop" and rng.random() < 0.25:
        function = replace(function, steps=min(function.steps, 6), score_every=1, suggests=False)
        options |= _groups(rng, options)
    faults = Faults(
        resize=0 if ordered else rng.choice([0, 0.02]),
        worker_kill=rng.choice([0, 0.02, 0.1]),
        driver_kill=rng.choice([0, 0.005, 0.02]),
        interrupt=rng.choice([0, 0.01, 0.05]),
        duplicate=rng.choice([0, 0.2]),
        damage=rng.choice([0, 0, 0, 0.2]),
    )
    if rng.random() < 0.4:
        options |= _cluster(rng, options)
        faults = replace(faults, host_loss=rng.choice([0, 0.01, 0.03]))
    searcher = rng.choice(["random", "grid", "tpe"] * 4 + ["auto"])
    if rng.random() < 0.25:
        options["goal"] = _wider_goal(rng, options)
    if "workers" not in options and rng.random() < 0.2:
        faults = replace(faults, refusal=0.3)
    return Scenario(seed, function, faults, searcher, options)
