"""Any sampler of Optuna's as a searcher.

The sampler sees a study in memory that mirrors the run, trial for trial. What it notes in that
study is recorded with each trial, and its random streams are seeded anew for each question. So a
continued run finds it as it was.
"""

from __future__ import annotations

import copy
import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
    check_distribution_compatibility,
)
from optuna.trial import TrialState

from budwood.core.algorithms import Searcher, Suggestion
from budwood.core.view import RunView, TrialView
from budwood.search.random import draw, grid_cell
from budwood.space.distributions import Choice, Distribution, Numeric, Range
from budwood.space.tree import Parameter, Positions, Space

_EXHAUSTIVE = optuna.samplers.GridSampler, optuna.samplers.BruteForceSampler


class OptunaDistribution:
    """One distribution in Optuna's terms. What it has no form for becomes an index, or [0, 1]."""

    def __init__(self, own: Distribution) -> None:
        self.theirs: BaseDistribution
        self._scale: Numeric | None = None
        if isinstance(own, Choice):
            plain = all(isinstance(o, bool | int | float | str | None) for o in own.options)
            by_value = plain and len(set(own.options)) == len(own.options)
            self.theirs = CategoricalDistribution(own.options if by_value else [*own.positions()])
        elif isinstance(own, Range) and own.integer and (own.step == 1 or not own.log):
            last = int(own.nth(int(own.size) - 1))
            self.theirs = IntDistribution(int(own.low), last, own.log, int(own.step or 1))
        elif isinstance(own, Range) and not (own.log and own.step):
            high = own.nth(int(own.size) - 1) if own.step else own.high
            self.theirs = FloatDistribution(own.low, high, own.log, own.step)
        else:
            assert isinstance(own, Numeric)
            self.theirs, self._scale = FloatDistribution(0, 1), own
        self._own = own

    def value(self, position: Any) -> Any:
        if isinstance(self.theirs, CategoricalDistribution):
            return self.theirs.choices[position]
        return self._scale.to_unit(position) if self._scale else position

    def ask(self, trial: optuna.Trial, name: str) -> Any:
        """The position that the sampler gives."""
        theirs = self.theirs
        if isinstance(theirs, CategoricalDistribution):
            return theirs.choices.index(trial.suggest_categorical(name, theirs.choices))
        assert isinstance(theirs, FloatDistribution | IntDistribution)
        assert isinstance(self._own, Numeric)
        suggest: Any = trial.suggest_int if type(theirs) is IntDistribution else trial.suggest_float
        value = suggest(name, theirs.low, theirs.high, step=theirs.step, log=theirs.log)
        if self._scale:
            return self._scale.from_unit(value)
        if (position := self._own.locate(value)) is None:
            raise ValueError(f"the sampler gave {name}={value!r}, which is not in {self._own!r}")
        return position


def _parts(sampler: Any, kind: str) -> Iterator[Any]:
    """What a sampler, and the samplers inside it, hold of the type with this name."""
    for value in vars(sampler).values():
        if type(value).__name__ == kind:
            yield value
        elif isinstance(value, optuna.samplers.BaseSampler):
            yield from _parts(value, kind)


@contextmanager
def _quietly() -> Iterator[None]:
    level = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(max(level, logging.WARNING))
    try:
        yield
    finally:
        optuna.logging.set_verbosity(level)


