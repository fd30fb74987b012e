"""Optuna and Rustuna, which share an interface. Both keep a journal file, their fastest record."""

import atexit
import importlib
import shutil
import sys
import tempfile
import time

from benchmarks import work

CASE, NAME, *MODE = sys.argv[1:]
"""MODE is "threads" for two threads, or the number of this one of two hand-started processes. Else
there is one thread, and with "shm" its journal is in memory, where a sync is free."""
IS_ALONE = MODE in ([], ["shm"])
tool = importlib.import_module(NAME)
if NAME == "optuna":
    tool.logging.set_verbosity(tool.logging.ERROR)


def _journal_folder():
    if MODE != ["shm"]:
        return work.FOLDER
    folder = tempfile.mkdtemp(dir="/dev/shm")
    atexit.register(shutil.rmtree, folder)
    return folder


def study(**options):
    path = f"{_journal_folder()}/journal"
    if NAME == "optuna":
        storage = tool.storages.JournalStorage(tool.storages.journal.JournalFileBackend(path))
    else:
        storage = tool.storages.JournalFileStorage(path)
    options = {"sampler": tool.samplers.RandomSampler()} | options
    return tool.create_study(study_name="study", storage=storage, load_if_exists=True, **options)


def optimize(fn, trials, **options):
    def objective(trial):
        for name in work.FOUR_PARAMETERS:
            trial.suggest_float(name, 0, 1)
        return fn(trial)

    if MODE == ["threads"]:
        study(**options).optimize(objective, trials, n_jobs=2)
        return
    if MODE == ["1"]:
        time.sleep(0.3)  # The first process makes the study. Rates leave start-up out.
    study(**options).optimize(objective, trials if IS_ALONE else trials // 2)


def one():
    optimize(lambda trial: 0.0, 1)


def empty():
    workers = 1 if IS_ALONE else 2
    optimize(lambda trial: work.stamp(workers), work.EMPTY_TRIALS)


def reports():
    def fn(trial):
        for step in range(work.REPORTS):
            trial.report(work.stamp(), step)
            if trial.should_prune():
                raise tool.TrialPruned
        return 0.0

    pruner = tool.pruners.SuccessiveHalvingPruner(min_resource=1, reduction_factor=3)
    optimize(fn, work.REPORTING_TRIALS, pruner=pruner)


def memory():
    optimize(lambda trial: work.hold(), 2)


def suggestion():
    """Print the seconds of suggestions in a study that is in memory, and so pays for no record."""
    import random

    timed = tool.create_study(sampler=tool.samplers.TPESampler())
    ranges = {name: tool.distributions.FloatDistribution(0, 1) for name in work.EIGHT_PARAMETERS}
    for _ in range(work.HISTORY):
        params = {name: random.random() for name in work.EIGHT_PARAMETERS}
        value = work.bowl(params.values())
        timed.add_trial(tool.create_trial(params=params, distributions=ranges, value=value))
    for _ in range(20):
        began = time.perf_counter()
        trial = timed.ask()
        values = [trial.suggest_float(name, 0, 1) for name in work.EIGHT_PARAMETERS]
        print(time.perf_counter() - began)
        timed.tell(trial if NAME == "optuna" else trial.number, work.bowl(values))


def fashion():
    data = work.fashion_data()
    settings = iter(work.FASHION[int(MODE[0]) :: 2])
    study().optimize(lambda trial: -work.fashion(next(settings), data), len(work.FASHION) // 2)


def race():
    from benchmarks import small_net

    def fn(trial):
        config = {
            name: trial.suggest_float(name, low, high, log=scale == "log")
            for name, (low, high, scale) in small_net.RANGES.items()
        }
        model, optimizer = small_net.make(config)
        for step in range(1, small_net.STEPS + 1):
            loss = -work.note_accuracy(small_net.step(model, optimizer, data))
            trial.report(loss, step)
            if trial.should_prune():
                raise tool.TrialPruned
        return loss

    data = work.fashion_data()
    process, seed = map(int, MODE)
    sampler = tool.samplers.TPESampler(seed=2 * seed + process)
    pruner = tool.pruners.SuccessiveHalvingPruner(min_resource=1)
    study(sampler=sampler, pruner=pruner).optimize(fn)


globals()[CASE]()
