"""Checking the option `strategy`. No other module of `api` looks at the kind of strategy."""

from __future__ import annotations

from dataclasses import replace

from budwood.api.options import Options
from budwood.core.plan import Plan
from budwood.strategies.settings import AllReduce, ParameterServer
from budwood.trial.strategy import StrategySettings
from budwood.validate import require_float

_DEFAULT_KEPT_VERSIONS = 3


def check_strategy(options: Options) -> StrategySettings:
    """Returns the strategy of the run, with its `hang_timeout` filled in."""
    strategy = AllReduce() if options.strategy is None else options.strategy
    if not isinstance(strategy, StrategySettings):
        raise TypeError(
            f"strategy must be a bw.AllReduce(...) or a bw.ParameterServer(...), not {strategy!r}"
        )
    uses_nccl = isinstance(strategy, AllReduce) and strategy.transport == "nccl"
    if uses_nccl and not callable(options.gpus) and options.gpus < 1:
        raise ValueError('transport="nccl" needs a whole GPU for each worker: give gpus=1')

    default_timeout = Plan.patience
    if options.step_timeout is not None:
        # A hung worker must be replaced before the step's limit fails the whole trial.
        step_timeout = require_float("step_timeout", options.step_timeout, above=0)
        default_timeout = min(default_timeout, step_timeout / 2)
    return replace(strategy, hang_timeout=strategy.hang_timeout or default_timeout)


def without_nccl(strategy: StrategySettings, *, is_on_one_host: bool) -> StrategySettings:
    """Returns the strategy for hosts that have MIG slices, which NCCL does not support."""
    if not isinstance(strategy, AllReduce) or strategy.transport in ("shared", "gloo"):
        return strategy
    if strategy.transport == "nccl":
        raise ValueError('transport="nccl" cannot join MIG slices: use "auto"')
    return replace(strategy, transport="shared" if is_on_one_host else "gloo")


def server_count(strategy: StrategySettings) -> int:
    """Returns the number of processes that each trial has beside its workers."""
    return strategy.servers if isinstance(strategy, ParameterServer) else 0


def fit_to_workers(
    strategy: StrategySettings, *, least: int, most: int, most_that_fit: int, is_ordered: bool
) -> StrategySettings:
    """Check a strategy against the number of workers, and fill in what depends on that number.

    The user has asked for `least` to `most` workers, and the hosts have room for `most_that_fit`.
    """
    if not isinstance(strategy, ParameterServer):
        return strategy
    if strategy.evaluators >= least:
        raise ValueError(
            f"evaluators={strategy.evaluators} may leave no worker to train: they are among "
            f"the workers, of which there are at least {least}"
        )
    if is_ordered and most > 1:
        raise ValueError(
            "ordered=True cannot hold for several workers of a parameter server: timing "
            "decides which records meet in an update"
        )
    if strategy.mode == "async" or strategy.gradients_per_update:
        return strategy
    return replace(strategy, gradients_per_update=most_that_fit - strategy.evaluators)


def kept_versions(strategy: StrategySettings) -> tuple[int, int] | None:
    """Returns how often a version of the model is saved and how many are kept, if any are."""
    if isinstance(strategy, ParameterServer) and strategy.save_every:
        return strategy.save_every, strategy.keep_versions or _DEFAULT_KEPT_VERSIONS
    return None