class OptunaSearcher(Searcher):
    def __init__(self, sampler: optuna.samplers.BaseSampler) -> None:
        self._given = sampler

    def check(self, space: Space) -> None:
        if getattr(self._given, "_constraints_func", None):
            raise ValueError(
                "the sampler's constraints_func would see no metrics: use constraints="
            )

    def start(self, run: RunView) -> None:
        sampler = copy.deepcopy(
            self._given, {id(lock): lock for lock in _parts(self._given, "lock")}
        )
        streams = _parts(sampler, "LazyRandomState")
        # A stream that has a state by now was given a seed, which is to make a difference.
        self._salts = [(s, 0 if s._rng is None else s.rng.randint(2**31)) for s in streams]
        self._storage = optuna.storages.InMemoryStorage()
        with _quietly():
            self._study = optuna.create_study(
                storage=self._storage, sampler=sampler, directions=run.directions
            )
        self._id = self._study._study_id
        self._mirrored = 0
        self._open: set[int] = set()
        """The trials whose results may still change."""
        self._asked: dict[int, optuna.Trial] = {}
        self._kinds: dict[str, BaseDistribution] = {}
        self._is_exhausted = False

    def suggest(self, run: RunView, count: int) -> list[Suggestion]:
        self._catch_up(run)
        if self._is_exhausted:
            return []
        number, before = len(run.trials), dict(self._storage.get_study_system_attrs(self._id))
        if number not in self._asked:  # Otherwise, the last suggestion never became a trial.
            self._asked[number] = self._study.ask()
        trial, cell = self._asked[number], grid_cell(run)
        if isinstance(self._given, _EXHAUSTIVE):
            cell = {}
        _ = trial.relative_params  # Samplers make their notes here, also for a space as code.
        config = run.space.build(
            lambda p: (
                cell[p.name]
                if p.name in cell
                else OptunaDistribution(p.distribution).ask(trial, p.name)
            )
        )
        study_notes = self._storage.get_study_system_attrs(self._id).items()
        new_notes = {key: value for key, value in study_notes if before.get(key) != value}
        memo = json.dumps(
            {"trial": self._storage.get_trial_system_attrs(number), "study": new_notes}
        )
        if run.is_new(config):
            return [Suggestion(config, type(self._given).__name__, memo=memo)]
        if isinstance(self._given, _EXHAUSTIVE) and run.running:
            return []  # It learns that it is done only from the result of its last trial.
        others = draw(run, "random, as the sampler repeated a trial", cell)
        return [Suggestion(other.config, other.reason, memo=memo) for other in others]

    def choose(self, run: RunView, trial: TrialView, parameter: Parameter) -> Any:
        self._catch_up(run)
        if trial.id not in self._asked:
            self._asked[trial.id] = optuna.Trial(self._study, trial.id)
        kind = OptunaDistribution(parameter.distribution)
        return kind.ask(self._asked[trial.id], self._name(parameter.name, kind))

    def _name(self, name: str, kind: OptunaDistribution) -> str:
        """To Optuna, a choice among other options is another parameter."""
        try:
            check_distribution_compatibility(self._kinds.setdefault(name, kind.theirs), kind.theirs)
        except ValueError:
            return f"{name} {kind.theirs}"
        return name

    def _catch_up(self, run: RunView) -> None:
        for trial in run.trials[self._mirrored :]:
            if trial.id not in self._asked:
                self._add(trial)
            self._open.add(trial.id)
        self._mirrored = len(run.trials)
        for trial in (run.trials[number] for number in sorted(self._open)):
            self._copy_configuration(run, trial)
            if trial.status not in ("running", "pending"):
                self._copy_result(run, trial)
            elif (mirror := self._storage.get_trial(trial.id)).state.is_finished():
                mirror.state, mirror.values = TrialState.RUNNING, None
                mirror.system_attrs.pop("constraints", None)
        for stream, salt in self._salts:
            stream.rng.seed([run.rng.getrandbits(32), salt])

    def _add(self, trial: TrialView) -> None:
        self._storage.create_new_trial(self._id)
        try:
            notes = json.loads(trial.memo or "")
            of_trial, of_study = notes["trial"].items(), notes["study"].items()
        except (ValueError, KeyError, TypeError):  # It came from another searcher, or none.
            return
        for key, value in of_trial:
            self._storage.set_trial_system_attr(trial.id, key, value)
        for key, value in of_study:
            self._storage.set_study_system_attr(self._id, key, value)

    def _copy_configuration(self, run: RunView, trial: TrialView) -> None:
        """The storage gives out its own records, so even a finished trial can be changed."""
        asked = trial.suggested
        positions: Positions = run.space.locate(trial.config) if run.space.parameters else {}
        positions |= trial.positions(asked)
        parameters = [p for p in (*run.space.parameters, *asked) if p.name in positions]
        kinds = {p.name: OptunaDistribution(p.distribution) for p in parameters}
        mirror = self._storage.get_trial(trial.id)
        mirror.params = {self._name(n, kind): kind.value(positions[n]) for n, kind in kinds.items()}
        mirror.distributions = {self._name(n, kind): kind.theirs for n, kind in kinds.items()}

    def _copy_result(self, run: RunView, trial: TrialView) -> None:
        """A paused trial counts as complete, with the score that it has so far."""
        mirror, scores, state = self._storage.get_trial(trial.id), None, TrialState.FAIL
        if trial.score_index is not None and trial.status != "failed":
            point, state = trial.points[trial.score_index], TrialState.COMPLETE
            ways = zip(point, run.directions, strict=False)
            scores = [loss if way == "minimize" else -loss for loss, way in ways]
            if excess := list(point[len(scores) :]):
                mirror.system_attrs["constraints"] = excess
        if mirror.state.is_finished():
            mirror.state, mirror.values = state, scores
        else:
            try:
                self._study.tell(trial.id, scores, state)
            except RuntimeError as error:
                if "Study.stop" not in str(error):
                    raise
                self._is_exhausted = True
        self._asked.pop(trial.id, None)
        if trial.status in ("completed", "stopped", "failed"):
            self._open.discard(trial.id)
