"""How a host is to run the workers of a job."""

from __future__ import annotations

import logging
import os
import socket
import sys
import tempfile
from dataclasses import dataclass

from budwood.backends.local.job_pickling import rehearse
from budwood.trial.job import Job

_LONGEST_PARENT = 50


@dataclass(frozen=True)
class Setup:
    """It is sent ahead of the job, whose loading may depend on it."""

    sys_path: list[str]
    argv: list[str]
    preload: list[str]
    log_level: int
    reuse: bool
    memory: float
    host: str
    root: str
    """The run folder, or what stands in for it on this host."""
    sockets: str
    """A private folder that lasts as long as the template."""
    tunnel: str = ""
    """The socket that leads to other hosts."""


def place_for_sockets(parent: str) -> str:
    """A new name. The path of a Unix socket may have only about a hundred bytes."""
    is_short = len(os.fsencode(parent)) <= _LONGEST_PARENT
    return os.path.join(parent if is_short else "/tmp", f"budwood-{os.urandom(6).hex()}")


def setup_for(job: Job, *, reuse: bool, memory: float) -> Setup:
    """For the driver's own machine. Raises if the job cannot be sent to a worker."""
    return Setup(
        list(map(str, sys.path)),
        list(sys.argv),
        rehearse(job),
        logging.getLogger().getEffectiveLevel(),
        reuse,
        memory,
        socket.gethostname(),
        str(job.layout.root),
        place_for_sockets(tempfile.gettempdir()),
    )
