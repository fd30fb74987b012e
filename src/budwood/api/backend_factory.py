"""Turning the options about where a run takes place into its hosts and its backend."""

from __future__ import annotations

import math
import re
import socket
from typing import get_args

from budwood.api.options import BackendName, Options
from budwood.backends import host
from budwood.backends.base import Backend
from budwood.backends.cluster.engines.base import Engine, HostSpec
from budwood.checkpoints.remote import RemoteStorage
from budwood.errors import did_you_mean, needs
from budwood.protocol.hosts import Host
from budwood.system import cores, forks, gpus
from budwood.trial.job import Job
from budwood.validate import require_bool, require_memory_size, require_one_of

_BACKENDS = get_args(BackendName)
_NEED_WORKER_PROCESSES = (
    "timeout",
    "step_timeout",
    "memory",
    "reuse_workers",
    "working_dir",
    "workers",
    "strategy",
    "checkpoint_url",
)
"""The options that must keep their defaults if trials run inline."""

_URL = re.compile(r"[\w+]+://.*[^/].*")


class BackendFactory:
    """Finds the hosts of a run, and makes its backend once the driver asks for it.

    Each backend is imported only by the runs that use it.
    """

    def __init__(self, options: Options) -> None:
        _check_backend(options)
        self._backend = options.backend
        self.host_specs = self._find_host_specs()
        """The hosts that are known at the start. On Ray there are none: hosts come and go."""
        self._reuse_workers = require_bool("reuse_workers", options.reuse_workers)
        require_one_of("working_dir", options.working_dir, ("driver", "trial"))
        self._has_trial_directories = options.working_dir == "trial"
        self._memory = _memory_in_bytes(options.memory)
        self._is_ordered = options.ordered
        self.checkpoint_url = _check_checkpoint_url(options.checkpoint_url)

    def make(self, job: Job, has_groups: bool) -> Backend:
        """Start the backend that runs the trials of `job`."""
        if self._backend == "inline":
            from budwood.backends.inline import InlineBackend

            return InlineBackend(job, self.host_specs[0].gpus)
        from budwood.backends.local.setup import setup_for

        setup = setup_for(
            job,
            reuse=self._reuse_workers,
            memory=self._memory,
            is_local=self._backend == "local",
            has_trial_directories=self._has_trial_directories,
            has_gpus=any(spec.gpus for spec in self.host_specs),
        )
        if self._backend == "local" and self.checkpoint_url is None:
            from budwood.backends.local.agent import Agent

            return Agent(job, setup, self.host_specs[0].gpus)
        # Only a cluster's agents upload checkpoints, so a local run with a URL is a cluster too.
        from budwood.backends.cluster.driver_side.backend import ClusterBackend

        return ClusterBackend(self._engine(has_groups), job, setup, has_groups)

    def _find_host_specs(self) -> list[HostSpec]:
        if self._backend == "ray":
            return []
        if self._backend == "mpi":
            with needs("mpi", 'backend="mpi"'):
                from budwood.backends.cluster.engines.mpi_world import join
            return join().host_specs()
        assert self._backend in ("local", "inline"), f"{self._backend} has no way to find hosts"
        names = tuple(gpus.visible())
        this_host = Host(socket.gethostname(), cores.usable_cpus(), (1,) * len(names))
        return [HostSpec(this_host, host.LOOPBACK, names)]

    def _engine(self, has_groups: bool) -> Engine:
        if self._backend == "ray":
            with needs("ray", 'backend="ray"'):
                from budwood.backends.cluster.engines.ray_engine import RayEngine
            return RayEngine(takes_turns=not (has_groups or self._is_ordered))
        if self._backend == "mpi":
            from budwood.backends.cluster.engines.mpi_engine import MpiEngine

            return MpiEngine(self.host_specs)
        assert self._backend == "local", f"{self._backend} has no engine"
        from budwood.backends.cluster.engines.local_engine import LocalEngine

        return LocalEngine(self.host_specs)


def _check_backend(options: Options) -> None:
    if options.backend not in _BACKENDS:
        hint = did_you_mean(str(options.backend), _BACKENDS)
        raise ValueError(f"there is no backend {options.backend!r}; there are {_BACKENDS}.{hint}")
    if options.backend == "inline":
        defaults = Options()
        for name in _NEED_WORKER_PROCESSES:
            if getattr(options, name) != getattr(defaults, name):
                forks.require_worker_processes(name, f", or leave {name} out")
                raise ValueError(
                    f'{name} needs worker processes, which backend="inline" does not have'
                )
    else:
        forks.require_worker_processes(
            f'backend="{options.backend}"',
            ', or pass backend="inline" to run one trial at a time in this process',
        )


def _memory_in_bytes(memory: int | str | None) -> float:
    """Returns the limit on a trial's memory, which is infinite if the option is None."""
    return math.inf if memory is None else require_memory_size("memory", memory)


def _check_checkpoint_url(url: str | None) -> str | None:
    if url is None:
        return None
    # With "::", fsspec chains several file systems, which is not supported.
    if not isinstance(url, str) or "::" in url or not _URL.fullmatch(url):
        raise ValueError(f'checkpoint_url must be a URL like "s3://bucket/folder", not {url!r}')
    if url.startswith("file://") and not url.startswith("file:///"):
        raise ValueError(f"checkpoint_url must name an absolute path, not {url!r}")
    RemoteStorage(url)  # This raises if the library for the URL's protocol is missing.
    return url
