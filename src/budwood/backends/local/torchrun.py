"""The surroundings that code written for torchrun expects."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from typing import Any

from budwood.backends.host import INTERFACE
from budwood.protocol.commands import Launch, Place
from budwood.system import torch_devices
from budwood.system.sockets import LOOPBACK_INTERFACE
from budwood.trial import calls
from budwood.trial.state.import_hooks import with_module

_RENDEZVOUS_MODULE = "torch.distributed.rendezvous"


def own_gpus(launch: Launch, device: int) -> range:
    """Returns which of the GPUs that a rank sees are its own. `device` is the first of those."""
    return range(device, device + max(int(launch.resources.gpus), 1))


class Torchrun:
    """Sets torchrun's variables, and has `init_process_group` meet through a private file.

    Torch's own store would listen on every interface, so only ranks on several hosts use it.
    """

    def __init__(self, launch: Launch, place: Place, folder: str) -> None:
        """`folder` is a private folder on this host, for the file through which the ranks meet."""
        self._launch = launch
        self._place = place
        self._store_path = f"{folder}/store-{launch.trial}-{launch.attempt}"
        self._rendezvous_count = 0
        self._hosts = list(dict.fromkeys(place.hosts))
        self._spans_hosts = len(self._hosts) > 1 and launch.host in self._hosts

    @property
    def was_used(self) -> bool:
        """True if the trial has made a process group. The worker then cannot run another trial."""
        if self._rendezvous_count > 0:
            return True
        distributed = sys.modules.get("torch.distributed")
        return distributed is not None and bool(distributed.is_initialized())

    def set_up(self) -> None:
        """Prepare this process. Nothing is put back, as a worker runs only groups or none."""
        os.environ.update({name: str(value) for name, value in self._variables().items()})
        os.environ.setdefault(INTERFACE, LOOPBACK_INTERFACE)
        with_module(_RENDEZVOUS_MODULE, self._install_rendezvous)
        if self._place.device is not None:  # A reused worker still has its last rank's device.
            with_module("torch.cuda", self._choose_device)

    def _variables(self) -> dict[str, int | str]:
        launch = self._launch
        place = self._place
        master_address, master_port = place.master
        return {
            "RANK": place.rank,
            "LOCAL_RANK": self._local_rank(),
            "WORLD_SIZE": place.size,
            "LOCAL_WORLD_SIZE": place.hosts.count(launch.host) if self._spans_hosts else place.size,
            "GROUP_RANK": self._hosts.index(launch.host) if self._spans_hosts else 0,
            "MASTER_ADDR": master_address,
            "MASTER_PORT": master_port,
            "TORCHELASTIC_RESTART_COUNT": launch.attempt - 1,
        }

    def _local_rank(self) -> int:
        """Returns the value for LOCAL_RANK, which code for torchrun takes as its GPU's number."""
        if self._place.device is not None:
            return self._place.device
        if self._launch.gpus:
            return 0  # The process sees only its own GPUs.
        return self._place.local_rank

    def _choose_device(self, cuda: Any) -> None:
        """Make this rank's GPU the default, as soon as the trial initializes CUDA."""
        assert self._place.device is not None
        torch_devices.take_own_gpus(cuda, own_gpus(self._launch, self._place.device))

    def _install_rendezvous(self, rendezvous: Any) -> None:
        rendezvous._rendezvous_handlers["env"] = self._rendezvous

    def _rendezvous(self, url: str, **options: Any) -> Iterator[tuple[Any, int, int]]:
        """Yield a store, the rank and the size, as torch expects of a handler for `env://`."""
        from torch.distributed import FileStore

        self._rendezvous_count += 1
        if self._place.joining:
            # Hugging Face's Trainer makes a process group unasked. No peer is there to meet.
            own_path = f"{self._store_path}-{self._launch.process_number}-{self._rendezvous_count}"
            yield FileStore(own_path, 1), 0, 1
        if self._rendezvous_count == 1 and (session := calls.current()) is not None:
            session.parts.restorer.seed_ranks_apart()
        if self._spans_hosts:
            yield from sys.modules[_RENDEZVOUS_MODULE]._env_rendezvous_handler(url, **options)
        store = FileStore(f"{self._store_path}-{self._rendezvous_count}", self._place.size)
        yield store, self._place.rank, self._place.size
