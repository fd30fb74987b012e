"""A toy strategy that is no part of Budwood, and is written against the interface alone.

In local SGD, each worker trains its own copy of the model on its slice of each batch. The copies
are averaged only at the end of a step.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from budwood.strategies.replicated import ReplicatedStrategy
from budwood.transport.communicator import GroupCommunicator, MeshConnector
from budwood.trial.function_process import FunctionProcess
from budwood.trial.parts import AttemptParts
from budwood.trial.strategy import StrategySettings


@dataclass(frozen=True, kw_only=True)
class LocalSGD(StrategySettings):
    """What the user gives as `strategy=`."""

    implementation = __name__

    hang_timeout: float | None = None


def open_process(job, launch, link, sockets):
    parts = AttemptParts(job, launch, link, sockets.host)
    return FunctionProcess(parts, LocalSGDStrategy(parts, MeshConnector(launch, sockets)))


class LocalSGDStrategy(ReplicatedStrategy):
    """One worker of a fixed group. The model is the numpy arrays that `bw.steps` was given."""

    def __init__(self, parts, connector):
        super().__init__(parts)
        self._group = GroupCommunicator(
            parts.launch,
            connector,
            parts.driver.request_membership,
            hang_timeout=parts.job.strategy.hang_timeout,
        )

    @property
    def communicator(self):
        return self._group

    def between_batches(self, batches_done):
        """The copies differ inside a step, so there is no state to save."""

    def settle_step(self, metrics):
        self._average_the_copies()
        reporter = self.parts.reporter
        reply = reporter.submit(metrics) if self.is_leader else None
        reporter.obey(self._group.broadcast("the step reply", reply))

    def close(self):
        self._group.close()

    def _average_the_copies(self):
        for name, value in self.parts.checkpointer.objects.all_values():
            if isinstance(value, np.ndarray):
                copies = self._group.run(partial(self._group.gather, name, value))
                value[...] = np.mean(copies, axis=0)
