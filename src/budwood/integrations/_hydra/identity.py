"""Telling whether a command asks for the same sweep as an earlier command did."""

from __future__ import annotations

import inspect
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec
from omegaconf import DictConfig, OmegaConf

from budwood.identity.digest import Detail, Digester, combine
from budwood.identity.modules import source_digests
from budwood.integrations._hydra.composer import Composer
from budwood.integrations._hydra.settings import Settings
from budwood.integrations._hydra.space import SweepSpace
from budwood.wording import abridged

Parts = dict[str, str]
"""A digest for each thing that matters, under the words that name the thing to the user."""

_ENVIRONMENT_VARIABLE = re.compile(r"\$\{\s*oc\.env\s*:\s*(\w+)")
_DOTTED_NAME = re.compile(r"[^\W\d]\w*(\.[^\W\d]\w*)+")
_MOST_NAMES_SHOWN = 5


class Identity(msgspec.Struct, frozen=True):
    """All that makes a sweep the one that it is. Budgets and resources are no part of it."""

    command: Parts
    """The overrides and the settings. Sweeps that differ here are not versions of each other."""
    space: Parts
    config: Parts
    code: Parts

    @property
    def parts(self) -> Parts:
        return self.command | self.space | self.config | self.code

    def differences_from(self, other: Identity) -> str:
        """Returns a list in words of the things in which the two sweeps differ."""
        ours = self.parts
        theirs = other.parts
        names = [name for name in ours | theirs if ours.get(name) != theirs.get(name)]
        return abridged(names, _MOST_NAMES_SHOWN)


def digest_of(value: Any) -> str:
    return str(combine([repr(value)]))


def digest_of_parts(parts: Mapping[str, str]) -> str:
    return digest_of(sorted(parts.items()))


def identify(
    task_function: Callable[..., Any],
    sweep_config: DictConfig,
    settings: Settings,
    space: SweepSpace,
    composer: Composer,
) -> Identity:
    """Returns the sweep's identity. This composes some trials' configs, and so checks them too."""
    hydra = sweep_config.hydra
    folders = OmegaConf.to_container(hydra.sweep)
    command = {f"hydra.sweeper.{name}": value for name, value in settings.defining.items()}
    command["the overrides"] = OmegaConf.to_container(hydra.overrides.task)
    command["the config's name"] = hydra.job.config_name
    command["hydra.sweep"] = folders

    configs = [_fixed_part(composer, space, each) for each in space.sample_configurations()]
    texts = set(_texts_in([configs, folders]))
    return Identity(
        command={name: digest_of(value) for name, value in command.items()},
        space={f"the sweep of {each.name}": digest_of(each) for each in space.parameters},
        config=_parts_of_configs(configs) | _parts_of_environment(texts),
        code=_parts_of_code(task_function, texts),
    )


def _fixed_part(
    composer: Composer, space: SweepSpace, configuration: dict[str, Any]
) -> dict[str, Any]:
    """Returns a trial's config without the swept values, and with no interpolation resolved."""
    config = composer.compose(space.overrides_for(configuration))
    values = OmegaConf.to_container(config, enum_to_str=True)
    values["hydra.job.env_set"] = values.pop("hydra")["job"]["env_set"]
    untyped = OmegaConf.create(values, flags={"allow_objects": True})
    for parameter in space.parameters:
        is_merged = isinstance(configuration[parameter.name], dict)
        if not (parameter.is_group or is_merged):
            OmegaConf.update(untyped, parameter.name, None, merge=False)
    fixed: dict[str, Any] = OmegaConf.to_container(untyped)
    return fixed


def _parts_of_configs(configs: list[dict[str, Any]]) -> Parts:
    variants: dict[str, set[str]] = {}
    for config in configs:
        for name, value in config.items():
            variants.setdefault(name, set()).add(repr(value))
    return {f"the config's {name}": digest_of(sorted(each)) for name, each in variants.items()}


def _parts_of_environment(texts: set[str]) -> Parts:
    names = sorted({name for text in texts for name in _ENVIRONMENT_VARIABLE.findall(text)})
    return {f"the environment variable {name}": digest_of(os.environ.get(name)) for name in names}


def _parts_of_code(task_function: Callable[..., Any], texts: set[str]) -> Parts:
    """The function alone would not do: resolvers and each `_target_` are reached only by name."""
    modules = {_module_name_of(task_function)}
    for text in filter(_DOTTED_NAME.fullmatch, texts):
        names = text.split(".")
        modules.update(".".join(names[:length]) for length in range(1, len(names)))
    code, variables = Digester(Detail.ALL).of_trial_function(task_function)
    parts = {"the code": str(combine([code, *source_digests(modules, package=None)]))}
    return parts | {f"the variable {name}": str(digest) for name, digest in variables.items()}


def _module_name_of(task_function: Callable[..., Any]) -> str:
    """Returns the name under which the function's module, or its script, could be imported."""
    name = inspect.unwrap(task_function).__module__
    module = sys.modules.get(name)
    if (spec := getattr(module, "__spec__", None)) is not None:
        return str(spec.name)
    return Path(getattr(module, "__file__", name)).stem


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from _texts_in(list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _texts_in(item)
