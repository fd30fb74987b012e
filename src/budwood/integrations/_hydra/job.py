"""Running one attempt of a trial as a Hydra job, inside a worker."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Iterator, Mapping, Sized
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.singleton import Singleton
from hydra.core.utils import run_job
from omegaconf import DictConfig, open_dict

from budwood.errors import TrialEnded
from budwood.integrations._hydra.composer import Composer
from budwood.integrations._hydra.folders import use_own_output_folder
from budwood.integrations._hydra.space import SweepSpace
from budwood.trial import calls
from budwood.trial.session import Session

TaskFunction = Callable[[DictConfig], Any]


@dataclass(eq=False, repr=False)
class HydraJob:
    """The trials' function, once `functools.partial` has given it the app's task function.

    The task function is no attribute, because Budwood does not look into its own objects, and must
    see what the task function leads to.
    """

    hydra_context: Any
    composer: Composer
    space: SweepSpace
    metrics: list[str]
    """The names of the objectives, in the order in which the app returns their values."""
    has_named_metrics: bool
    code: str
    """A digest of the app's code."""
    checked_paths: set[str]
    """The config files that are part of the sweep's identity."""
    hydra_state: Any = None
    """Hydra's global state, from when this object is unpickled until its first call."""

    def contents(self) -> str:
        """Returns what a run's revisions compare, in place of this object's attributes."""
        return self.code

    def __getstate__(self) -> dict[str, Any]:
        """A worker that is no fork of the driver lacks the structured configs and the resolvers."""
        return vars(self) | {"hydra_state": self.hydra_state or Singleton.get_state()}

    def __call__(
        self, task_function: TaskFunction, configuration: dict[str, Any], hydra_config: str
    ) -> Any:
        """`hydra_config` is the config's digest. As one of the run's `args`, it has revisions."""
        if self.hydra_state is not None:
            Singleton.set_state(self.hydra_state)
            self.hydra_state = None
        session = calls.current()
        assert session is not None
        config = self._compose(session, configuration)
        endings: list[TrialEnded] = []

        @functools.wraps(task_function)
        def run_task(task_config: DictConfig) -> Any:
            try:
                return task_function(task_config)
            except TrialEnded as ending:  # Hydra's callbacks must see the job end, and not fail.
                endings.append(ending)
                return None

        with _log_handlers_put_back():
            result = run_job(
                task_function=run_task,
                config=config,
                job_dir_key="hydra.sweep.dir",
                job_subdir_key="hydra.sweep.subdir",
                hydra_context=self.hydra_context,
            )
        if endings:
            raise endings.pop()
        value = result.return_value  # This raises the app's exception, if there was one.
        if not self.has_named_metrics:
            _require_unnamed_score(session, value, self.metrics)
        return self._with_names(value)

    def _compose(self, session: Session, configuration: dict[str, Any]) -> DictConfig:
        for_suggest = {*session.parts.suggested, *session.launch.unchecked_names}
        swept = {name: value for name, value in configuration.items() if name not in for_suggest}
        config = self.composer.compose(self.space.overrides_for(swept))
        for path in sorted(self.composer.paths_read - self.checked_paths):
            session.warn(
                f"the config {path} was not read when the sweep started, so a change to it would "
                "go unnoticed. After such a change, give a new hydra.sweeper.study_name"
            )
        context = calls.context()
        with open_dict(config):
            config.hydra.job.id = str(context.trial_id)
            config.hydra.job.num = context.trial_id
        with _as_current(config):
            use_own_output_folder(config, context.dir, session.launch.is_retraining)
        return config

    def _with_names(self, value: Any) -> Any:
        """Returns the app's result with each of several values under its objective's name."""
        if value is None or isinstance(value, Mapping | str):
            return value
        is_sequence = isinstance(value, Sized) and getattr(value, "ndim", 1) > 0
        values = list(value) if is_sequence else [value]
        if len(values) != len(self.metrics):
            raise ValueError(
                f"the app returned {len(values)} value(s), but hydra.sweeper.direction has "
                f"{len(self.metrics)}. Give one direction for each value, as in [minimize,maximize]"
            )
        return dict(zip(self.metrics, values, strict=True))


def _require_unnamed_score(session: Session, value: Any, default_names: list[str]) -> None:
    """With no `metric` in the settings, the app must return its score under no other name."""
    cure = "name it with hydra.sweeper.metric"
    if value is None:
        raise ValueError(f"the app returned no score: return it or, if the app reports it, {cure}")
    if isinstance(value, Mapping) and not all(name in value for name in default_names):
        raise ValueError(f"the app returned a dict of {list(value)}. If one is the score, {cure}")
    if session.step > 1:
        session.warn(
            "the app reports steps, but the scheduler does not know which of their metrics is the "
            f"objective, and so stops no trial early: {cure}"
        )


@contextmanager
def _as_current(config: DictConfig) -> Iterator[None]:
    """Inside this block, `${hydra:...}` reads from the config, as it does inside the job."""
    holder = HydraConfig.instance()
    earlier = holder.cfg
    holder.set_config(config)
    try:
        yield
    finally:
        holder.cfg = earlier


@contextmanager
def _log_handlers_put_back() -> Iterator[None]:
    """Close the job's log file at its end, so that nothing which is logged later goes there."""
    root = logging.getLogger()
    handlers = list(root.handlers)
    try:
        yield
    finally:
        for handler in root.handlers:
            if handler not in handlers:
                handler.close()
        root.handlers = handlers
