"""Faults for a framework on several workers, and the check that it trains like one process."""

import contextlib
import io
import math
import os
import random
import re
import signal
import threading
import time
import uuid

import torch

import budwood as bw
from tests.helpers import first_time
from tests.integrations.interruptions import attempts, metrics

MOST_WORKERS = 3


def in_batch(config, number):
    """A trial calls this in each training step. `number` counts the batches of all epochs."""
    context = bw.context()
    victim = config.get("kills", {}).get(str(number))
    if victim == "driver" and first_time(f"{config['name']}.killed-driver"):
        with open(f"{config['name']}.driver") as file:
            os.kill(int(file.read()), signal.SIGKILL)
    is_victim = isinstance(victim, int) and victim % context.world_size == context.world_rank
    if is_victim and context.world_size > 1 and first_time(f"{config['name']}.killed-{number}"):
        os.kill(os.getpid(), signal.SIGKILL)
    if context.world_size < config.get("wants", 0):
        # Training gets ever slower until a new worker has joined, however busy the machine is.
        _short_handed_batches.append(number)
        time.sleep(min(0.02 * 2 ** len(_short_handed_batches), 5))
    else:
        _short_handed_batches.clear()


_short_handed_batches = []


def keep_weights(config, model):
    if bw.context().world_rank == 0:
        torch.save(model.state_dict(), f"{config['name']}.weights")


def named(config=()):
    return {"name": uuid.uuid4().hex} | dict(config)


def run(function, config=(), differing=None, **options):
    """`differing` is the name of the only metric that may differ between the workers."""
    config = named(config)
    options = {"seed": 0, "quiet": True, "cpus": 0.2, "path": f"{config['name']}.run"} | options
    with contextlib.redirect_stderr(io.StringIO()) as warnings:
        job = bw.train(function, config, **options).best
    named_in_warnings = re.findall(r"different values for '(\w+)'", warnings.getvalue())
    assert set(named_in_warnings) == {differing} - {None}, warnings.getvalue()
    return job


def alone(function, config=()):
    return run(function, config, backend="inline", cpus=1)


def assert_like(job, one_process, unlike=()):
    """`unlike` has the names of the metrics that depend on the slices."""
    assert (job.status, job.inexact) == ("completed", None), job.inexact
    weights = [torch.load(f"{each.config['name']}.weights") for each in (job, one_process)]
    torch.testing.assert_close(*weights, rtol=0, atol=1e-9)
    for entry, expected in zip(metrics(job), metrics(one_process), strict=True):
        assert entry.keys() == expected.keys(), (entry, expected)
        for name in expected.keys() - set(unlike):
            # The frameworks add up what they log in float32.
            is_close = math.isclose(entry[name], expected[name], rel_tol=1e-5, abs_tol=1e-9)
            assert is_close, (name, entry, expected)


def joins(job):
    attempts = job._record.attempts
    return sum(process.joined is not None for each in attempts for process in each.members)


def check_random_kills_joins_and_a_killed_driver(function, one_process, batches, seed=0):
    """`batches` is the number of batches in all epochs."""
    config = {key: value for key, value in one_process.config.items() if key != "name"}
    draw = random.Random(seed)
    numbers = sorted(draw.sample(range(1, batches - 10), 5))
    kills = {str(number): draw.randrange(6) for number in numbers}
    kills[str(numbers[1])] = 0
    kills[str(numbers[3])] = "driver"
    config = named(config | {"kills": kills, "wants": MOST_WORKERS})
    options = {"workers": (1, MOST_WORKERS), "checkpoint_every": 0.3}

    driver = os.fork()
    if driver == 0:
        with open(f"{config['name']}.driver", "w") as file:
            file.write(str(os.getpid()))
        try:
            run(function, config, **options)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(driver, 0)[1]) == -signal.SIGKILL
    job = run(function, config, **options)
    assert_like(job, one_process)
    assert attempts(job) == 2, job._record.attempts
    assert joins(job) > 0


def check_a_driver_that_cannot_fork(function):
    """The fork server is then a new interpreter. This leaves a thread, so it must come last."""
    threading.Thread(target=time.sleep, args=[999], daemon=True).start()
    assert_like(run(function, workers=2), alone(function))


def check_a_population(function, objective):
    """Copies of a trial go on from its checkpoint, each with its own learning rate."""
    space = {"lr": bw.loguniform(1e-3, 0.1), "name": "population"}
    scheduler = bw.PBT(population=2, interval=1)
    options = {"workers": 2, "cpus": 0.2, "parallel": 1, "seed": 0, "quiet": True}
    options["working_dir"] = "trial"
    run = bw.tune(function, space, minimize=objective, scheduler=scheduler, **options)
    copies = [trial for trial in run.trials if trial.parent is not None]
    assert copies and not any(trial.error or trial.inexact for trial in run.trials)
    for trial in copies:
        assert math.isclose(trial.history[-1]["rate"], trial.config["lr"], rel_tol=1e-5)
