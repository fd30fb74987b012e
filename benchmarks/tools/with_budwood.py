"""The cases of `benchmarks.overhead` and `benchmarks.search.timed`, written for Budwood."""

import gc
import random
import sys
import time

import budwood as bw
from benchmarks import work

SPACE = {name: bw.uniform(0, 1) for name in work.FOUR_PARAMETERS}


def tune(fn, space=SPACE, **options):
    defaults = {"minimize": "loss", "searcher": "random", "scheduler": None, "parallel": 2}
    return bw.tune(fn, space, path=f"{work.FOLDER}/run", quiet=True, **defaults | options)


def one():
    tune(lambda config: 0.0, trials=1)


def empty(backend="local", searcher="random"):
    if backend == "ray":
        work.join_ray()
    tune(lambda config: work.stamp(), trials=work.EMPTY_TRIALS, backend=backend, searcher=searcher)


def costs():
    """Print the seconds of a round trip to the driver on Ray, and the driver's CPU seconds."""
    marks = []

    class Timer(bw.Scheduler):
        """Notes the clocks at each report, which waits for this scheduler's decision."""

        def after_step(self, run, trial):
            marks.append((time.perf_counter(), time.process_time()))

    def fn(config):
        for _ in range(2000):
            bw.report(loss=0)

    tune(fn, trials=1, scheduler=Timer(), backend="ray")
    for first, last in zip(marks[0], marks[-1], strict=True):
        print((last - first) / (len(marks) - 1))


def reports(rule="asha"):
    def fn(config):
        for _ in range(work.REPORTS):
            bw.report(loss=work.stamp())

    tune(fn, trials=work.REPORTING_TRIALS, scheduler=rule)


def noisy_reports(rule="asha"):
    def fn(config):
        for loss in work.noisy_curve(config["curve"]):
            bw.report(loss=loss)

    tune(fn, {"curve": bw.grid(range(work.REPORTING_TRIALS))}, scheduler=rule)


def memory():
    tune(lambda config: work.hold(), trials=2)


def restart():
    tune(lambda config: work.nap(), trials=10_000)


def suggestion(history=work.HISTORY):
    """Print the seconds of suggestions in a real run, which include taking in the last result."""

    class TimedTPE(bw.TPE):
        """Times each suggestion after the first `history` trials."""

        def suggest(self, run, count):
            began = time.perf_counter()
            suggestions = super().suggest(run, count)
            if len(run.trials) >= int(history):
                print(time.perf_counter() - began)
            return suggestions

    space = {name: bw.uniform(0, 1) for name in work.EIGHT_PARAMETERS}
    trials = int(history) + 100
    tune(lambda config: work.bowl(config.values()), space, trials=trials, searcher=TimedTPE())


def fashion():
    space = {"setting": bw.grid(work.FASHION)}
    args = {"data": work.fashion_data()}
    tune(lambda config, data: -work.fashion(config["setting"], data), space, args=args)


def race(seed):
    from benchmarks import small_net

    def fn(config, data):
        model, optimizer = small_net.make(config)
        for _ in bw.steps(small_net.STEPS, model=model, optimizer=optimizer):
            accuracy = work.note_accuracy(small_net.step(model, optimizer, data))
            bw.report(loss=-accuracy)

    options = {"searcher": "auto", "scheduler": "auto", "seconds": 3600, "seed": int(seed)}
    tune(fn, small_net.space(bw), args={"data": work.fashion_data()}, **options)


def decisions(kind):
    """Print the count of trials and the driver's seconds, for each event of a default search.

    `kind` begins with the number of trials, and may have the words "steps" and "objectives". Each
    garbage collection is timed too, as it may fall between events.
    """
    import numpy.random  # Importing this later would count as a decision.

    from budwood.core.machine import Core

    trial_count = int(kind.split()[0])
    handle = Core.handle
    gc_times = []  # Each collection adds its start and its end.
    gc_times_in_run = 0

    def timed_handle(self, event, now):
        nonlocal gc_times_in_run
        began = time.perf_counter()
        commands = handle(self, event, now)
        gc_times_in_run = len(gc_times)
        print(len(self.state.trials), time.perf_counter() - began)
        return commands

    def fn(config):
        loss = work.bowl(config.values())
        other = work.bowl(1 - value for value in config.values())
        steps = bw.steps(27, state={}) if "steps" in kind else [0]
        for step in steps:
            bw.report(loss=loss * (1 + 1 / (step + 1)), other=other)

    Core.handle = timed_handle
    gc.callbacks.append(lambda *_: gc_times.append(time.perf_counter()))
    space = {name: bw.uniform(0, 1) for name in work.EIGHT_PARAMETERS}
    options = {"minimize": ["loss", "other"] if "objectives" in kind else "loss", "parallel": 1}
    tune(fn, space, trials=trial_count, searcher="auto", scheduler="auto", **options)
    gc_seconds = numpy.diff(gc_times[:gc_times_in_run])[::2]
    with open(f"{work.FOLDER}/collection", "w") as file:
        print(max(gc_seconds), file=file)


def waiting(workers, step_seconds, steps, seconds):
    """Print when each step of a default search began and ended. A step only sleeps."""

    def fn(config):
        loss = work.bowl(config.values())
        for step in bw.steps(int(steps), state={}) if steps != "1" else [0]:
            began = time.monotonic()
            # Trials of exactly one length would end together, as real ones do not.
            time.sleep(float(step_seconds) * random.uniform(1, 1.2))
            with open(f"{work.FOLDER}/steps", "a") as file:
                print(began, time.monotonic(), file=file)
            bw.report(loss=loss * (1 + 1 / (step + 1)))

    space = {name: bw.uniform(0, 1) for name in work.EIGHT_PARAMETERS}
    options = {"parallel": int(workers), "cpus": 1 / int(workers), "seconds": float(seconds)}
    tune(fn, space, searcher="auto", scheduler="auto", **options)


def population():
    def fn(config):
        weights = work.population_state()
        for _ in bw.steps(work.ROUNDS, weights=weights):
            bw.report(loss=work.population_step(weights, config))

    run = tune(fn, scheduler=bw.PBT(population=work.MEMBERS, interval=1, synchronous=True))
    assert sum(len(trial.history) for trial in run.trials) == work.MEMBERS * work.ROUNDS


def scale(searcher, trials):
    """Print the seconds for each trial, and the driver's peak memory in KiB."""
    began = time.perf_counter()
    tune(lambda config: work.bowl(config.values()), trials=int(trials), searcher=searcher)
    print((time.perf_counter() - began) / int(trials))
    with open("/proc/self/status") as status:
        print(next(line for line in status if line.startswith("VmHWM")).split()[1])


globals()[sys.argv[1]](*sys.argv[2:])
