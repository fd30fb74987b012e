"""Measuring the `Costs` of a simulation, in real runs on the Ray cluster at RAY_ADDRESS.

The cluster must have two nodes of one core. This program writes two files into its folder:
`costs.json`, and `costs-of-calls.json` for a driver that cannot connect to its hosts directly.
"""

import json
import time
from collections import Counter, defaultdict
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from statistics import median
from unittest.mock import patch

import numpy as np

import budwood as bw
from benchmarks import work
from benchmarks.many_workers.costs import CHECKPOINT_BYTES, Costs
from budwood.backends.cluster.driver_side.backend import ClusterBackend
from budwood.backends.cluster.engines import ray_engine
from budwood.backends.cluster.engines.ray_engine import RayEngine
from budwood.backends.cluster.engines.socket_streams import SocketStreams
from budwood.protocol.commands import Launch
from budwood.protocol.hosts import Demand
from budwood.protocol.records import Resources

_REPORTS = 500
_CHECKPOINTS = 30
_RESERVATIONS = 100
_PAUSED_TRIALS = 8


def _tune(name, fn, space, **options):
    options |= {"minimize": "loss", "backend": "ray", "parallel": 1, "quiet": True}
    return bw.tune(fn, space, path=f"{work.FOLDER}/{name}", **options)


class _EngineMeter(bw.Scheduler):
    """Keeps the totals of the driver's engine, and notes them at each report. Each report waits."""

    def __init__(self):
        self._totals = Counter()
        self._readings = defaultdict(list)

    def after_step(self, run, trial):
        clocks = {"cpu": time.process_time(), "main thread": time.thread_time()}
        self._readings[trial.id].append({**self._totals, **clocks})

    def per_step(self, trial):
        first, *_, last = readings = self._readings[trial.id]
        return {name: (last[name] - first[name]) / (len(readings) - 1) for name in last}

    @contextmanager
    def watching(self):
        def wait(engine, seconds, wait=RayEngine.wait):
            arrivals = wait(engine, seconds)
            self._totals["arrivals"] += len(arrivals)
            return arrivals

        with (
            patch.object(RayEngine, "send", self._timed("write", RayEngine.send)),
            patch.object(RayEngine, "wait", self._timed("wait", wait)),
            patch.object(SocketStreams, "_read", self._timed("read", SocketStreams._read)),
        ):
            yield

    def _timed(self, name, method):
        def timed_method(*arguments):
            began = time.thread_time()
            result = method(*arguments)
            self._totals[name] += time.thread_time() - began
            self._totals[f"{name}s"] += 1
            return result

        return timed_method


def _report_or_save(config):
    """Each report gives the time for which the one before it has held the worker up."""
    weights = np.zeros(config["bytes"], np.uint8)
    steps = bw.steps(_CHECKPOINTS, weights=weights) if config["bytes"] else range(_REPORTS)
    began = time.perf_counter()
    for step in steps:
        held_up = time.perf_counter() - began
        time.sleep(0.001)  # So the driver falls asleep, and must be woken for each message.
        weights += 1
        began = time.perf_counter()
        bw.report(loss=-step, held_up=held_up)


def _costs_of_the_engine(name):
    meter = _EngineMeter()
    space = {"bytes": bw.grid([0, 1, CHECKPOINT_BYTES])}
    with meter.watching():
        run = _tune(name, _report_or_save, space, scheduler=meter, checkpoint_every=0)
    plain, tiny, large = sorted(run.trials, key=lambda trial: trial.config["bytes"])
    step = meter.per_step(plain)
    other_threads = step["cpu"] - step["main thread"]
    receiving = step["wait"] + other_threads
    # With no socket to read from, all that Ray does for a message counts as that message's read.
    reading = step.get("read", receiving)
    return Costs(
        write=step["write"] / step["writes"],
        read=reading / step["arrivals"],
        wait=(receiving - reading) / step["waits"],
        byte=(meter.per_step(large)["cpu"] - meter.per_step(tiny)["cpu"]) / CHECKPOINT_BYTES,
        round_trip=median(entry["held_up"] for entry in plain.history),
        save=median(entry["held_up"] for entry in large.history),
    )


class _PauseAtEachStep(bw.Scheduler):
    def after_step(self, run, trial):
        return bw.Decision.pause("to measure a restore")

    def on_room(self, run):
        for trial in run.paused:
            return bw.Decision.resume(trial, "to measure a restore")
        return None


def _train_a_network(config):
    import torch

    model = work.fashion_model()
    optimizer = torch.optim.Adam(model.parameters(), config["lr"])
    for step in bw.steps(2, model=model, optimizer=optimizer):
        began_at = time.monotonic()
        model(torch.zeros(1, 784)).sum().backward()
        optimizer.step()
        bw.report(loss=-step, began_at=began_at)


def _costs_of_starts():
    """The hosts share this machine's clock."""
    connected_at = []
    launched_at = {}

    def connect(engine, host, connect=RayEngine.connect):
        connected_at.append(time.monotonic())
        connect(engine, host)

    def send(backend, command, send=ClusterBackend.send):
        if isinstance(command, Launch):
            launched_at[command.trial, command.attempt] = time.monotonic()
        send(backend, command)

    options = {"scheduler": _PauseAtEachStep(), "searcher": "random", "trials": _PAUSED_TRIALS}
    with patch.object(RayEngine, "connect", connect), patch.object(ClusterBackend, "send", send):
        run = _tune("starts", _train_a_network, {"lr": bw.uniform(0, 1)}, **options)
    first_start, *starts = [t.history[0]["began_at"] - launched_at[t.id, 1] for t in run.trials]
    return {
        "new_agent": launched_at[0, 1] - connected_at[0],
        "new_worker": first_start - median(starts),
        "start": median(starts),
        "restore": median(t.history[1]["began_at"] - launched_at[t.id, 2] for t in run.trials),
    }


def _cpu_seconds(action):
    began = time.process_time()
    action()
    return time.process_time() - began


def _costs_of_room():
    engine = RayEngine(takes_turns=False)
    need = Resources(2 / _RESERVATIONS)  # So both nodes are filled.

    def reserve():
        engine.supply(Demand([need] * _RESERVATIONS, {}))
        while sum(spec.host.room_for(need) for spec in engine.supply(None)) < _RESERVATIONS:
            time.sleep(0.1)
            engine.wait(0)

    def connect(index):
        engine.connect(engine.supply(None)[index].host.name)
        while not engine.wait(10):  # The first bytes are the agent's greeting.
            pass

    reserving = _cpu_seconds(reserve)
    connect(0)  # Only the first relay has to be described to Ray.
    return {
        "reserve": reserving / _RESERVATIONS,
        "connect": _cpu_seconds(lambda: connect(1)),
        "release": _cpu_seconds(engine.close) / _RESERVATIONS,
    }


def main():
    work.join_ray()
    direct = _costs_of_the_engine("direct")
    with patch.object(ray_engine, "may_connect_directly", lambda _: False):
        calls = _costs_of_the_engine("calls")
    shared = _costs_of_room() | _costs_of_starts()
    for name, costs in (("costs.json", direct), ("costs-of-calls.json", calls)):
        Path(work.FOLDER, name).write_text(json.dumps(asdict(replace(costs, **shared))))


if __name__ == "__main__":
    main()
