"""Checking the options about processes and resources against the hosts of the run."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from budwood.api.backend_factory import BackendFactory
from budwood.api.function import unwrap_partial
from budwood.api.options import Amount, Options
from budwood.api.strategy import check_strategy, fit_to_workers, server_count, without_nccl
from budwood.backends.local.gpu_advice import SEVERAL_SLICES
from budwood.core.resources.pool import Pool, why_it_cannot_fit
from budwood.errors import about_argument
from budwood.protocol.hosts import Host
from budwood.protocol.records import Resources
from budwood.system.forks import require_worker_processes
from budwood.system.gpus import is_on_apple_silicon, is_slice
from budwood.validate import require_float, require_int

_LEAST_CPUS = 0.01


class WorkerRange(NamedTuple):
    """How many workers a trial may have."""

    least: int
    most: int


class RunPlacement:
    """How many trials and processes run at once, on which hosts, and with which resources."""

    def __init__(self, fn: Callable[..., Any], options: Options) -> None:
        self.backend_factory = BackendFactory(options)
        self.hosts = tuple(spec.host for spec in self.backend_factory.host_specs)
        """The hosts of the run. On Ray there are none at the start: they come and go."""
        self.is_inline = options.backend == "inline"
        self.notes: list[str] = []
        """Remarks that the user sees when the run starts."""
        self.parallel = _check_parallel(options)
        """The most trials at once. Infinity stands for as many as fit."""

        least_need = _least_resources(options)
        self.resources: Resources | Callable[[dict[str, Any]], Resources] = least_need
        """What each process needs, or a function that computes this from the configuration."""
        if callable(options.cpus) or callable(options.gpus):
            self.resources = partial(_resources_for, options.cpus, options.gpus)

        self.workers = _check_workers(options.workers)
        self.has_groups = _needs_groups(fn, options)
        """True if each trial is a group of processes, and False if it is one plain process."""
        specs = self.backend_factory.host_specs
        self._has_slices = any(is_slice(name) for spec in specs for name in spec.gpus)
        strategy = check_strategy(options)
        if self._has_slices:
            strategy = without_nccl(strategy, is_on_one_host=len(self.hosts) == 1)
        self.servers = server_count(strategy)
        self.most_workers = self.workers.most
        """The most workers that a trial may have and that also fit on the hosts."""
        if self.hosts:
            self._fit_on_hosts(least_need)
        is_ordered = options.ordered is True  # A value that is not a bool is refused later.
        self.strategy = fit_to_workers(
            strategy,
            least=self.workers.least,
            most=self.workers.most,
            most_that_fit=self.most_workers,
            is_ordered=is_ordered,
        )

        if is_ordered and not self.hosts:
            self._require_fixed_slots()
        hosts_have_gpus = any(host.gpus for host in self.hosts)
        if hosts_have_gpus and options.gpus == 0 and not self.is_inline:
            self.notes.append(
                "The trials see no GPU; pass gpus=1, or a fraction, to give them one."
            )

    def most_processes(self, trials: float) -> int:
        """Returns how many processes a run of `trials` trials can have on this machine at once."""
        at_once = min(self.parallel, trials) * (self.most_workers + self.servers)
        if not callable(self.resources):
            return int(min(at_once, self._room_for_processes(self.resources.cpus)))
        # Nobody knows yet how few cores a trial will ask for, so only `parallel` gives a bound.
        return int(at_once) if self.parallel < math.inf else 1

    def _room_for_processes(self, cpus: float) -> int:
        """Returns how many processes fit on the hosts if each takes `cpus` cores and no GPU."""
        return Pool(self.hosts).room_for(Resources(cpus))

    def _fit_on_hosts(self, need: Resources) -> None:
        """Raise unless `parallel` trials of the smallest size fit. Lower `most_workers` to fit."""
        if reason := why_it_cannot_fit(Resources(need.cpus), self.hosts):
            raise about_argument("cpus", ValueError(reason))
        if need.gpus > 1 and self._has_slices:
            reason = f"gpus={need.gpus:g} cannot fit: {SEVERAL_SLICES}"
            raise about_argument("gpus", ValueError(reason))
        if reason := why_it_cannot_fit(need, self.hosts):
            if is_on_apple_silicon():
                reason += ". Leave gpus out: every trial can use Apple's GPU without asking"
            raise about_argument("gpus", ValueError(reason))
        trials = 1 if self.parallel == math.inf else int(self.parallel)
        if need.cpus <= 1:
            self._share_cores_if_too_few(need.cpus, trials)
        if reason := why_it_cannot_fit(need, self.hosts, self.workers.least, self.servers):
            raise ValueError(reason)

        pool = Pool(self.hosts, self.servers)
        slots = pool.slots_for(need, self.workers.least)
        if slots < trials:
            problem = (
                f"parallel={self.parallel} cannot fit: with cpus={need.cpus:g} and "
                f"gpus={need.gpus:g} for each process, there is room for {slots}"
            )
            raise about_argument("parallel", ValueError(problem))
        room = pool.most_workers(need)
        if room < self.workers.most:
            self.most_workers = room
            self.notes.append(f"There is room for {room} of the {self.workers.most} workers.")

    def _share_cores_if_too_few(self, cpus: float, trials: int) -> None:
        """Make room for the processes that the user has asked for, by overbooking the hosts."""
        processes = trials * (self.workers.least + self.servers)
        missing = processes - self._room_for_processes(cpus)
        if missing <= 0:
            return
        if self.servers:
            sharers = f"{processes} workers and servers"
        elif self.workers.least > 1:
            sharers = f"{processes} workers"
        else:
            sharers = f"{trials} trials at once"
        cores = sum(host.cpus for host in self.hosts)
        self.notes.append(f"{sharers} will share {cores} cores.")
        _overbook(self.hosts, Resources(cpus), missing)

    def _require_fixed_slots(self) -> None:
        if self.parallel == math.inf or callable(self.resources):
            raise ValueError(
                "on Ray, ordered=True needs fixed numbers for parallel, cpus and gpus: the results "
                "depend on how many trials run at once, which must not change with the cluster"
            )


def _overbook(hosts: tuple[Host, ...], need: Resources, extra_processes: int) -> None:
    """Raise the hosts' counts of cores to fit more processes, in proportion to their real cores."""
    real_cores = {host.name: host.cpus for host in hosts}

    def load_with_one_more(host: Host) -> float:
        return (host.room_for(need) + 1) / real_cores[host.name]

    for _ in range(extra_processes):
        host = min(hosts, key=load_with_one_more)
        host.cpus = (host.room_for(need) + 1) * need.cpus


