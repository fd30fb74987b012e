"""Reading `hydra.sweeper` into the options of a run, and naming options as Hydra's users do."""

from __future__ import annotations

import re
from dataclasses import dataclass, fields
from typing import Any

from hydra.utils import instantiate
from omegaconf import DictConfig, OmegaConf

from budwood.api.options import Options, as_list
from budwood.errors import did_you_mean
from budwood.protocol.goal import Objective
from budwood.validate import require_fraction, require_int, require_one_of

_DEFAULT_TRIALS = 20
_UNNAMED_METRIC = "value"
_BASIC_LAUNCHER = "BasicLauncher"
_OPTION_DEFAULTS = {field.name: field.default for field in fields(Options)}
_SETTING_OF_OPTION = {
    "trials": "n_trials",
    "parallel": "n_jobs",
    "minimize": "metric",
    "maximize": "metric",
}
_OWN_SETTINGS = (
    *("params", "direction", "metric", "n_trials", "n_jobs", "study_name", "max_failure_rate"),
    *("_target_", "_recursive_"),
)
_CURES = {
    "storage": (
        "the sweep is kept in its folder, and the same command continues it. To choose that "
        "folder, set hydra.sweeper.path"
    ),
    "search_space": "write the space under hydra.sweeper.params, as in x: interval(0, 1)",
    "custom_search_space": "call bw.suggest in the app for the values that depend on others",
    "max_batch_size": "there are no batches. To limit the trials at once, set hydra.sweeper.n_jobs",
    "trials": "set hydra.sweeper.n_trials",
    "parallel": "set hydra.sweeper.n_jobs",
    "minimize": "set hydra.sweeper.metric to the name, and hydra.sweeper.direction=minimize",
    "maximize": "set hydra.sweeper.metric to the name, and hydra.sweeper.direction=maximize",
    "args": "the app takes only its config, so put the values there",
    "working_dir": "hydra.job.chdir=true lets each trial work in its own output folder",
}
"""For each setting that a sweep cannot follow, what to do instead."""
_SEARCHER_OF_SAMPLER = {"TPESampler": "tpe", "RandomSampler": "random", "GridSampler": "grid"}
_MAY_CHANGE_BETWEEN_CALLS = frozenset(
    {"seconds", "total_steps", "max_steps", "path", "quiet", "callbacks"}
    | {"backend", "cpus", "gpus", "memory", "reuse_workers"}
    | {"timeout", "step_timeout", "grace", "restarts", "retries", "max_failures"}
    | {"retry_failed", "rerun_outdated", "checkpoint_every", "keep_checkpoints", "max_paused"}
)
"""A command that differs only in these options, or in n_trials or n_jobs, is the same sweep."""


@dataclass(frozen=True)
class Settings:
    """What the config's node `hydra.sweeper` asks for."""

    params: dict[str, Any]
    objectives: tuple[Objective, ...]
    """The objectives, in the order in which the app returns their values."""
    has_named_metrics: bool
    max_failure_rate: float
    options: Options
    defining: dict[str, Any]
    """The settings that tell this sweep from another, without those that have their defaults."""


def read_settings(config: DictConfig) -> Settings:
    """Returns the sweep's settings. Raises if any setting cannot be followed."""
    given = OmegaConf.to_container(config.hydra.sweeper, resolve=True, enum_to_str=True)
    _require_basic_launcher(config)
    _refuse_sampler(given.pop("sampler", None))
    options = {}
    for name, value in given.items():
        if name in _CURES:
            _refuse_unless_null(name, value, _CURES[name])
        elif name in _OPTION_DEFAULTS:
            options[name] = value
        elif name not in _OWN_SETTINGS:
            names = [each for each in (*_OWN_SETTINGS, *_OPTION_DEFAULTS) if each not in _CURES]
            raise ValueError(
                f"there is no setting hydra.sweeper.{name}.{did_you_mean(name, names)}"
            )
    if options.get("backend") in ("ray", "mpi"):
        raise ValueError(
            f"hydra.sweeper.backend={options['backend']} is not supported, because the trials "
            "need the config files and the output folder of this machine: leave it out"
        )

    objectives = _objectives(given.get("direction"), given.get("metric"))
    defining = {
        name: value
        for name, value in options.items()
        if name not in _MAY_CHANGE_BETWEEN_CALLS and not _is_default(name, value)
    }
    defining["direction"] = [objective.direction for objective in objectives]
    defining["metric"] = [objective.metric for objective in objectives]
    defining["study_name"] = given.get("study_name")
    return Settings(
        params=_params(given.get("params")),
        objectives=objectives,
        has_named_metrics=given.get("metric") is not None,
        max_failure_rate=require_fraction(
            "hydra.sweeper.max_failure_rate", given.get("max_failure_rate", 0)
        ),
        options=Options(
            minimize=[each.metric for each in objectives if each.direction == "minimize"],
            maximize=[each.metric for each in objectives if each.direction == "maximize"],
            trials=_trials(given),
            parallel=_parallel(given.get("n_jobs")),
            **{name: _option_value(name, value) for name, value in options.items()},
        ),
        defining=defining,
    )


