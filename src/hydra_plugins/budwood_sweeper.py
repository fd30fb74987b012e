"""Makes `hydra/sweeper=budwood` known to Hydra. The work is done in `budwood.integrations._hydra`.

Hydra imports this module whenever any app starts, so Budwood is imported only once a sweep begins.
"""

from __future__ import annotations

from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.object_type import ObjectType
from hydra.plugins.sweeper import Sweeper

SETTINGS: dict[str, Any] = {
    # These have the names that Hydra's other sweepers use.
    "params": None,
    "direction": "minimize",
    "n_trials": None,
    "n_jobs": None,
    "study_name": None,
    "max_failure_rate": 0.0,
    # This one names the objectives.
    "metric": None,
    # These are options of `bw.tune`, with its defaults. Its other options can be added with `+`.
    "path": None,
    "seed": None,
    "seconds": None,
    "total_steps": None,
    "max_steps": None,
    "searcher": "auto",
    "scheduler": "auto",
    "score": "best",
    "constraints": [],
    "first": [],
    "repeats": 1,
    "confirm": 0,
    "cpus": 1,
    "gpus": 0,
    "memory": None,
    "timeout": None,
    "retries": 0,
    "retry_failed": False,
    "rerun_outdated": False,
    "max_failures": "auto",
    "backend": "local",
    "quiet": False,
    # These belong to the Optuna sweeper. They are known here so that a value gets an explanation.
    "sampler": {"seed": None},
    "storage": None,
    "search_space": None,
    "custom_search_space": None,
}
_SAMPLER_GROUP = "hydra/sweeper/sampler"
_OPTUNA_SAMPLERS = {
    "tpe": "TPESampler",
    "random": "RandomSampler",
    "grid": "GridSampler",
    "cmaes": "CmaEsSampler",
    "nsgaii": "NSGAIISampler",
}


class BudwoodSweeper(Sweeper):  # type: ignore[misc]
    """Runs the jobs of a sweep as the trials of a Budwood run."""

    def __init__(self, **settings: Any) -> None:
        """The settings are read later, from the config that `setup` is given."""

    def setup(self, *, hydra_context: Any, task_function: Any, config: Any) -> None:
        self.hydra_context = hydra_context
        self.task_function = task_function
        self.config = config

    def sweep(self, arguments: list[str]) -> Any:
        from budwood.integrations._hydra.sweep import run_sweep

        return run_sweep(self.hydra_context, self.task_function, self.config, arguments)


def _store_configs() -> None:
    store = ConfigStore.instance()
    directions_for_hydra = {
        "defaults": ["_self_", {"sampler": None}],
        "_target_": f"{__name__}.BudwoodSweeper",
        "_recursive_": False,
    }
    node = directions_for_hydra | SETTINGS
    store.store(group="hydra/sweeper", name="budwood", node=node, provider="budwood")

    # A config that picks a sampler must get as far as the sweeper, which says what to do instead.
    # If the Optuna sweeper is installed, its own entries stay.
    for name, class_name in _OPTUNA_SAMPLERS.items():
        if store.get_type(f"{_SAMPLER_GROUP}/{name}.yaml") is ObjectType.NOT_FOUND:
            node = {"_target_": f"optuna.samplers.{class_name}"}
            store.store(group=_SAMPLER_GROUP, name=name, node=node, provider="budwood")


_store_configs()