def _check_parallel(options: Options) -> float:
    is_inline = options.backend == "inline"
    if options.parallel is None:
        return 1 if is_inline else math.inf
    parallel = require_int("parallel", options.parallel, least=1)
    if is_inline and parallel > 1:
        require_worker_processes(f"parallel={parallel}", ", or leave parallel out")
        raise ValueError(f'backend="inline" runs one trial at a time, not {parallel}')
    return parallel


def _check_workers(workers: int | tuple[int, int]) -> WorkerRange:
    bounds = workers if isinstance(workers, tuple | list) else (workers, workers)
    if len(bounds) != 2:
        raise TypeError(f"workers must be a number or (least, most), not {workers!r}")
    least = require_int("workers", bounds[0], least=1)
    most = require_int("the most workers", bounds[1], least=least)
    return WorkerRange(least, most)


def _needs_groups(fn: Callable[..., Any], options: Options) -> bool:
    if options.workers != 1 or options.strategy is not None:
        return True
    # A function that was written for torchrun needs a group's variables even with one worker.
    code = getattr(unwrap_partial(fn), "__code__", None)
    is_for_torchrun = code is not None and "init_process_group" in code.co_names
    return is_for_torchrun and options.backend != "inline"


def _least_resources(options: Options) -> Resources:
    """Returns the least that a process may need. A function may ask for the smallest amount."""
    cpus = _LEAST_CPUS if callable(options.cpus) else options.cpus
    gpus = 0 if callable(options.gpus) else options.gpus
    return _check_resources(cpus, gpus)


def _resources_for(cpus: Amount, gpus: Amount, config: dict[str, Any]) -> Resources:
    """Returns what each process of a trial with this configuration needs."""
    if callable(cpus):
        cpus = cpus(config)
    if callable(gpus):
        gpus = gpus(config)
    return _check_resources(cpus, gpus)


def _check_resources(cpus: float, gpus: float) -> Resources:
    cpus = require_float("cpus", cpus, least=_LEAST_CPUS)
    gpus = require_float("gpus", gpus, least=0)
    if gpus > 1 and not gpus.is_integer():
        problem = f"gpus must be a whole number or a fraction of one GPU, not {gpus!r}"
        raise about_argument("gpus", ValueError(problem))
    return Resources(_int_if_whole(cpus), _int_if_whole(gpus))


def _int_if_whole(amount: float) -> float:
    return int(amount) if amount.is_integer() else amount
