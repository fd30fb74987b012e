"""Turning the arguments about processes and resources into a pool and a back end."""

from __future__ import annotations

import math
import os
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from budwood.backends import host
from budwood.backends.base import Backend
from budwood.core.model import Resources
from budwood.core.plan import Plan
from budwood.core.pool import Pool, refusal
from budwood.errors import BudwoodError, did_you_mean, finite, flag, whole
from budwood.parallel.strategy import AllReduce, ParameterServer, Strategy
from budwood.trial.job import Job

_BACKENDS = ("local", "inline")
_NEED_A_PROCESS = {
    "timeout": None,
    "step_timeout": None,
    "memory": None,
    "reuse_workers": True,
    "workers": 1,
    "strategy": None,
}


def _resources(cpus: Any, gpus: Any) -> Resources:
    cpus, gpus = finite("cpus", cpus, least=0.01), finite("gpus", gpus, least=0)
    if gpus > 1 and gpus % 1:
        raise ValueError(f"gpus must be a whole number or a fraction of one GPU, not {gpus!r}")
    return Resources(*(amount if amount % 1 else int(amount) for amount in (cpus, gpus)))


def _bytes(memory: Any) -> float:
    if not isinstance(memory, str):
        return math.inf if memory is None else finite("memory (in bytes)", memory, least=1e6)
    if not (match := re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([MGT])(I?)B?\s*", memory.upper())):
        raise ValueError(
            f'memory must be a number of bytes, or like "500MB" or "4GiB", not {memory!r}'
        )
    unit = (1024 if match[3] else 1000) ** ("MGT".index(match[2]) + 2)
    return finite("memory (in bytes)", float(match[1]) * unit, least=1e6)


def _workers(given: Mapping[str, Any]) -> tuple[int, int] | None:
    """None if a trial is a plain process, and no group."""
    workers = given["workers"]
    pair = workers if isinstance(workers, tuple | list) else (workers, workers)
    if len(pair) != 2:
        raise TypeError(f"workers must be a number or (least, most), not {workers!r}")
    least = whole("workers", pair[0], least=1)
    most = whole("the most workers", pair[1], least=least)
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
        finite("step_timeout", given["step_timeout"], above=0) / 2
        if given["step_timeout"] is not None
        else math.inf
    )
    return replace(strategy, patience=strategy.patience or min(Plan.patience, half))


class Placement:
    def __init__(self, given: Mapping[str, Any]) -> None:
        self.inline = self._is_inline(given)
        self._reuse = flag("reuse_workers", given["reuse_workers"])
        self._memory = _bytes(given["memory"])
        self.notes: list[str] = []
        self.parallel: float = 1 if self.inline else math.inf
        if given["parallel"] is not None:
            self.parallel = whole("parallel", given["parallel"], least=1)
        if self.inline and self.parallel > 1:
            raise ValueError(f'backend="inline" runs one trial at a time, not {self.parallel}')

        cpus, gpus = given["cpus"], given["gpus"]
        self.cpus: float = host.usable_cpus()
        self.gpus = host.visible_gpus()
        fixed = _resources(0.01 if callable(cpus) else cpus, 0 if callable(gpus) else gpus)
        self.workers, self.strategy = _workers(given), _strategy(given)
        self.servers = self.strategy.servers if isinstance(self.strategy, ParameterServer) else 0
        self._check_fit(fixed)
        if isinstance(self.strategy, ParameterServer):
            self.strategy = self._for_these_workers(self.strategy, given["ordered"])
        self.resources: Resources | Callable[[dict[str, Any]], Resources] = fixed
        if callable(cpus) or callable(gpus):
            self.resources = lambda config: _resources(
                *(amount(config) if callable(amount) else amount for amount in (cpus, gpus))
            )
        if self.gpus and gpus == 0 and not self.inline:
            self.notes.append(
                "The trials see no GPU; pass gpus=1, or a fraction, to give them one."
            )

    def _is_inline(self, given: Mapping[str, Any]) -> bool:
        backend = given["backend"]
        if backend not in _BACKENDS:
            hint = did_you_mean(str(backend), _BACKENDS)
            raise ValueError(f"there is no backend {backend!r}; there are {_BACKENDS}.{hint}")
        if backend == "inline":
            for name, default in _NEED_A_PROCESS.items():
                if given[name] != default:
                    raise ValueError(f'{name} needs worker processes, so not backend="inline"')
        elif not hasattr(os, "fork"):
            raise BudwoodError(f'on {sys.platform}, only backend="inline" works')
        return bool(backend == "inline")

    def _check_fit(self, need: Resources) -> None:
        if reason := refusal(need, self.cpus, len(self.gpus)):
            raise ValueError(reason)
        least, most = self.workers or (1, 1)
        trials = 1 if self.parallel == math.inf else int(self.parallel)
        processes = trials * (least + self.servers)
        if need.cpus <= 1 and processes * need.cpus > self.cpus:
            what = f"{trials * least} workers" if least > 1 else f"{trials} trials at once"
            what = f"{processes} workers and servers" if self.servers else what
            self.notes.append(f"{what} will share {self.cpus} cores.")
            self.cpus = processes * need.cpus
        if reason := refusal(need, self.cpus, len(self.gpus), least, self.servers):
            raise ValueError(reason)
        if (seats := Pool(self.cpus, len(self.gpus), self.servers).seats_for(need, least)) < trials:
            raise ValueError(
                f"parallel={self.parallel} cannot fit: with cpus={need.cpus:g} and "
                f"gpus={need.gpus:g} for each process, there is room for {seats}"
            )
        room = Pool(self.cpus - self.servers * need.cpus, len(self.gpus)).room_for(need)
        self.most_workers = min(room, most)
        if room < most:
            self.notes.append(f"There is room for {room} of the {most} workers.")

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

    @property
    def keep_versions(self) -> tuple[int, int] | None:
        if isinstance(self.strategy, ParameterServer) and self.strategy.save_every:
            return self.strategy.save_every, self.strategy.keep or 3
        return None

    def backend(self, job: Job) -> Backend:
        if self.inline:
            from budwood.backends.inline import InlineBackend

            return InlineBackend(job, self.gpus)
        from budwood.backends.local.agent import Agent

        return Agent(job, self.gpus, reuse=self._reuse, memory=self._memory)
