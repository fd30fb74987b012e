"""One call of the sweeper, from Hydra's config to the results and the exit status."""

from __future__ import annotations

import shlex
import signal
from dataclasses import replace
from functools import partial
from typing import Any

from hydra.errors import CompactHydraException
from omegaconf import DictConfig

from budwood.api.request import search_request
from budwood.core.ending import Ending, EndKind
from budwood.driver.callbacks import Callback
from budwood.driver.hints import Hints
from budwood.driver.progress import Progress
from budwood.driver.run import RunRequest, execute
from budwood.errors import BudwoodError, RunFailed
from budwood.files import shortest_form
from budwood.integrations._hydra.composer import Composer
from budwood.integrations._hydra.folders import SweepFolders, require_subdir
from budwood.integrations._hydra.identity import digest_of_parts, identify
from budwood.integrations._hydra.job import HydraJob, TaskFunction
from budwood.integrations._hydra.results import write_results
from budwood.integrations._hydra.settings import read_settings, with_setting_names
from budwood.integrations._hydra.space import read_space
from budwood.results.run import Run
from budwood.results.trial import Trial
from budwood.system.forks import require_worker_processes


def run_sweep(
    hydra_context: Any, task_function: TaskFunction, config: DictConfig, arguments: list[str]
) -> Run:
    """Begin or continue the sweep. Hydra shows an error from here with no traceback."""
    try:
        require_worker_processes("a Hydra sweep")
        return _Sweep(hydra_context, task_function, config, arguments).run()
    except (BudwoodError, TypeError, ValueError) as error:
        raise CompactHydraException(f"budwood: {error}") from error
    except KeyboardInterrupt:  # The driver has said how to continue.
        raise SystemExit(128 + signal.SIGINT) from None


class _StartWatch(Callback):
    """Notes whether this call has run any trial. Once it has, the sweep's folders are its own."""

    def __init__(self, folders: SweepFolders) -> None:
        self._folders = folders
        self.has_seen_a_start = False

    def on_trial_start(self, trial: Trial) -> None:
        if not self.has_seen_a_start:
            self.has_seen_a_start = True
            self._folders.take_over()


class _Sweep:
    """A sweep whose settings are checked, and whose folders are chosen."""

    def __init__(
        self,
        hydra_context: Any,
        task_function: TaskFunction,
        config: DictConfig,
        arguments: list[str],
    ) -> None:
        self._settings = settings = read_settings(config)
        require_subdir(config)
        composer = Composer(hydra_context.config_loader, config)
        self._space = read_space(settings.params, arguments, composer.options_of_group)
        identity = identify(task_function, config, settings, self._space, composer)
        self._metrics = [objective.metric for objective in settings.objectives]
        job = HydraJob(
            hydra_context=hydra_context,
            composer=composer,
            space=self._space,
            metrics=self._metrics,
            has_named_metrics=settings.has_named_metrics,
            code=digest_of_parts(identity.code),
            checked_paths=composer.paths_read,
        )
        self._function = partial(job, task_function)
        args = {"hydra_config": digest_of_parts(identity.config)}
        self._options = replace(settings.options, args=args)

        # A first request checks all the options, before any folder is made.
        checked = self._make_request(self._options.path)
        path = None if self._options.path is None else checked.job.layout.root
        self._folders = SweepFolders(config, identity, path)

    def _make_request(self, path: Any) -> RunRequest:
        space = {parameter.name: parameter.distribution for parameter in self._space.parameters}
        try:
            return search_request(self._function, space, replace(self._options, path=path))
        except (TypeError, ValueError) as error:
            raise ValueError(with_setting_names(str(error))) from error

    def run(self) -> Run:
        request = self._make_request(self._folders.run)
        watch = _StartWatch(self._folders)
        notes = [f"Output folders: {self._folders.sweep}", *self._space.notes]
        request = replace(
            request,
            notes=[*notes, *map(with_setting_names, request.notes)],
            hints=self._hints(),
            callbacks=[*request.callbacks, watch],
        )
        run = execute(request)
        write_results(run, self._folders.sweep, self._space, self._metrics)
        has_done_its_work = run._record.ending != EndKind.INTERRUPTED
        if has_done_its_work and not watch.has_seen_a_start:
            Progress().warn(self._describe_finished(run))
        self._require_success(run)
        return run

    def _hints(self) -> Hints:
        path = shlex.quote(str(shortest_form(self._folders.run)))
        path_in_format = path.replace("{", "{{").replace("}", "}}")
        return Hints(
            go_on="give the same command again",
            repeats="hydra.sweeper.repeats=",
            # After a fix, only the path leads back to this sweep.
            retry=f"hydra.sweeper.path={path} hydra.sweeper.retry_failed=true",
            rerun="hydra.sweeper.rerun_outdated=true",
            error=f"budwood log {path_in_format} {{trial}}",
            front="in optimization_results.yaml",
            reword=with_setting_names,
        )

    def _describe_finished(self, run: Run) -> str:
        text = f"no trial ran, because this sweep is already finished: {run.reason}."
        budgets = [
            name
            for name in ("trials", "total_steps", "seconds")
            if getattr(self._options, name) is not None
        ]
        has_more = run.reason != Ending.space_used_up().reason
        if budgets and has_more and run._record.ending != EndKind.SCHEDULER:
            names = " or ".join(with_setting_names(f"{name}=").rstrip("=") for name in budgets)
            text += f" For more trials, raise {names}."
        if self._options.path is not None:
            setting = "hydra.sweeper.path"
        elif self._folders.has_timestamp:
            setting = "hydra.sweeper.study_name"
        else:
            setting = "hydra.sweep.dir"
        return f"{text} To start afresh, give a new {setting}"

    def _require_success(self, run: Run) -> None:
        """Raise if the command should end with the status 1."""
        failed = [trial for trial in run.trials if trial.status == "failed"]
        rate = self._settings.max_failure_rate
        if failed and len(failed) / len(run.trials) > rate:
            raise RunFailed(
                f"{len(failed)} of {len(run.trials)} trials failed, which is more than "
                f"hydra.sweeper.max_failure_rate={rate:g} allows. Trial {failed[0].id}: "
                f"{failed[0].error}"
            )
        if not run._winners:
            raise RunFailed("the sweep has no best trial")
