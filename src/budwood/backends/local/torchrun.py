"""The surroundings that code written for torchrun expects."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from typing import Any

from budwood.backends.host import INTERFACE
from budwood.protocol.commands import Launch, Place
from budwood.trial.state.import_hooks import with_module


class Torchrun:
    """Sets the variables, and has `init_process_group` meet through a private file.

    Torch's own store would listen on every interface. Only ranks on several hosts use that.
    """

    def __init__(self, launch: Launch, place: Place, folder: str) -> None:
        self._place, self._file = place, f"{folder}/store-{launch.trial}-{launch.attempt}"
        self._meetings = 0
        hosts = list(dict.fromkeys(place.hosts))
        self._spans_hosts = len(hosts) > 1 and launch.host in hosts
        self._variables = {
            "RANK": place.rank,
            "LOCAL_RANK": place.local_rank if place.device is None else place.device,
            "WORLD_SIZE": place.size,
            "LOCAL_WORLD_SIZE": place.hosts.count(launch.host) if self._spans_hosts else place.size,
            "GROUP_RANK": hosts.index(launch.host) if self._spans_hosts else 0,
            "MASTER_ADDR": place.master[0],
            "MASTER_PORT": place.master[1],
            "TORCHELASTIC_RESTART_COUNT": launch.attempt - 1,
        }
        if launch.gpus and place.device is None:
            self._variables["LOCAL_RANK"] = 0  # It sees no other GPU.

    @property
    def was_used(self) -> bool:
        """Then the process is no good for another trial."""
        distributed = sys.modules.get("torch.distributed")
        return bool(self._meetings or (distributed and distributed.is_initialized()))

    def set_up(self) -> None:
        """A worker runs only groups or none, so nothing needs to be put back."""
        os.environ.update({name: str(value) for name, value in self._variables.items()})
        os.environ.setdefault(INTERFACE, "lo" if sys.platform == "linux" else "lo0")
        with_module("torch.distributed.rendezvous", self._install)
        if self._place.device:
            with_module("torch.cuda", self._choose_device)

    def _choose_device(self, cuda: Any) -> None:
        cuda._lazy_call(lambda: cuda.set_device(self._place.device))

    def _install(self, rendezvous: Any) -> None:
        rendezvous._rendezvous_handlers["env"] = self._meet

    def _meet(self, url: str, **options: Any) -> Iterator[tuple[Any, int, int]]:
        from torch.distributed import FileStore

        self._meetings += 1
        if self._spans_hosts:
            rendezvous = sys.modules["torch.distributed.rendezvous"]
            yield from rendezvous._env_rendezvous_handler(url, **options)
        yield (
            FileStore(f"{self._file}-{self._meetings}", self._place.size),
            self._place.rank,
            self._place.size,
        )
