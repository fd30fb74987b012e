"""Turning the arguments about processes and resources into what the core needs."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from budwood.api.backend_factory import BackendFactory
from budwood.core.plan import Plan
from budwood.core.resources.pool import Pool, why_it_cannot_fit
from budwood.protocol.records import Resources
from budwood.strategies.settings import AllReduce, ParameterServer, Strategy
from budwood.validate import require_float, require_int


def _resources(cpus: Any, gpus: Any) -> Resources:
    cpus, gpus = require_float("cpus", cpus, least=0.01), require_float("gpus", gpus, least=0)
    if gpus > 1 and gpus % 1:
        raise ValueError(f"gpus must be a whole number or a fraction of one GPU, not {gpus!r}")
    return Resources(*(amount if amount % 1 else int(amount) for amount in (cpus, gpus)))


def _workers(given: Mapping[str, Any]) -> tuple[int, int] | None:
    """None if a trial is a plain process, and no group."""
    workers = given["workers"]
    pair = workers if isinstance(workers, tuple | list) else (workers, workers)
    if len(pair) != 2:
        raise TypeError(f"workers must be a number or (least, most), not {workers!r}")
    least = require_int("workers", pair[0], least=1)
    most = require_int("the most workers", pair[1], least=least)
    code = getattr(getattr(given["fn"], "func", given["fn"]), "__code__", None)
    for_torchrun = code is not None and "init_process_group" in code.co_names
    is_group = workers != 1 or given["strategy"] is not None
    return (least, most) if is_group or (for_torchrun and given["backend"] != "inline") else None


def _strategy(given: Mapping[str, Any]) -> Strategy:
    strategy = AllReduce() if given["strategy"] is None else given["strategy"]
    if not isinstance(strategy, Strategy):
        raise TypeError(
            f"strategy must be a bw.AllReduce(...) or a bw.ParameterServer(...), not {strategy!r}"
        )
    is_nccl = isinstance(strategy, AllReduce) and strategy.transport == "nccl"
    if is_nccl and not callable(given["gpus"]) and given["gpus"] < 1:
        raise ValueError('transport="nccl" needs a whole GPU for each worker: give gpus=1')
    half = (
        require_float("step_timeout", given["step_timeout"], above=0) / 2
        if given["step_timeout"] is not None
        else math.inf
    )
    return replace(strategy, hang_timeout=strategy.hang_timeout or min(Plan.patience, half))


class Placement:
    def __init__(self, given: Mapping[str, Any]) -> None:
        self.machines = BackendFactory(given)
        self.hosts = tuple(spec.host for spec in self.machines.host_specs)
        self.inline = self.machines.kind == "inline"
        self.notes: list[str] = []
        self.parallel: float = 1 if self.inline else math.inf
        if given["parallel"] is not None:
            self.parallel = require_int("parallel", given["parallel"], least=1)
        if self.inline and self.parallel > 1:
            raise ValueError(f'backend="inline" runs one trial at a time, not {self.parallel}')

        cpus, gpus = given["cpus"], given["gpus"]
        fixed = _resources(0.01 if callable(cpus) else cpus, 0 if callable(gpus) else gpus)
        self.workers, self.strategy = _workers(given), _strategy(given)
        self.servers = self.strategy.servers if isinstance(self.strategy, ParameterServer) else 0
        self.most_workers = self.workers[1] if self.workers else 1
        if self.hosts:
            self._check_fit(fixed)
        if isinstance(self.strategy, ParameterServer):
            self.strategy = self._for_these_workers(self.strategy, given["ordered"])
        self.resources: Resources | Callable[[dict[str, Any]], Resources] = fixed
        if callable(cpus) or callable(gpus):
            self.resources = lambda config: _resources(
                *(amount(config) if callable(amount) else amount for amount in (cpus, gpus))
            )
        if given["ordered"] is True and not self.hosts:
            self._require_fixed_seats()
        if any(host.gpus for host in self.hosts) and gpus == 0 and not self.inline:
            self.notes.append(
                "The trials see no GPU; pass gpus=1, or a fraction, to give them one."
            )

    def _check_fit(self, need: Resources) -> None:
        if reason := why_it_cannot_fit(need, self.hosts):
            raise ValueError(reason)
        least, most = self.workers or (1, 1)
        trials = 1 if self.parallel == math.inf else int(self.parallel)
        processes = trials * (least + self.servers)
        if need.cpus <= 1 and Pool(self.hosts).room_for(Resources(need.cpus)) < processes:
            what = f"{trials * least} workers" if least > 1 else f"{trials} trials at once"
            what = f"{processes} workers and servers" if self.servers else what
            self.notes.append(f"{what} will share {sum(h.cpus for h in self.hosts)} cores.")
            self._overbook(Resources(need.cpus), processes)
        if reason := why_it_cannot_fit(need, self.hosts, least, self.servers):
            raise ValueError(reason)
        pool = Pool(self.hosts, self.servers)
        if (seats := pool.seats_for(need, least)) < trials:
            raise ValueError(
                f"parallel={self.parallel} cannot fit: with cpus={need.cpus:g} and "
                f"gpus={need.gpus:g} for each process, there is room for {seats}"
            )
        self.most_workers = min(room := pool.most_workers(need), most)
        if room < most:
            self.notes.append(f"There is room for {room} of the {most} workers.")

    def _overbook(self, need: Resources, processes: int) -> None:
        """Each host gets its part of the excess."""
        cores = {host.name: host.cpus for host in self.hosts}
        for _ in range(processes - Pool(self.hosts).room_for(need)):
            host = min(self.hosts, key=lambda h: (h.room_for(need) + 1) / cores[h.name])
            host.cpus = (host.room_for(need) + 1) * need.cpus

    def _require_fixed_seats(self) -> None:
        if self.parallel == math.inf or callable(self.resources):
            raise ValueError(
                "on Ray, ordered=True needs a number as parallel, cpus and gpus: the run depends "
                "on how many trials go at once, which must not change with the cluster"
            )

    def _for_these_workers(self, strategy: ParameterServer, ordered: Any) -> ParameterServer:
        least, most = self.workers or (1, 1)
        if strategy.evaluators >= least:
            raise ValueError(
                f"evaluators={strategy.evaluators} may leave no worker to train: they are among "
                f"the workers, of which there are at least {least}"
            )
        if ordered is True and most > 1:
            raise ValueError(
                "ordered=True cannot hold for several workers of a parameter server: timing "
                "decides which records meet in an update"
            )
        if strategy.mode == "async" or strategy.gradients_per_update:
            return strategy
        return replace(strategy, gradients_per_update=self.most_workers - strategy.evaluators)

    def most_processes(self, trials: float) -> int:
        """How many worker processes a run of so many trials can have on this machine at once."""
        at_once = min(self.parallel, trials) * (self.most_workers + self.servers)
        if callable(self.resources):  # It is not known how small the trials will be.
            return int(at_once) if self.parallel < math.inf else 1
        return int(min(at_once, Pool(self.hosts).room_for(Resources(self.resources.cpus))))

    @property
    def keep_versions(self) -> tuple[int, int] | None:
        if isinstance(self.strategy, ParameterServer) and self.strategy.save_every:
            return self.strategy.save_every, self.strategy.keep_versions or 3
        return None
