"""The settings with which a host runs the workers of a job."""

from __future__ import annotations

import logging
import socket
import sys
import tempfile

from msgspec import Struct

from budwood.backends.local.job_pickling import rehearse
from budwood.system.sockets import new_socket_folder_path
from budwood.trial.job import Job


class Setup(Struct, frozen=True):
    """The settings for a fork server and its workers.

    These are sent ahead of the job, because unpickling the job may depend on them.
    """

    sys_path: list[str]
    argv: list[str]
    preload: list[str]
    """The modules that the fork server imports, so that no worker has to."""
    log_level: int
    reuse: bool
    """True if a worker may run one trial after another."""
    memory: float
    """The most bytes that a worker and its children may use."""
    host: str
    root: str
    """The run folder, or the scratch folder that stands in for it on this host."""
    sockets: str
    """A private folder for the workers' sockets, which lasts as long as the fork server."""
    tunnel: str = ""
    """The path of the socket at which workers ask for tunnels to other hosts."""
    is_local: bool = True
    """True if all the workers of the run are on the driver's host."""
    has_trial_directories: bool = False
    """True if each trial's folder is its working directory."""
    has_gpus: bool = False
    """True if the host has GPUs, whether or not the trials ask for any."""


def setup_for(
    job: Job,
    *,
    reuse: bool,
    memory: float,
    is_local: bool,
    has_trial_directories: bool,
    has_gpus: bool = False,
) -> Setup:
    """Returns the setup for the driver's own host. Raises if the job cannot be sent to a worker."""
    return Setup(
        sys_path=list(map(str, sys.path)),
        argv=list(sys.argv),
        preload=rehearse(job),
        log_level=logging.getLogger().getEffectiveLevel(),
        reuse=reuse,
        memory=memory,
        host=socket.gethostname(),
        root=str(job.layout.root),
        sockets=new_socket_folder_path(tempfile.gettempdir()),
        is_local=is_local,
        has_trial_directories=has_trial_directories,
        has_gpus=has_gpus,
    )
