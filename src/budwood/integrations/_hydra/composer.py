"""Composing the config of a trial from the config files as they were when the sweep started."""

from __future__ import annotations

import copy
from typing import Any

from omegaconf import DictConfig, OmegaConf


class Composer:
    """Composes configs with Hydra's own loader, which from now on reads each file only once."""

    def __init__(self, loader: Any, sweep_config: DictConfig) -> None:
        self._loader = loader
        self._sweep_config = sweep_config
        self._configs: dict[str, Any] = {}
        loader.repository = _ReadOnceRepository(loader.repository, self._configs)

    @property
    def paths_read(self) -> set[str]:
        """The config files that this process has read, by their paths in the config folder."""
        return set(self._configs)

    def compose(self, overrides: list[str]) -> DictConfig:
        config = self._loader.load_sweep_config(self._sweep_config, overrides)
        # A sweep that continues may have been given another folder than the files name.
        config.hydra.sweep.dir = OmegaConf.to_container(self._sweep_config.hydra.sweep)["dir"]
        return config

    def options_of_group(self, group: str) -> list[str]:
        hydra = self._sweep_config.hydra
        # The config's name and the overrides may add to the search path.
        options: list[str] = self._loader.get_group_options(
            group, config_name=hydra.job.config_name, overrides=list(hydra.overrides.hydra)
        )
        return options


class _ReadOnceRepository:
    """Stands in for Hydra's repository of configs, so that an edit cannot reach later trials."""

    def __init__(self, repository: Any, configs: dict[str, Any]) -> None:
        self._repository = repository
        self._configs = configs

    def load_config(self, config_path: str) -> Any:
        if config_path not in self._configs:
            loaded = self._repository.load_config(config_path=config_path)
            if loaded is None:
                return None
            self._configs[config_path] = loaded
        return copy.deepcopy(self._configs[config_path])  # Hydra changes what it has loaded.

    def __deepcopy__(self, memo: dict[int, Any]) -> _ReadOnceRepository:
        """Hydra copies its repository for each composition. All the copies share the configs."""
        return _ReadOnceRepository(copy.deepcopy(self._repository, memo), self._configs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # Pickle asks for such names before there is a repository.
            raise AttributeError(name)
        return getattr(self._repository, name)
