"""Any sampler of Optuna's as a searcher.

The sampler sees a study in memory that mirrors the run, with the same number for each trial. A
continued run finds the sampler as it was, for two reasons. What the sampler writes into the study
(its "system attributes") is recorded as each trial's memo. And the sampler's random generators are
seeded anew from the run before each question.
"""

from __future__ import annotations

import copy
import json
import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import optuna
from optuna.distributions import BaseDistribution, check_distribution_compatibility
from optuna.trial import TrialState

from budwood.core.algorithms import Searcher, Suggestion
from budwood.core.view import RunView, TrialView
from budwood.errors import warn_if_old
from budwood.search.optuna_distribution import OptunaDistribution
from budwood.search.random import next_grid_cell, suggest_at_random
from budwood.space.nodes import Parameter, Positions
from budwood.space.tree import Space

warn_if_old("optuna", "a sampler of Optuna's")

_ENUMERATING_SAMPLERS = optuna.samplers.GridSampler, optuna.samplers.BruteForceSampler


class _SamplerRng(NamedTuple):
    """One of the sampler's random generators."""

    state: Any
    """Optuna's `LazyRandomState`."""
    salt: int
    """A number that comes from the seed that the user gave the sampler, or 0 without a seed."""


class OptunaSearcher(Searcher):
    """Asks a copy of the user's sampler for configurations, and tells it the run's results."""

    def __init__(self, sampler: optuna.samplers.BaseSampler) -> None:
        self._users_sampler = sampler
        self._enumerates_configs = isinstance(sampler, _ENUMERATING_SAMPLERS)

    def check(self, space: Space) -> None:
        if getattr(self._users_sampler, "_constraints_func", None):
            raise ValueError(
                "the sampler's constraints_func would see no metrics: use constraints="
            )

    def start(self, run: RunView) -> None:
        sampler = _copy_sampler(self._users_sampler)
        self._rngs = _rngs_of(sampler)
        self._storage = optuna.storages.InMemoryStorage()
        with _without_info_logs():
            self._study = optuna.create_study(
                storage=self._storage, sampler=sampler, directions=run.directions
            )
        self._study_id = self._storage.get_study_id_from_name(self._study.study_name)
        self._mirrored_count = 0
        """How many of the run's trials the study has been told about."""
        self._unfinished: set[int] = set()
        """The ids of the trials whose results may still change."""
        self._live_trials: dict[int, optuna.Trial] = {}
        """The objects through which the sampler is asked for each running trial's values."""
        self._first_distributions: dict[str, BaseDistribution] = {}
        """The distribution with which each parameter's name was first used."""
        self._is_exhausted = False

    def suggest(self, run: RunView, count: int) -> list[Suggestion]:
        self._catch_up(run)
        if self._is_exhausted:
            return []
        trial_id = len(run.trials)
        study_attrs_before = dict(self._storage.get_study_system_attrs(self._study_id))
        # If the last suggestion never became a trial, Optuna's trial for it is used again.
        if trial_id not in self._live_trials:
            self._live_trials[trial_id] = self._study.ask()
        grid_cell = {} if self._enumerates_configs else next_grid_cell(run)
        config = _sample_config(run.space, self._live_trials[trial_id], grid_cell)
        memo = self._write_memo(trial_id, study_attrs_before)

        if run.is_new(config):
            return [Suggestion(config, type(self._users_sampler).__name__, memo=memo)]
        if self._enumerates_configs and run.running:
            # Such a sampler learns that it is done only from the result of its last trial.
            return []
        fault = "repeated a trial" if run.space.allows(config) else "broke a condition"
        substitutes = suggest_at_random(run, f"random, as the sampler {fault}", grid_cell)
        return [Suggestion(other.config, other.reason, memo=memo) for other in substitutes]

    def choose(self, run: RunView, trial: TrialView, parameter: Parameter) -> Any:
        self._catch_up(run)
        if trial.id not in self._live_trials:
            self._live_trials[trial.id] = optuna.Trial(self._study, trial.id)
        distribution = OptunaDistribution(parameter.distribution)
        name = self._name_in_study(parameter.name, distribution)
        return distribution.ask(self._live_trials[trial.id], name)

    def _name_in_study(self, name: str, distribution: OptunaDistribution) -> str:
        """Return the name under which Optuna knows a parameter.

        Trials may give `bw.suggest` different options under one name, but Optuna refuses that. So a
        distribution that does not fit the name's first distribution gets a name of its own.
        """
        first = self._first_distributions.setdefault(name, distribution.translated)
        try:
            check_distribution_compatibility(first, distribution.translated)
        except ValueError:
            return f"{name} {distribution.translated}"
        return name

    def _write_memo(self, trial_id: int, study_attrs_before: dict[str, Any]) -> str:
        """Return, as JSON, the system attributes that the sampler has set for one suggestion."""
        study_attrs = self._storage.get_study_system_attrs(self._study_id)
        changed = {
            key: value for key, value in study_attrs.items() if study_attrs_before.get(key) != value
        }
        trial_attrs = self._storage.get_trial_system_attrs(trial_id)
        return json.dumps({"trial": trial_attrs, "study": changed})

    def _restore_memo(self, trial: TrialView) -> None:
        """Put the system attributes that were recorded with a trial back into the study."""
        try:
            memo = json.loads(trial.memo or "")
            trial_attrs = memo["trial"].items()
            study_attrs = memo["study"].items()
        except (ValueError, KeyError, TypeError):
            return  # The trial came from another searcher, or was chosen by hand.
        for key, value in trial_attrs:
            self._storage.set_trial_system_attr(trial.id, key, value)
        for key, value in study_attrs:
            self._storage.set_study_system_attr(self._study_id, key, value)

    def _catch_up(self, run: RunView) -> None:
        """Bring the study up to date with the run, and seed the sampler for the next question.

        The storage gives out its own records and not copies. So the mirror of a trial can be
        changed even after Optuna counts it as finished, as is needed when a paused trial goes on.
        """
        for trial in run.trials[self._mirrored_count :]:
            if trial.id not in self._live_trials:
                self._storage.create_new_trial(self._study_id)
                self._restore_memo(trial)
            self._unfinished.add(trial.id)
        self._mirrored_count = len(run.trials)

        for trial_id in sorted(self._unfinished):
            trial = run.trials[trial_id]
            self._mirror_config(run, trial)
            if trial.status in ("running", "pending"):
                self._mirror_as_running(trial)
            else:
                self._mirror_result(run, trial)
        if not run.steps_give_scores:
            # An estimate changes with the whole trials that it rests on.
            for trial in run.trials:
                if trial.id not in self._unfinished and trial.partial:
                    self._mirror_result(run, trial)

        for rng in self._rngs:
            rng.state.rng.seed([run.rng.getrandbits(32), rng.salt])

    def _mirror_config(self, run: RunView, trial: TrialView) -> None:
        suggested = trial.suggested
        positions: Positions = run.space.locate(trial.config) if run.space.parameters else {}
        positions |= trial.positions(suggested)
        distributions = {
            parameter.name: OptunaDistribution(parameter.distribution)
            for parameter in (*run.space.parameters, *suggested)
            if parameter.name in positions
        }

        mirror = self._storage.get_trial(trial.id)
        mirror.params = {}
        mirror.distributions = {}
        for name, distribution in distributions.items():
            name_in_study = self._name_in_study(name, distribution)
            mirror.params[name_in_study] = distribution.to_optuna_value(positions[name])
            mirror.distributions[name_in_study] = distribution.translated

    def _mirror_as_running(self, trial: TrialView) -> None:
        """Take back the result of a trial that was paused and has been resumed."""
        mirror = self._storage.get_trial(trial.id)
        if mirror.state.is_finished():
            mirror.state = TrialState.RUNNING
            mirror.values = None
            mirror.system_attrs.pop("constraints", None)

    def _mirror_result(self, run: RunView, trial: TrialView) -> None:
        """Tell the study a trial's result. A paused trial counts as complete so far."""
        mirror = self._storage.get_trial(trial.id)
        state = TrialState.FAIL
        scores = None
        point = trial.estimate
        if point is not None and all(map(math.isfinite, point)):
            state = TrialState.COMPLETE
            scores = [
                loss if direction == "minimize" else -loss
                for loss, direction in zip(point, run.directions, strict=False)
            ]
            violations = list(point[len(scores) :])
            if violations:
                mirror.system_attrs["constraints"] = violations

        if mirror.state.is_finished():
            mirror.state = state
            mirror.values = scores
        else:
            self._tell(trial.id, scores, state)
        self._live_trials.pop(trial.id, None)
        if trial.status in ("completed", "stopped", "failed"):
            self._unfinished.discard(trial.id)

    def _tell(self, trial_id: int, scores: list[float] | None, state: TrialState) -> None:
        try:
            self._study.tell(trial_id, scores, state)
        except RuntimeError as error:
            # A sampler that has nothing left calls `Study.stop`, which raises outside `optimize`.
            if "Study.stop" not in str(error):
                raise
            self._is_exhausted = True


