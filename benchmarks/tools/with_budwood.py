import gc
import sys
import time

import budwood as bw
from benchmarks import work

SPACE = {name: bw.uniform(0, 1) for name in work.FOUR}


def tune(fn, space=SPACE, **options):
    defaults = {"minimize": "loss", "searcher": "random", "scheduler": None, "parallel": 2}
    return bw.tune(fn, space, path=f"{work.FOLDER}/run", quiet=True, **defaults | options)


def one():
    tune(lambda config: 0.0, trials=1)


def empty(backend="local"):
    if backend == "ray":
        work.join_ray()
    tune(lambda config: work.stamp(), trials=work.EMPTY_TRIALS, backend=backend)


def costs():
    """On Ray: the seconds of a round trip to the driver, and the driver's processor time for it."""
    marks = []

    class Asks(bw.Scheduler):
        def after_step(self, run, trial):
            marks.append((time.perf_counter(), time.process_time()))

    def fn(config):
        for _ in range(2000):
            bw.report(loss=0)

    tune(fn, trials=1, scheduler=Asks(), backend="ray")
    for first, last in zip(marks[0], marks[-1], strict=True):
        print((last - first) / (len(marks) - 1))


def reports(rule="asha"):
    def fn(config):
        for _ in range(work.REPORTS):
            bw.report(loss=work.stamp())

    tune(fn, trials=work.REPORTING_TRIALS, scheduler=rule)


def memory():
    tune(lambda config: work.hold(), trials=2)


def restart():
    tune(lambda config: work.nap(), trials=10_000)


def suggestion(history=work.HISTORY):
    """Timed inside a real run, so with taking in the trial that has just ended."""

    class Timed(bw.TPE):
        def suggest(self, run, count):
            began = time.perf_counter()
            suggestions = super().suggest(run, count)
            if len(run.trials) >= int(history):
                print(time.perf_counter() - began)
            return suggestions

    space = {name: bw.uniform(0, 1) for name in work.EIGHT}
    tune(lambda c: work.bowl(c.values()), space, trials=int(history) + 100, searcher=Timed())


def fashion():
    space = {"setting": bw.grid(work.FASHION)}
    args = {"data": work.fashion_data()}
    tune(lambda config, data: -work.fashion(config["setting"], data), space, args=args)


def race(seed):
    from benchmarks import small_net

    def fn(config, data):
        model, optimizer = small_net.make(config)
        for _ in bw.steps(small_net.STEPS, model=model, optimizer=optimizer):
            bw.report(loss=-work.note_accuracy(small_net.step(model, optimizer, data)))

    options = {"searcher": "auto", "scheduler": "auto", "seconds": 3600, "seed": int(seed)}
    tune(fn, small_net.space(bw), args={"data": work.fashion_data()}, **options)


def decisions(kind):
    """The driver's seconds for each event of a default search, with the count of trials so far.

    Each garbage collection is timed too, as it may fall between events.
    """
    from budwood.core.machine import Core

    handle, count = Core.handle, int(kind.split()[0])

    def timed(self, event, now):
        nonlocal during
        began = time.perf_counter()
        commands = handle(self, event, now)
        during = len(marks)
        print(len(self.state.trials), time.perf_counter() - began)
        return commands

    def fn(config):
        loss, other = work.bowl(config.values()), work.bowl(1 - x for x in config.values())
        for step in bw.steps(27, state={}) if "steps" in kind else [0]:
            bw.report(loss=loss * (1 + 1 / (step + 1)), other=other)

    import numpy.random  # Its import would count as a decision.

    Core.handle, marks, during = timed, [], 0
    gc.callbacks.append(lambda *_: marks.append(time.perf_counter()))
    space = {name: bw.uniform(0, 1) for name in work.EIGHT}
    options = {"minimize": ["loss", "other"] if "objectives" in kind else "loss", "parallel": 1}
    tune(fn, space, trials=count, searcher="auto", scheduler="auto", **options)
    with open(f"{work.FOLDER}/collection", "w") as file:
        print(max(numpy.diff(marks[:during])[::2]), file=file)


def population():
    def fn(config):
        weights = work.population_state()
        for _ in bw.steps(work.ROUNDS, weights=weights):
            bw.report(loss=work.population_step(weights, config))

    run = tune(fn, scheduler=bw.PBT(population=work.MEMBERS, interval=1, synchronous=True))
    assert sum(len(trial.history) for trial in run.trials) == work.MEMBERS * work.ROUNDS


def scale(searcher, trials):
    began = time.perf_counter()
    tune(lambda config: work.bowl(config.values()), trials=int(trials), searcher=searcher)
    print((time.perf_counter() - began) / int(trials))
    with open("/proc/self/status") as status:
        print(next(line for line in status if line.startswith("VmHWM")).split()[1])


globals()[sys.argv[1]](*sys.argv[2:])
