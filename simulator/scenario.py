"""Making up a run from a seed."""

import math
from dataclasses import dataclass, field, replace
from functools import partial
from random import Random

import budwood as bw
from budwood.core.algorithms import DeferredSuggestions
from budwood.core.interval import Default
from budwood.core.plan import Plan
from budwood.protocol.goal import Constraint, Goal, Objective
from budwood.protocol.hosts import Host
from budwood.protocol.records import Resources
from budwood.schedule.auto import AutoScheduler
from budwood.schedule.halving.by_repeats import HalvingByRepeats
from budwood.schedule.paired import PairedScheduler
from budwood.schedule.repeats import RepeatsTogether
from budwood.search.auto import AutoSearcher
from budwood.search.grid import GridSearch
from budwood.search.random import RandomSearch
from budwood.space.tree import Space
from simulator.hosts import NODES


@dataclass(frozen=True)
class Function:
    """How the virtual training function behaves."""

    style: str
    """How the function gives its results.

    With "returns" it returns a score, and with "reports" it reports steps but has no state. With
    "loop" it has a `bw.steps` loop, and with "by hand" it saves its own checkpoints.
    """
    steps: int
    score_every: int
    """The function reports the objective only every so many steps."""
    suggests: bool
    """The function calls `bw.suggest`."""
    mishaps: tuple[str, ...]
    """What befalls some of the function's trials."""
    unsaved_from: float = math.inf
    """From this step on, the function's checkpoints say that they lack a variable."""
    returns: str | None = None
    """What a loop returns: its "last" scores, scores on "another scale", or nothing."""
    batches: int = 3
    """The number of batches in each step of a group."""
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
    """The chance of each kind of fault, at every point where the fault could happen."""

    worker_kill: float = 0
    driver_kill: float = 0
    interrupt: float = 0
    duplicate: float = 0
    """An event arrives a second time, or a recall arrives late."""
    damage: float = 0
    """The checkpoint that an attempt starts from is damaged."""
    resize: float = 0
    host_loss: float = 0
    refusal: float = 0
    """An I/O error, or an exception of the function, keeps a trial from a whole checkpoint."""

    @classmethod
    def none(cls):
        return cls()


class _DeferredRandomSearch(RandomSearch):
    """Answers late, as the default searcher does, but with nothing slow to compute."""

    def suggest(self, run, count):
        return DeferredSuggestions(lambda: count, super().suggest)


_SEARCHERS = {
    "deferred": _DeferredRandomSearch,
    "random": RandomSearch,
    "grid": GridSearch,
    "tpe": partial(bw.TPE, min_trials=4),
    "auto": AutoSearcher,
}


@dataclass(frozen=True)
class Scenario:
    """One made-up run: its function, its settings and the faults that befall it."""

    seed: int
    function: Function
    faults: Faults
    searcher: str
    """A key of `_SEARCHERS`."""
    options: dict = field(default_factory=dict)
    """More arguments for `Plan`."""

    def plan(self):
        """Returns a new plan. Each driver needs its own, as only the record survives a kill."""
        is_continuous = self.searcher in ("tpe", "auto")
        x = bw.uniform(0, 1) if is_continuous else bw.uniform(0, 1, step=0.2)
        space = Space({"x": x, "size": bw.choice([1, 2])})
        return Plan(space, searcher=_SEARCHERS[self.searcher](), seed=self.seed, **self.options)


def invent(seed):
    """Returns the scenario of this seed. A value that is listed twice is twice as likely."""
    rng = Random(seed)
    ordered = rng.random() < 0.5
    function = _function(rng)
    options = _search_options(rng, ordered)
    if function.style in ("loop", "by hand") and rng.random() < 0.6:
        options |= _population_options(rng) if rng.random() < 0.7 else _warm_start_options(rng)
    if function.style == "loop" and rng.random() < 0.25:
        function = replace(function, steps=min(function.steps, 6), score_every=1, suggests=False)
        options |= _group_options(rng, options)
    faults = _faults(rng, ordered)
    if rng.random() < 0.4:
        options |= _cluster_options(rng, options)
        faults = replace(faults, host_loss=rng.choice([0, 0.01, 0.03]))
    searcher = rng.choice(["random", "grid", "tpe", "deferred", "grid", "tpe"] * 2 + ["auto"])
    if rng.random() < 0.25:
        options["goal"] = _wider_goal(rng, options)
    if "workers" not in options and rng.random() < 0.2:
        faults = replace(faults, refusal=0.3)
    if function.style == "loop" and rng.random() < 0.3:
        function = replace(function, unsaved_from=rng.choice([1, 1, 2]))
    if function.style in ("loop", "reports") and "workers" not in options:
        function = replace(function, returns=rng.choice([None, None, "last", "another scale"]))
    if "population" not in options:
        options |= _noise_options(rng, options)
    is_plain = not (ordered or "population" in options or "workers" in options)
    if is_plain and rng.random() < 0.2:
        function = replace(function, steps=16, checkpoint_every=20)
        options |= _options_for_long_permits(rng)
    return Scenario(seed, function, faults, searcher, options)


def _function(rng):
    mishaps = ["raises", "diverges", "gives up", "hangs"]
    return Function(
        style=rng.choice(["returns", "reports", "loop", "loop", "loop", "by hand"]),
        steps=rng.choice([1, 3, 6, 9]),
        score_every=rng.choice([1, 1, 1, 3]),
        suggests=rng.random() < 0.2,
        mishaps=tuple(mishap for mishap in mishaps if rng.random() < 0.3),
    )