def _sample_config(space: Space, trial: optuna.Trial, fixed: Positions) -> dict[str, Any]:
    """Build a configuration from the `fixed` positions, and from the sampler's for the rest."""
    # Samplers set their system attributes when this property is first read. Reading it here gets
    # them into the memo even if the space is written as code, and so nothing is asked for below.
    _ = trial.relative_params

    def pick(parameter: Parameter) -> Any:
        if parameter.name in fixed:
            return fixed[parameter.name]
        return OptunaDistribution(parameter.distribution).ask(trial, parameter.name)

    return space.build(pick)


def _copy_sampler(sampler: optuna.samplers.BaseSampler) -> optuna.samplers.BaseSampler:
    """Return a deep copy that shares the sampler's locks, since locks cannot be copied."""
    shared = {id(lock): lock for lock in _attributes_of_type(sampler, "lock")}
    return copy.deepcopy(sampler, shared)


def _rngs_of(sampler: optuna.samplers.BaseSampler) -> list[_SamplerRng]:
    rngs = []
    for state in _attributes_of_type(sampler, "LazyRandomState"):
        # A generator exists before its first use only if the user gave the sampler a seed. The
        # salt lets that seed make a difference, although the generator is seeded anew.
        salt = 0 if state._rng is None else state.rng.randint(2**31)
        rngs.append(_SamplerRng(state, salt))
    return rngs


def _attributes_of_type(sampler: Any, type_name: str) -> Iterator[Any]:
    """Yield the attributes of a sampler, and of the samplers inside it, by their type's name."""
    for value in vars(sampler).values():
        if type(value).__name__ == type_name:
            yield value
        elif isinstance(value, optuna.samplers.BaseSampler):
            yield from _attributes_of_type(value, type_name)


@contextmanager
def _without_info_logs() -> Iterator[None]:
    level = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(max(level, logging.WARNING))
    try:
        yield
    finally:
        optuna.logging.set_verbosity(level)
