"""The settings of the built-in strategies, which say how the workers of a trial train together."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from budwood.trial.strategy import StrategySettings
from budwood.validate import require_bool, require_float, require_int, require_one_of

_OPTIONAL_COUNTS = {
    "gradients_per_update": 1,
    "max_staleness": 0,
    "task_size": 1,
    "save_every": 1,
    "keep_versions": 1,
}
"""The settings of `ParameterServer` that may be None, each with its least value."""


@dataclass(frozen=True, kw_only=True)
class AllReduce(StrategySettings):
    """The default strategy, in which each worker holds the whole model and a slice of each batch.

    Args:
        transport: How the gradients travel between the workers: `"shared"` memory, `"gloo"` or
            `"nccl"`. With `"auto"`, Budwood uses NCCL between whole GPUs, shared memory on one
            host, and Gloo between hosts.
        hang_timeout: The seconds that the workers wait for another worker before that worker is
            taken to be hung and is replaced. The default is 300, or half of `step_timeout` if that
            is less.

    >>> import budwood as bw
    >>> bw.AllReduce(hang_timeout=20)
    AllReduce(transport='auto', hang_timeout=20)
    """

    implementation = "budwood.strategies.allreduce"

    transport: Literal["auto", "shared", "gloo", "nccl"] = "auto"
    hang_timeout: float | None = None

    def __post_init__(self) -> None:
        require_one_of("transport", self.transport, ("auto", "shared", "gloo", "nccl"))
        if self.hang_timeout is not None:
            require_float("hang_timeout", self.hang_timeout, above=0)


@dataclass(frozen=True, kw_only=True)
class ParameterServer(StrategySettings):
    """The strategy in which servers hold the model and run the optimizer.

    The workers fetch data and weights, and send their gradients to the servers. The model's version
    is the number of updates that it has had.

    Args:
        mode: With `"sync"`, each update is made from gradients that were computed on the current
            version. With `"async"`, each gradient is an update of its own.
        servers: The number of processes over which the model is split.
        gradients_per_update: In sync mode, the number of gradients into which each batch is split.
            By default, there is one gradient for each worker.
        staleness_lr: If True in async mode, the learning rate is divided by the number of versions
            that a gradient is behind.
        max_staleness: In async mode, a gradient that is more than this many versions behind is
            refused and computed again.
        task_size: The number of records that a worker is given at a time. The default is 16
            batches, or one block of a file.
        batch_retries: How many more times a failing batch is tried before the job fails.
        skip_failed: If True, a batch that keeps failing is left out, and the job goes on.
        save_every: The number of versions between two saved versions of the model.
        keep_versions: With `save_every`, the number of saved versions to keep. The default is 3.
        evaluators: The number of workers that do not train, and only evaluate for
            `budwood.torch.monitor`.
        hang_timeout: The seconds that a worker may hold up the others before that worker is taken
            to be hung and is replaced. The default is 300, or half of `step_timeout` if that is
            less.

    >>> import budwood as bw
    >>> bw.ParameterServer(mode="async", servers=2).servers
    2
    """

    implementation = "budwood.strategies.parameter_server.launch"
    preloaded_modules = ("torch._dynamo", implementation)

    mode: Literal["sync", "async"] = "sync"
    servers: int = 1
    gradients_per_update: int | None = None
    staleness_lr: bool = False
    max_staleness: int | None = None
    task_size: int | None = None
    batch_retries: int = 2
    skip_failed: bool = False
    save_every: int | None = None
    keep_versions: int | None = None
    evaluators: int = 0
    hang_timeout: float | None = None

    def __post_init__(self) -> None:
        self._check_each_value()
        self._check_combinations()

    @property
    def gradients(self) -> int:
        """The number of gradients that make one update."""
        return self.gradients_per_update or 1

    @property
    def is_repeatable(self) -> bool:
        """In async mode, timing decides the order of the updates."""
        return self.mode == "sync"

    def _check_each_value(self) -> None:
        require_one_of("mode", self.mode, ("sync", "async"))
        require_int("servers", self.servers, least=1)
        require_int("batch_retries", self.batch_retries, least=0)
        require_int("evaluators", self.evaluators, least=0)
        for name, least in _OPTIONAL_COUNTS.items():
            if (value := getattr(self, name)) is not None:
                require_int(name, value, least=least)
        if self.hang_timeout is not None:
            require_float("hang_timeout", self.hang_timeout, above=0)
        require_bool("skip_failed", self.skip_failed)
        require_bool("staleness_lr", self.staleness_lr)

    def _check_combinations(self) -> None:
        has_staleness_setting = self.staleness_lr or self.max_staleness is not None
        if self.mode == "sync" and has_staleness_setting:
            raise ValueError(
                'staleness_lr and max_staleness are for mode="async": sync takes no stale gradient'
            )
        if self.mode == "async" and self.gradients > 1:
            raise ValueError(
                f'gradients_per_update={self.gradients} is for mode="sync": in "async" each '
                "gradient is an update"
            )
        if self.keep_versions is not None and self.save_every is None:
            raise ValueError("keep_versions needs save_every: the versions between two saves")
