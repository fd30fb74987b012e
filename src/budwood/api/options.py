"""The keyword arguments that `bw.tune`, `bw.train`, `bw.Tuner` and the command line share.

To add an option:

1. Add a field to `Options`.
2. Add the argument to `tune` in `entry.py`, and to `train` or `Tuner` if it applies there.
3. Check the value and pass it on: in `plan.py` if the core needs it, or in `request.py` if the
   workers or the driver do.
4. To offer it on the command line, add a flag of the same name to `cli/flags.py`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from budwood.core.algorithms import Scheduler, Searcher
from budwood.driver.callbacks import Callback
from budwood.files import AnyPath
from budwood.trial.inherit.origins import Inherit
from budwood.trial.job import Wrap
from budwood.trial.strategy import StrategySettings

if TYPE_CHECKING:
    from optuna.samplers import BaseSampler

    from budwood.search.warm_start import WarmStart

Amount = float | Callable[[dict[str, Any]], float]
"""A number of cores or GPUs, or a function that computes the number from a configuration."""
Conditions = str | Callable[[Any], Any] | Sequence[str | Callable[[Any], Any]] | None
"""What a configuration must meet to be tried: functions of it, or texts such as "low < high"."""
BackendName = Literal["local", "inline", "ray", "mpi"]
Schedulers = Scheduler | str | Sequence[Scheduler | str] | None


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Options:
    """The options of a run as the user gave them, not yet checked.

    The names and defaults are those of `bw.tune`, whose docstring says what each option means.
    """

    # Which trial is better.
    minimize: str | Sequence[str] | None = None
    maximize: str | Sequence[str] | None = None
    constraints: str | Sequence[str] = ()
    score: Literal["best", "last", "mean"] = "best"

    # When the run and its trials end.
    trials: int | None = None
    total_steps: int | None = None
    seconds: float | None = None
    max_steps: int | None = None

    # What is tried.
    searcher: Searcher | str | BaseSampler = "auto"
    scheduler: Schedulers = "auto"
    conditions: Conditions = ()
    first: Iterable[Any] = ()
    known_results: Any = None
    related_results: Any = None
    repeats: int = 1
    confirm: float = 0
    warm_start: WarmStart | None = None
    seed: int | None = None
    ordered: bool = False

    # Where trials run, and with how many processes.
    backend: BackendName = "local"
    parallel: int | None = None
    workers: int | tuple[int, int] = 1
    strategy: StrategySettings | None = None
    cpus: Amount = 1
    gpus: Amount = 0
    memory: int | str | None = None
    reuse_workers: bool = True
    working_dir: Literal["driver", "trial"] = "driver"

    # What happens when a trial hangs or fails.
    timeout: float | None = None
    step_timeout: float | None = None
    grace: float = 10
    restarts: int = 3
    retries: int = 0
    retry_failed: bool = False
    rerun_outdated: bool = False
    max_failures: int | Literal["auto"] | None = "auto"

    # What the function gets.
    args: Mapping[str, Any] | None = None
    wrap: Wrap | None = None
    start_from: AnyPath | None = None
    inherit: Inherit = "state"

    # What is kept, and where.
    path: AnyPath | None = None
    checkpoint_every: float = 30
    checkpoint_url: str | None = None
    find_state: bool = True
    keep_checkpoints: int = 3
    max_paused: int = 32

    # How progress is reported.
    callbacks: Iterable[Callback] = ()
    quiet: bool = False

    @property
    def has_budget(self) -> bool:
        """True if a total of trials, steps or seconds ends the run."""
        return any(total is not None for total in (self.trials, self.total_steps, self.seconds))


def as_list(value: Any) -> list[Any]:
    """Returns the items of an option that takes one value, a list of values, or None."""
    if value is None:
        return []
    if isinstance(value, list | tuple):
        return list(value)
    return [value]
