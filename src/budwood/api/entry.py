"""The two ways to start a run: `bw.tune` for a search, and `bw.train` for one job."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from budwood.api.keywords import require_known_keywords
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
from budwood.validate import checked_by

if TYPE_CHECKING:
    from optuna.samplers import BaseSampler

    from budwood.search.warm_start import WarmStart


@checked_by(require_known_keywords)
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
    """Search `space` for the configuration that gives `fn` the best score, and return a `bw.Run`.

    Each configuration that is tried is a trial, for which Budwood calls `fn(config, **args)`. The
    same call with the same `path` continues the run, whether the run finished or was killed.

    Args:
        fn: The training function. It may be any callable, or a subclass of `bw.Model`.
        space: The search space: a dict or a dataclass whose values are distributions, such as
            `bw.uniform(0, 1)`, or constants.
        minimize, maximize: The name of the metric to minimize or to maximize, which is the
            objective. Give a list of names, or give both arguments, for several objectives.
        constraints: What a trial's metrics must meet for its score to count, as in
            `["latency <= 20"]`.
        score: Whether a trial is scored by its `"best"` step, its `"last"` step, or the `"mean"` of
            its steps, as for folds. If the function returns a score, that score counts instead.
        trials: The budget of trials, including the failed ones. The three budgets are totals over
            every call with the same `path`, and the first budget that is spent ends the run.
        total_steps: The budget of steps, summed over all trials.
        seconds: The budget of time.
        max_steps: The most steps that one trial may take.
        searcher: The algorithm that chooses configurations: `"auto"`, `"random"`, `"grid"`,
            `"tpe"`, a `bw.Searcher`, or one of Optuna's samplers.
        scheduler: The algorithm that pauses and stops poor trials: `"auto"`, `"paired"`, a
            `bw.Scheduler`, or a list of these. With None, no trial ends early.
        conditions: What a configuration must meet to be tried. Each condition is a function of the
            configuration, or text such as `"low < high"`.
        first: Configurations to try before any others. Values that they leave out are drawn from
            the space.
        known_results: Earlier results of the same problem, which count as finished trials. Give an
            Optuna study, another run, a data frame, a CSV file, or a list of these.
        related_results: Results of a related problem, in the same forms as `known_results`. Their
            best configurations guide the first trials.
        repeats: The number of trials for each configuration, each with its own seed. Configurations
            are ranked by the mean score of their repeats.
        confirm: The share of the budget that is spent on running the leading configurations again
            with new seeds.
        warm_start: A `bw.WarmStart`, which lets new trials begin with the weights of earlier
            trials.
        parallel: The number of trials that run at once. By default, as many run as fit.
        workers: The number of processes that train one trial together. With a pair `(least, most)`,
            workers may leave and join during training.
        cpus, gpus: The cores and the GPUs that each process gets. Each is a number, which may be a
            fraction, or a function of the configuration.
        memory: The most memory that a process and its children may use, as a number of bytes or as
            text such as `"4GB"`.
        strategy: How the workers of a trial train together: a `bw.AllReduce`, which is the default,
            or a `bw.ParameterServer`.
        timeout: The seconds that one trial may run, summed over all its attempts.
        step_timeout: The seconds that a trial may run without ending a step.
        grace: The seconds that running trials get to reach their next step when the run is cut
            short, for example by Ctrl-C.
        restarts: How many kills of its worker a trial survives, with no checkpoint in between.
        retries: How many more times a trial is tried after it raises an exception, crashes, or
            exceeds a limit on time or memory.
        retry_failed: If True, the trials that failed in earlier calls are run again.
        rerun_outdated: If True, the trials that ran other code or data than this call has are
            started over.
        max_failures: The number of failures in a row that end the run. With `"auto"`, the number is
            10 at the start of the run and 50 later. With None, there is no limit.
        args: Keyword arguments for `fn`, such as the data. They are sent to the workers only once,
            however large they are.
        wrap: A function that takes the configuration and returns a context manager. Each trial runs
            inside that context manager, in the trial's worker.
        start_from: A `bw.Checkpoint`, or the path of one, from which every trial starts.
        inherit: What a trial takes from `start_from`. With `"state"`, the trial takes everything
            and resumes at the checkpoint's step. With `"weights"` or `"weights+optimizer"`, the
            trial takes only those parts and begins at step 0, as for training on new data.
        path: The run folder. By default, it is a new folder under `./budwood-runs`.
        checkpoint_every: The seconds between the saves that protect a running trial against a kill.
        checkpoint_url: An fsspec URL, such as `"s3://bucket/folder"`, at which to keep the
            checkpoints.
        find_state: If True, Budwood also saves whatever else the training loop changes, besides
            the objects that the function names. If False, a checkpoint holds only those objects.
        keep_checkpoints: How many of the best finished trials keep their checkpoints.
        max_paused: The most trials that a scheduler may keep paused. Beyond this number, the least
            promising paused trial is stopped.
        backend: Where the trials run: `"local"` for worker processes on this machine, `"inline"`
            for this process, or `"ray"` or `"mpi"` for a cluster.
        reuse_workers: If False, each trial gets a fresh process.
        working_dir: With `"driver"`, trials share the working directory of this process. With
            `"trial"`, each trial works in its own folder, and can still read existing files by
            their relative paths.
        callbacks: A list of `bw.Callback` objects, which are told of the run's progress.
        seed: The seed that decides the searcher's draws and the seeds of the trials. By default, it
            is random.
        ordered: If True, the run is repeatable: it depends on `seed` and `parallel`, and not on
            timing. The price is that fast trials wait for slow trials.
        quiet: If True, only warnings are shown.

    Raises:
        RunFailed: Too many trials failed in a row, or every trial failed.
        StorageError: The run folder cannot be read or written.

    >>> import budwood as bw, tempfile
    >>> with tempfile.TemporaryDirectory() as path:
    ...     space = {"x": bw.integer(0, 5)}
    ...     run = bw.tune(lambda c: (c["x"] - 2) ** 2, space, minimize="y", path=path, quiet=True)
    >>> run.best.config, run.best.score
    ({'x': 2}, 0.0)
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


@checked_by(require_known_keywords)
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
    """Train one configuration as a job that survives kills, and return a `bw.Run`.

    A job is a run of a single trial, which is `run.best`. A job needs no objective. If the job
    fails or is killed, the same call with the same `path` resumes it from its last checkpoint.

    Args:
        config: The configuration that is passed to `fn`.
        schedule: Changes the configuration at given steps. Give a list of pairs
            `(from_step, config)`, or the `schedule` of a trial to replay that trial.
        scheduler: A `bw.Scheduler`, or a list of them, that may end the job early. By default, a
            job has no scheduler.

    Raises:
        RunFailed: The job failed.
        StorageError: The run folder cannot be read or written.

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
