"""A program that forks Tuners and kills them. Forking spares each the start of an interpreter.

Its arguments are the name of a function, the type of a file system, and the number of trials.
"""

import itertools
import os
import random
import signal
import sqlite3
import sys
import time
import traceback

import budwood as bw
from budwood.system import file_systems

TRIALS = int(sys.argv[3])
PROCESSES = 8


def open_tuner(path):
    space = {"x": bw.uniform(0, 1)}
    options = {"searcher": "random", "scheduler": None, "seed": 0, "restarts": 100}
    return bw.Tuner(space, minimize="loss", trials=TRIALS, path=path, **options)


def log(name, line):
    with open(name, "a") as file:
        file.write(f"{line}\n")


def fork(work, *arguments):
    if pid := os.fork():
        return pid
    try:
        work(*arguments)
    except BaseException:
        log("errors", traceback.format_exc())
    finally:
        os._exit(0)


def die_before_a_statement(is_fatal):
    """Kill this process just before the first SQL statement for which `is_fatal()` holds."""
    connect = sqlite3.connect

    def trace(statement):
        if is_fatal():
            log("statements", statement.split()[0])
            os.kill(os.getpid(), signal.SIGKILL)

    def connect_with_trace(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.set_trace_callback(trace)
        return connection

    sqlite3.connect = connect_with_trace


def search():
    die_before_a_statement(lambda: random.random() < 0.003)
    with open_tuner("run") as tuner:
        while trial := tuner.ask():
            mark = random.getrandbits(40)
            tuner.report(trial, loss=1, mark=mark)
            time.sleep(random.uniform(0, 0.03))
            tuner.tell(trial, loss=trial.config["x"], mark=mark)
            log("told", f"{trial.id} {mark}")


def results_so_far():
    with open("told") as file:
        return len(file.readlines())


def kill_at_random():
    """Keep eight processes at one search, until a process has found nothing left to do."""
    open("told", "w").close()
    pids = [fork(search) for _ in range(PROCESSES)]
    # The first kills fall in the making of the folder. The rest are paced by the results, so that
    # a slow machine gets as many as a quick one.
    results_at_kills = sorted(
        [0] * 5 + random.sample(range(TRIALS), 10 + TRIALS // 15), reverse=True
    )
    while True:
        time.sleep(random.uniform(0, 0.02))
        if results_at_kills and results_so_far() >= results_at_kills[-1]:
            results_at_kills.pop()
            os.kill(random.choice(pids), signal.SIGKILL)
        for place, pid in enumerate(pids):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended and os.WIFEXITED(status):
                finish(others=set(pids) - {pid})
                return
            if ended:
                log("kills", pid)
                pids[place] = fork(search)


def finish(others):
    """The last processes to die may have left trials, for which one more process is started."""
    for pid in others:
        if os.WIFSIGNALED(os.waitpid(pid, 0)[1]):
            log("kills", pid)
    while os.WIFSIGNALED(os.waitpid(fork(search), 0)[1]):
        log("kills", "the last")


def first_trial(path, fatal_statement=None):
    statements = itertools.count()
    die_before_a_statement(lambda: next(statements) == fatal_statement)
    with open_tuner(path) as tuner:
        tuner.tell(tuner.ask(), 1)


def kill_at_each_statement():
    """Kill a folder's first process at each statement in turn, and let a second process follow."""
    for statement in itertools.count():
        path = f"run-{statement}"
        _, status = os.waitpid(fork(first_trial, path, statement), 0)
        if os.WIFEXITED(status):
            return
        os.waitpid(fork(first_trial, path), 0)


if __name__ == "__main__":
    file_systems.type_of = lambda path: sys.argv[2]
    with open_tuner("warm-up") as warm_up:
        warm_up.tell(warm_up.ask(), 1)
    globals()[sys.argv[1]]()