def _faults(rng, ordered):
    return Faults(
        resize=0 if ordered else rng.choice([0, 0.02]),
        worker_kill=rng.choice([0, 0.02, 0.1]),
        driver_kill=rng.choice([0, 0.005, 0.02]),
        interrupt=rng.choice([0, 0.01, 0.05]),
        duplicate=rng.choice([0, 0.2]),
        damage=rng.choice([0, 0, 0, 0.2]),
    )


def _search_options(rng, ordered):
    schedulers = [
        (),
        (AutoScheduler(),),
        (bw.ASHA(reduction=2),),
        (bw.ASHA(),),
        (bw.ASHA(), bw.Target(0.25)),
        (bw.Median(min_trials=2), bw.Plateau(2)),
    ]
    direction = rng.choice(["minimize", "minimize", "maximize"])
    return {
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
        "resources": rng.choice([Resources(), Resources(), _resources_by_size]),
        "keep_checkpoints": rng.randint(1, 3),
        "max_paused": rng.choice([0, 2, 32]),
        "step_timeout": 100,
        "grace": rng.choice([0, 1, 10]),
        # An ordered run is compared with an unbroken one, so kills alone must fail no trial.
        "restarts": 10_000 if ordered else rng.randint(0, 3),
        "retries": rng.choice([0, 0, 1]),
        "first_failures": math.inf,
    }


def _noise_options(rng, options):
    """Returns options for a score that is a mean, be it of steps or of repeats."""
    goal = options["goal"]
    schedulers = options["schedulers"]
    if rng.random() < 0.25:
        goal = Goal(goal.objectives, "mean", goal.constraints)
        schedulers = rng.choice([(PairedScheduler(),), (PairedScheduler(),), (bw.ASHA(),)])
    if options["repeats"] > 1 and len(schedulers) == 1:
        if isinstance(schedulers[0], PairedScheduler):
            schedulers = (RepeatsTogether(schedulers[0]),)
        elif isinstance(schedulers[0], AutoScheduler):
            schedulers = (HalvingByRepeats(),)
    can_confirm = not goal.has_front and "choose_donor" not in options
    confirm = rng.choice([0, 0, 0.3, 0.6]) if can_confirm else 0
    return {"goal": goal, "schedulers": schedulers, "confirm": confirm}


def _options_for_long_permits(rng):
    """Returns options under which most steps of a long trial need no reply."""
    return {
        "schedulers": rng.choice([(), (AutoScheduler(),), (bw.Median(),), (bw.Plateau(4),)]),
        "total_steps": rng.choice([math.inf, rng.randint(60, 100)]),
        "trials": rng.randint(6, 9),
        "repeats": 1,
    }


def _resources_by_size(config):
    return Resources(config["size"])


def _population_options(rng):
    size = rng.randint(2, 5)
    sizes = [{"population": size}, {"population": size}, {}]
    pbt = bw.PBT(
        **rng.choice(sizes),
        **rng.choice([{"interval": rng.randint(1, 3)}, {}]),
        synchronous=rng.random() < 0.5,
        **rng.choice([{}, {}, {"copy_values": False}, {"exploit": False}, {"explore": False}]),
    )
    options = {
        "population": pbt.population,
        "interval": pbt.interval,
        "schedulers": (pbt,),
        "trials": rng.choice([math.inf, math.inf, max(8, pbt.population + 4)]),
        "repeats": 1,
        "max_paused": 32,
        "failures_in_a_row": math.inf,
    }
    if isinstance(pbt.population, Default):  # Such budgets leave room for fewer members.
        options["total_steps"] = rng.choice([math.inf, rng.randint(15, 90)])
    return options


def _warm_start_options(rng):
    warm_start = bw.WarmStart(rng.choice(["best", "recent"]), among=rng.choice(["all", "own"]))
    return {"choose_donor": warm_start.choose}


def _group_options(rng, options):
    group_options = {
        "workers": rng.choice([(1, 3), (1, 4), (2, 3), (2, 2)]),
        "measures_growth": options["trials"] > 1 and rng.random() < 0.7,
        "resources": Resources(),
        "patience": 5,
        "step_timeout": 1000,
    }
    if "population" not in options:  # A group's trial takes many more events to simulate.
        group_options["trials"] = min(options["trials"], 5)
    return group_options


def _cluster_options(rng, options):
    """With no hosts in its plan, a run must reserve its room."""
    cluster_options = {"hosts": rng.choice([NODES, ()])}
    if options["ordered"]:
        # An ordered run takes no turn until it has all its slots, so they must all fit at once.
        least_workers, _ = options.get("workers", (1, 1))
        slots = sum(node.cpus for node in NODES) // least_workers
        cluster_options["resources"] = Resources()
        cluster_options["parallel"] = min(options["parallel"], slots)
        cluster_options["measures_growth"] = options["trials"] > 1
    return cluster_options


def _wider_goal(rng, options):
    """Returns the goal with a constraint, or with a second objective, or with both."""
    goal = options["goal"]
    constraints = (Constraint("cost", "<=", 0.3),)
    schedulers = options["schedulers"]
    can_rank_by_front = all(isinstance(each, AutoScheduler | bw.ASHA) for each in schedulers)
    if not can_rank_by_front or "choose_donor" in options or rng.random() < 0.3:
        return Goal(goal.objectives, goal.score, constraints)
    objectives = (*goal.objectives, Objective("cost", "minimize"))
    return Goal(objectives, goal.score, rng.choice([constraints, ()]))
