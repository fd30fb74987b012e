"""The two ways to start a run: `bw.tune` for a search, and `bw.train` for one job."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from budwood.api.options import Amount, BackendName, Conditions, Options, Schedulers
from budwood.api.request import job_request, search_request
from budwood.core.algorithms import Searcher
from budwood.driver.callbacks import Callback
from budwood.driver.run import execute
from budwood.files import AnyPath
from budwood.results.run import Run
from budwood.trial.inherit.origins import Inherit
from budwood.trial.job import Wrap
from budwood.trial.strategy import StrategySettings

if TYPE_CHECKING:
    from optuna.samplers import BaseSampler

    from budwood.search.warm_start import WarmStart


def tune(
    fn: Callable[..., Any],
    space: Any = None,
    *,
    minimize: str | Sequence[str] | None = None,
    maximize: str | Sequence[str] | None = None,
    constraints: str | Sequence[str] = (),
    score: Literal["best", "last", "mean"] = "best",
    trials: int | None = None,
    total_steps: int | None = None,
    seconds: float | None = None,
    max_steps: int | None = None,
    searcher: Searcher | str | BaseSampler = "auto",
    scheduler: Schedulers = "auto",
    conditions: Conditions = (),
    first: Iterable[Any] = (),
    known_results: Any = None,
    related_results: Any = None,
    repeats: int = 1,
    confirm: float = 0,
    warm_start: WarmStart | None = None,
    parallel: int | None = None,
    workers: int | tuple[int, int] = 1,
    cpus: Amount = 1,
    gpus: Amount = 0,
    memory: int | str | None = None,
    strategy: StrategySettings | None = None,
    timeout: float | None = None,
    step_timeout: float | None = None,
    grace: float = 10,
    restarts: int = 3,
    retries: int = 0,
    retry_failed: bool = False,
    rerun_outdated: bool = False,
    max_failures: int | Literal["auto"] | None = "auto",
    args: Mapping[str, Any] | None = None,
    wrap: Wrap | None = None,
    start_from: AnyPath | None = None,
    inherit: Inherit = "state",
    path: AnyPath | None = None,
    checkpoint_every: float = 30,
    checkpoint_url: str | None = None,
    find_state: bool = True,
    keep_checkpoints: int = 3,
    max_paused: int = 32,
    backend: BackendName = "local",
    reuse_workers: bool = True,
    working_dir: Literal["driver", "trial"] = "driver",
    callbacks: Iterable[Callback] = (),
    seed: int | None = None,
    ordered: bool = False,
    quiet: bool = False,
) -> Run:
    """Search `space` for the configuration that gives `fn(config, **args)` the best score.

    `fn` is any callable, or a subclass of `bw.Model`. `space` may also be a dataclass.

    The same call with the same `path` continues the run, whether it finished or was killed.

    >>> import budwood as bw, tempfile
    >>> with tempfile.TemporaryDirectory() as path:
    ...     space = {"x": bw.integer(0, 5)}
    ...     run = bw.tune(lambda c: (c["x"] - 2) ** 2, space, minimize="y", path=path, quiet=True)
    >>> run.best.config, run.best.score
    ({'x': 2}, 0.0)

    Args:
        minimize, maximize: The objectives: a metric's name, or a list of them.
        constraints: What a score must meet to count, as in ["latency <= 20"].
        score: Whether a trial counts by its best step, its last, or the mean of its steps, as for
            folds. A returned score overrides all three.
        trials, total_steps, seconds: Totals for the run; the first that is reached ends it.
        max_steps: The most steps for one trial.
        searcher: "auto", "random", "grid", "tpe", a `Searcher`, or a sampler of Optuna's.
        scheduler: "auto", None for no early stopping, a `Scheduler`, or a list of them.
        conditions: What a configuration must meet to be tried: functions of it, or "low < high".
        first: Configurations to try before any other. Values that they leave out are drawn.
        known_results: Results of the same problem, which count as trials that are done: an Optuna
            study, another run, a data frame, a CSV file, or a list of these.
        related_results: The same for a related problem. Its best configurations are tried first.
        repeats: How many trials each configuration gets, each with its own seed. Their mean counts.
        confirm: The share of the budget that goes to running the leaders again with new seeds.
        warm_start: Lets new trials begin with the weights of earlier ones.
        parallel: Trials at once; by default as many as fit.
        workers: The processes of one trial: a number, or (least, most).
        strategy: How the workers train together: `AllReduce`, or `ParameterServer`.
        cpus, gpus: For each process: a number, or a function of the configuration.
        memory: The most that a trial and its children may use, in bytes or as in "4GB".
        timeout, step_timeout: The seconds that a trial, or one step of it, may take.
        grace: Seconds that running trials get to reach their next step when the run is cut short.
        restarts: How often a trial whose worker is killed goes on, with no checkpoint in between.
        retries: How often a trial that raises, crashes or breaks a limit is tried again.
        retry_failed: Run the trials that failed in earlier calls again.
        rerun_outdated: Start the trials that ran other code or data than this call's over.
        max_failures: Failures in a row that end the run. "auto" is 10 at the start and 50 later.
        args: Keyword arguments for `fn`. They are sent once, however large.
        wrap: `wrap(config)` gives a context manager that each trial runs in, inside its worker.
        start_from: A checkpoint, or its path, from which every trial starts.
        inherit: What to take from `start_from`. With "state", a trial goes on from the
            checkpoint's step. With "weights" or "weights+optimizer", it takes what fits of those,
            and begins at step 0, as for training on new data.
        path: The run folder; by default a new one under ./budwood-runs.
        checkpoint_every: Seconds between the saves that guard a running trial against a kill.
        checkpoint_url: An fsspec URL, as in "s3://bucket/folder", to keep the checkpoints at.
        find_state: With False, a checkpoint holds only the objects that the function names.
        keep_checkpoints: How many of the best finished trials keep their checkpoints.
        max_paused: The most paused trials; beyond it the least promising one is stopped.
        backend: "local" for worker processes, "inline" for this process, or "ray" or "mpi".
        reuse_workers: With False, each trial gets a fresh process.
        working_dir: With "trial", relative paths write to the trial's own folder, and still read.
        ordered: Make the run depend on `seed` and `parallel` alone, and not on timing.

    Raises:
        RunFailed: The function fails whatever it is given.
        StorageError: The run folder cannot be used.
    """
    options = Options(
        minimize=minimize,
        maximize=maximize,
        constraints=constraints,
        score=score,
        trials=trials,
        total_steps=total_steps,
        seconds=seconds,
        max_steps=max_steps,
        searcher=searcher,
        scheduler=scheduler,
        conditions=conditions,
        first=first,
        known_results=known_results,
        related_results=related_results,
        repeats=repeats,
        confirm=confirm,
        warm_start=warm_start,
        parallel=parallel,
        workers=workers,
        cpus=cpus,
        gpus=gpus,
        memory=memory,
        strategy=strategy,
        timeout=timeout,
        step_timeout=step_timeout,
        grace=grace,
        restarts=restarts,
        retries=retries,
        retry_failed=retry_failed,
        rerun_outdated=rerun_outdated,
        max_failures=max_failures,
        args=args,
        wrap=wrap,
        start_from=start_from,
        inherit=inherit,
        path=path,
        checkpoint_every=checkpoint_every,
        checkpoint_url=checkpoint_url,
        find_state=find_state,
        keep_checkpoints=keep_checkpoints,
        max_paused=max_paused,
        backend=backend,
        reuse_workers=reuse_workers,
        working_dir=working_dir,
        callbacks=callbacks,
        seed=seed,
        ordered=ordered,
        quiet=quiet,
    )
    return execute(search_request(fn, space, options))


def train(
    fn: Callable[..., Any],
    config: Any = None,
    *,
    schedule: Sequence[tuple[int, Mapping[str, Any]]] | None = None,
    minimize: str | Sequence[str] | None = None,
    maximize: str | Sequence[str] | None = None,
    constraints: str | Sequence[str] = (),
    score: Literal["best", "last", "mean"] = "best",
    total_steps: int | None = None,
    seconds: float | None = None,
    max_steps: int | None = None,
    scheduler: Schedulers = None,
    workers: int | tuple[int, int] = 1,
    cpus: Amount = 1,
    gpus: Amount = 0,
    memory: int | str | None = None,
    strategy: StrategySettings | None = None,
    timeout: float | None = None,
    step_timeout: float | None = None,
    grace: float = 10,
    restarts: int = 3,
    retries: int = 0,
    args: Mapping[str, Any] | None = None,
    wrap: Wrap | None = None,
    start_from: AnyPath | None = None,
    inherit: Inherit = "state",
    path: AnyPath | None = None,
    checkpoint_every: float = 30,
    checkpoint_url: str | None = None,
    find_state: bool = True,
    backend: BackendName = "local",
    reuse_workers: bool = True,
    working_dir: Literal["driver", "trial"] = "driver",
    callbacks: Iterable[Callback] = (),
    seed: int | None = None,
    ordered: bool = False,
    quiet: bool = False,
) -> Run:
    """Run `fn(config, **args)` as a job that survives kills. The arguments are those of `tune`.

    The objective is optional. The job is `run.best`; if it fails, `RunFailed` is raised, and the
    same call goes on from its last checkpoint. `schedule` changes the configuration at given
    steps: it is a trial's `schedule` to replay, or a list of `(from_step, config)`.

    >>> import budwood as bw, tempfile
    >>> def count(config):
    ...     state = {"total": 0}
    ...     for step in bw.steps(3, state=state):
    ...         state["total"] += config["by"]
    >>> with tempfile.TemporaryDirectory() as path:
    ...     bw.train(count, {"by": 2}, path=path, quiet=True).best.checkpoint.load()
    {'state': {'total': 6}}
    """
    options = Options(
        minimize=minimize,
        maximize=maximize,
        constraints=constraints,
        score=score,
        total_steps=total_steps,
        seconds=seconds,
        max_steps=max_steps,
        scheduler=scheduler,
        workers=workers,
        cpus=cpus,
        gpus=gpus,
        memory=memory,
        strategy=strategy,
        timeout=timeout,
        step_timeout=step_timeout,
        grace=grace,
        restarts=restarts,
        retries=retries,
        args=args,
        wrap=wrap,
        start_from=start_from,
        inherit=inherit,
        path=path,
        checkpoint_every=checkpoint_every,
        checkpoint_url=checkpoint_url,
        find_state=find_state,
        backend=backend,
        reuse_workers=reuse_workers,
        working_dir=working_dir,
        callbacks=callbacks,
        seed=seed,
        ordered=ordered,
        quiet=quiet,
    )
    return execute(job_request(fn, config, options, schedule))
