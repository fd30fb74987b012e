"""Sampling the weights of a rank that trains on its slices, and may not share its gradients.

The core compares the ranks' samples, so no rank waits for another, and the ranks need not agree on
whether to send one.
"""

from __future__ import annotations

import sys
import zlib
from typing import Any

from budwood.data.checksums import checksum_of_sample
from budwood.transport.communicator import Communicator, has_own_process_group
from budwood.trial.driver_client import DriverClient
from budwood.trial.state.samples import sample_of

_LIBRARIES_THAT_SHARE = ("mpi4py.MPI", "horovod", "hivemind", "ray.util.collective")
"""With one of these, the ranks may exchange gradients out of Budwood's sight."""


class WeightWatch:
    """Watches the optimizers that step after the rank has taken a slice of a batch."""

    def __init__(self, communicator: Communicator, driver: DriverClient) -> None:
        self._communicator = communicator
        self._driver = driver
        self._hook: Any = None
        self._is_over = False
        self._parameters: dict[int, Any] = {}
        """The parameters that the optimizers have stepped in the current step, by their ids."""
        self._first_parameters: list[Any] = []
        """The parameters of the first such step, which are compared again at the function's end."""
        self._checksum_at_start: int | None = None
        self._checksum_of_slices: int | None = 0
        """This covers the data of every update, and is None once it can prove nothing."""
        self._steps_with_updates = 0

    def start(self) -> None:
        """Call this before each batch. It does nothing unless torch is in use."""
        if self._hook is not None or self._is_over or "torch" not in sys.modules:
            return
        if has_own_process_group():
            self.stop()
            return
        from torch.optim.optimizer import register_optimizer_step_pre_hook

        self._hook = register_optimizer_step_pre_hook(self._before_optimizer_step)

    def stop(self) -> None:
        """The attempt is over, or the ranks have a way to share their gradients."""
        self._is_over = True
        self._parameters = {}
        self._first_parameters = []
        if self._hook is not None:
            self._hook.remove()
            self._hook = None

    def end_step(self, batches: int) -> None:
        """`batches` is the number of batches that the trial has handed out."""
        self._communicator.has_given_a_slice = False
        self._communicator.latest_slice = None
        if not self._parameters:
            return
        self._steps_with_updates += 1
        # The first updates may change nothing, as in a warm-up. Later samples get ever rarer.
        is_power_of_two = self._steps_with_updates.bit_count() == 1
        if is_power_of_two:
            self._send(f"batch {batches}", list(self._parameters.values()))
        self._parameters = {}

    def end_function(self, has_loop: bool) -> None:
        """Without a loop over `bw.steps`, the ranks may have ended no step at the same moment."""
        if self._parameters or (self._first_parameters and not has_loop):
            self._send("the end", self._first_parameters)

    def _before_optimizer_step(self, optimizer: Any, *_: Any) -> None:
        if not self._communicator.has_given_a_slice or has_own_process_group():
            return
        stepped = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        if self._checksum_at_start is None:
            self._checksum_at_start = _checksum(stepped)
            self._first_parameters = stepped
        self._parameters.update((id(parameter), parameter) for parameter in stepped)
        data = self._communicator.latest_slice
        if data is None or self._checksum_of_slices is None or self._may_have_exchanged():
            self._checksum_of_slices = None
        else:
            self._checksum_of_slices = checksum_of_sample([self._checksum_of_slices, data])

    def _may_have_exchanged(self) -> bool:
        if self._communicator.operations > 0:
            return True
        return any(name in sys.modules for name in _LIBRARIES_THAT_SHARE)

    def _send(self, moment: str, parameters: list[Any]) -> None:
        assert self._checksum_at_start is not None
        of_slice = None if self._may_have_exchanged() else self._checksum_of_slices
        self._driver.report_weights(
            moment, self._checksum_at_start, _checksum(parameters), of_slice
        )


def _checksum(parameters: list[Any]) -> int:
    from torch.nn.parameter import is_lazy

    dense = [each for each in parameters if not (is_lazy(each) or each.is_sparse)]
    return zlib.crc32(repr([sample_of(each).tolist() for each in dense]).encode())
