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
    """Every worker holds the whole model, and all share each batch. This is the default strategy.

    Args:
        transport: How gradients travel. "auto" is "nccl" between whole GPUs, "shared" memory on
            one host, and "gloo" between hosts.
        hang_timeout: The seconds that ranks wait for another before it is replaced as hung.
            By default it is 300, or half of `step_timeout` if that is less.

    >>> AllReduce(hang_timeout=20)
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
    """Servers hold the model and run the optimizer. Workers pull data, and push gradients.

    Args:
        mode: In "sync", an update is made of gradients on the current version. In "async", each
            gradient is an update.
        servers: How many processes share the model.
        gradients_per_update: In sync mode, how many share a batch; by default one for each worker.
        staleness_lr: In async mode, divide the rate by the versions that a gradient is behind.
        max_staleness: In async mode, refuse and recompute a gradient that is further behind.
        task_size: The records in a task. By default 16 batches, or one block of a file.
        batch_retries: How often a batch that fails is tried again, before the job fails.
        skip_failed: Leave such a batch out, and go on.
        save_every, keep_versions: Save every so many versions, and keep so many; by default 3.
        evaluators: How many of the workers only score for `budwood.torch.monitor`.
        hang_timeout: The seconds that a worker may hold the others up before it is replaced as
            hung. By default it is 300, or half of `step_timeout` if that is less.

    >>> ParameterServer(mode="async", servers=2).servers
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