def with_setting_names(text: str) -> str:
    """Returns a message about the arguments of `bw.tune` as one about `hydra.sweeper`."""

    def rename(match: re.Match[str]) -> str:
        return f"hydra.sweeper.{_SETTING_OF_OPTION.get(match[0], match[0])}"

    names = "|".join(_OPTION_DEFAULTS)
    return re.sub(rf"(?<![\w./-])({names})(?==| must be )", rename, text)


def _refuse_unless_null(name: str, value: Any, cure: str) -> None:
    if value is not None:
        raise ValueError(
            f"Budwood cannot follow hydra.sweeper.{name}, so remove it or set it to null. "
            f"Instead, {cure}"
        )


def _refuse_sampler(sampler: Any) -> None:
    if sampler == {"seed": None}:  # The plugin has this so that Hydra accepts a seed's override.
        return
    details = sampler if isinstance(sampler, dict) else {}
    class_name = str(details.get("_target_")).rpartition(".")[2]
    cure = "leave the choice to Budwood's default searcher"
    if class_name in _SEARCHER_OF_SAMPLER:
        cure += f", or set hydra.sweeper.searcher={_SEARCHER_OF_SAMPLER[class_name]}"
    elif "_target_" in details:
        cure += ", or give the sampler, with its _target_, as hydra.sweeper.searcher"
    if details.get("seed") is not None:
        cure += f". The seed goes in hydra.sweeper.seed={details['seed']}"
    _refuse_unless_null("sampler", sampler, cure)


def _require_basic_launcher(config: DictConfig) -> None:
    launcher = str(OmegaConf.select(config, "hydra.launcher._target_", default=_BASIC_LAUNCHER))
    name = launcher.rpartition(".")[2]
    if name != _BASIC_LAUNCHER:
        raise ValueError(
            f"Budwood starts the trials itself, and cannot use the launcher {name}: give "
            "hydra/launcher=basic, and remove that launcher's settings. hydra.sweeper.n_jobs is "
            "the number of trials at once"
        )


def _params(params: Any) -> dict[str, Any]:
    if params is not None and not isinstance(params, dict):
        raise TypeError(
            "hydra.sweeper.params must give a sweep for each name, as in x: interval(0, 1), "
            f"not {params!r}"
        )
    return params or {}


def _objectives(direction: Any, metric: Any) -> tuple[Objective, ...]:
    directions = as_list(direction) or [direction]
    for each in directions:
        require_one_of("hydra.sweeper.direction", each, ("minimize", "maximize"))
    if metric is not None:
        metrics = as_list(metric)
    elif len(directions) == 1:
        metrics = [_UNNAMED_METRIC]
    else:
        metrics = [f"{_UNNAMED_METRIC}_{index}" for index in range(len(directions))]
    if len(metrics) != len(directions):
        raise ValueError(
            f"hydra.sweeper.metric is {metrics}, but hydra.sweeper.direction is {directions}: "
            "give one direction for each metric"
        )
    return tuple(map(Objective, metrics, directions))


def _trials(given: dict[str, Any]) -> int | None:
    if given.get("n_trials") is not None:
        return require_int("hydra.sweeper.n_trials", given["n_trials"], least=1)
    has_other_budget = any(given.get(name) is not None for name in ("seconds", "total_steps"))
    if has_other_budget or given.get("searcher") == "grid":
        return None
    return _DEFAULT_TRIALS


def _parallel(n_jobs: Any) -> int | None:
    if n_jobs is None or n_jobs == -1:
        return None
    return require_int("hydra.sweeper.n_jobs", n_jobs, least=1)


def _is_default(name: str, value: Any) -> bool:
    default = _OPTION_DEFAULTS[name]
    return bool(value == (list(default) if isinstance(default, tuple) else default))


def _option_value(name: str, value: Any) -> Any:
    """Returns the value with an object in place of each mapping that has a `_target_`."""
    if name == "first":  # Its values are for the app's config.
        return value
    if isinstance(value, dict) and "_target_" in value:
        return instantiate(value, _convert_="all")
    if isinstance(value, list):
        return tuple(_option_value(name, item) for item in value)
    return value
