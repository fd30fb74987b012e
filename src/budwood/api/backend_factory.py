"""Turning the arguments about where a run takes place into its hosts and its back end."""

from __future__ import annotations

import math
import os
import re
import socket
import sys
from collections.abc import Mapping
from typing import Any

from budwood.backends import host
from budwood.backends.base import Backend
from budwood.backends.cluster.engines.base import Engine, HostSpec
from budwood.checkpoints.remote import RemoteStorage
from budwood.errors import BudwoodError, did_you_mean, needs
from budwood.protocol.hosts import Host
from budwood.trial.job import Job
from budwood.validate import require_bool, require_float

_BACKENDS = ("local", "inline", "ray", "mpi")
_NEED_A_PROCESS = {
    "timeout": None,
    "step_timeout": None,
    "memory": None,
    "reuse_workers": True,
    "workers": 1,
    "strategy": None,
    "checkpoint_url": None,
}


def _bytes(memory: Any) -> float:
    if not isinstance(memory, str):
        return math.inf if memory is None else require_float("memory (in bytes)", memory, least=1e6)
    if not (match := re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([MGT])(I?)B?\s*", memory.upper())):
        raise ValueError(
            f'memory must be a number of bytes, or like "500MB" or "4GiB", not {memory!r}'
        )
    unit = (1024 if match[3] else 1000) ** ("MGT".index(match[2]) + 2)
    return require_float("memory (in bytes)", float(match[1]) * unit, least=1e6)


def _url(url: Any) -> str | None:
    if url is not None:
        if not isinstance(url, str) or "::" in url or not re.fullmatch(r"[\w+]+://.*[^/].*", url):
            raise ValueError(f'checkpoint_url must be a URL like "s3://bucket/folder", not {url!r}')
        if url.startswith("file://") and not url.startswith("file:///"):
            raise ValueError(f"checkpoint_url must name an absolute path, not {url!r}")
        RemoteStorage(url)
    return url  # type: ignore[no-any-return]


class BackendFactory:
    def __init__(self, given: Mapping[str, Any]) -> None:
        self.kind = kind = given["backend"]
        if kind not in _BACKENDS:
            hint = did_you_mean(str(kind), _BACKENDS)
            raise ValueError(f"there is no backend {kind!r}; there are {_BACKENDS}.{hint}")
        if kind == "inline":
            for name, default in _NEED_A_PROCESS.items():
                if given[name] != default:
                    raise ValueError(f'{name} needs worker processes, so not backend="inline"')
        elif not hasattr(os, "fork"):
            raise BudwoodError(f'on {sys.platform}, only backend="inline" works')
        self.host_specs = self._find_host_specs()
        """Empty on Ray, where hosts come and go."""
        self._reuse = require_bool("reuse_workers", given["reuse_workers"])
        self._memory, self._is_ordered = _bytes(given["memory"]), given["ordered"]
        self.checkpoint_url = _url(given["checkpoint_url"])

    def _find_host_specs(self) -> list[HostSpec]:
        if self.kind == "ray":
            return []
        if self.kind == "mpi":
            with needs("mpi", 'backend="mpi"'):
                from budwood.backends.cluster.engines.mpi_engine import join
            return join().host_specs()
        gpus = tuple(host.visible_gpus())
        here = Host(socket.gethostname(), host.usable_cpus(), (1,) * len(gpus))
        return [HostSpec(here, host.LOOPBACK, gpus)]

    def backend(self, job: Job, has_groups: bool) -> Backend:
        if self.kind == "inline":
            from budwood.backends.inline import InlineBackend

            return InlineBackend(job, self.host_specs[0].gpus)
        from budwood.backends.local.setup import setup_for

        setup = setup_for(job, reuse=self._reuse, memory=self._memory)
        if self.kind == "local" and self.checkpoint_url is None:
            from budwood.backends.local.agent import Agent

            return Agent(job, setup, self.host_specs[0].gpus)
        from budwood.backends.cluster.driver_side.backend import ClusterBackend

        return ClusterBackend(self._engine(has_groups), job, setup, has_groups)

    def _engine(self, has_groups: bool) -> Engine:
        if self.kind == "ray":
            with needs("ray", 'backend="ray"'):
                from budwood.backends.cluster.engines.ray_engine import RayEngine
            return RayEngine(takes_turns=not (has_groups or self._is_ordered))
        if self.kind == "mpi":
            from budwood.backends.cluster.engines.mpi_engine import MpiEngine

            return MpiEngine(self.host_specs)
        from budwood.backends.cluster.engines.local_engine import LocalEngine

        return LocalEngine(self.host_specs)
